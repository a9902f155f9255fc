import numpy as np


def adds_in_place(pieces, rank, exchange):
    for turn in range(1, len(pieces)):
        pieces[rank - turn - 1] += exchange(pieces[rank - turn])
    return pieces[rank]


def rotates_at_the_end(piece, rank, size, exchange):
    arrived = [piece]
    while len(arrived) < size:
        arrived.append(exchange(arrived[-1]))
    return tuple(arrived[rank - owner] for owner in range(size))


def gathers_the_norms(weights, grads, update, limit, group):
    grad = group.reduce_scatter(grads)
    norm = np.linalg.norm(group.all_gather(np.linalg.norm(grad)))
    grad *= min(1, limit / (norm + 1e-6))
    weights[:] = group.all_gather(update(group.own(weights), grad))
    return weights


def deals_the_units(up, down, rank, size):
    return [up[:, rank::size], down[rank::size]]


def first_rank_adds_the_bias(x, grad_y, up, down, bias, group):
    hidden = (x @ up).clip(0)
    grad_hidden = np.where(hidden > 0, grad_y @ down.T, 0)
    y, grad_x = group.all_reduce([hidden @ down + bias * (group.rank == 0), grad_hidden @ up.T])
    return y, grad_x, x.T @ grad_hidden, hidden.T @ grad_y


def counts_ticks(stages, count):
    return 1 - 3 * count / (3 * count + 3 * (stages - 1))


def forward_whenever_there_is_room(stage, stages, count):
    forwards = backwards = 0
    while backwards < count:
        if forwards < count and forwards - backwards < stages - stage:
            yield ["F", forwards]
            forwards += 1
        else:
            yield ["B", backwards]
            backwards += 1


RIGHT = [
    ("reduce_scatter", adds_in_place),
    ("all_gather", rotates_at_the_end),
    ("zero_step", gathers_the_norms),
    ("split_mlp", deals_the_units),
    ("mlp_pass", first_rank_adds_the_bias),
    ("bubble", counts_ticks),
    ("one_f_one_b", forward_whenever_there_is_room),
]
