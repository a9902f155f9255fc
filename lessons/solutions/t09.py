import numpy as np


def convert(name, array):
    is_table = "wte" in name or "wpe" in name
    return array if is_table else array.T  # transposing a vector does nothing


def attend_next(q, k, v, keys, values, t):
    keys[t], values[t] = k, v
    scores = keys[: t + 1] @ q / np.sqrt(len(q))
    weights = np.exp(scores - scores.max())
    return weights @ values[: t + 1] / weights.sum()
