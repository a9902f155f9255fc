import numpy as np


def adamw(w, g, mean, square, t, lr, decay):
    mean = 0.9 * mean + 0.1 * g
    square = 0.99 * square + 0.01 * g * g
    direction = mean / (1 - 0.9**t) / (np.sqrt(square / (1 - 0.99**t)) + 1e-8)
    return w * (1 - lr * decay) - lr * direction, mean, square


def schedule(step, peak, floor, warmup, total):
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    done = min((step - warmup) / (total - warmup), 1)
    return floor + (peak - floor) * (1 + np.cos(np.pi * done)) / 2


def merge(tokens, pair):
    merged, i = [], 0
    while i < len(tokens):
        taken = 2 if tuple(tokens[i : i + 2]) == pair else 1
        merged.append("".join(tokens[i : i + taken]))
        i += taken
    return merged
