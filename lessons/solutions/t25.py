import numpy as np


def reduce_scatter(pieces, rank, exchange):
    size = len(pieces)
    total = pieces[(rank - 1) % size]  # it has the furthest to go: its owner is the rank before
    for turn in range(2, size + 1):
        total = exchange(total) + pieces[(rank - turn) % size]
    return total


def all_gather(piece, rank, size, exchange):
    pieces = [None] * size
    pieces[rank] = piece
    for turn in range(1, size):
        piece = exchange(piece)
        pieces[(rank - turn) % size] = piece
    return pieces


def zero_step(weights, grads, update, limit, group):
    grad = group.reduce_scatter(grads)
    norm = np.sqrt(group.all_reduce(np.sum(grad**2)))  # squares add up, and norms do not
    if norm > limit:
        grad = grad * (limit / norm)
    return group.all_gather(update(group.own(weights), grad))


def split_mlp(up, down, rank, size):
    each = up.shape[1] // size
    units = slice(rank * each, (rank + 1) * each)
    return up[:, units], down[units]


def mlp_pass(x, grad_y, up, down, bias, group):
    hidden = np.maximum(x @ up, 0)
    y = group.all_reduce(hidden @ down) + bias  # after the sum, or it would count once a rank
    grad_hidden = (grad_y @ down.T) * (hidden > 0)
    grad_x = group.all_reduce(grad_hidden @ up.T)  # every rank has used x
    return y, grad_x, x.T @ grad_hidden, hidden.T @ grad_y


def bubble(stages, count):
    return (stages - 1) / (count + stages - 1)


def one_f_one_b(stage, stages, count):
    ahead = min(stages - stage, count)
    jobs = [("F", i) for i in range(ahead)]
    for i in range(count):
        jobs.append(("B", i))
        if i + ahead < count:
            jobs.append(("F", i + ahead))
    return jobs
