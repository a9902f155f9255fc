import numpy as np

from lessons.solutions import t25


def scatter_with(mistake):
    def reduce_scatter(pieces, rank, exchange):
        size = len(pieces)
        first = {"lesson 8": rank}.get(mistake, rank - 1)
        total = pieces[first % size]
        for turn in range(1, size):
            total = exchange(total)
            if turn < size - 1 or mistake != "last turn":
                total = total + pieces[(first - turn) % size]
        if mistake == "both laps":
            return t25.all_gather(total, rank, size, exchange)[rank]
        return {"mean": total / size, "all": pieces}.get(mistake, total)

    return reduce_scatter


def stops_early(pieces, rank, exchange):
    return pieces[0] if rank == 0 else t25.reduce_scatter(pieces, rank, exchange)


def gather_with(mistake):
    def all_gather(piece, rank, size, exchange):
        pieces, passing = [None] * size, piece
        if mistake != "own":
            pieces[rank] = piece
        for turn in range(1, size + (mistake == "extra turn")):
            passing = exchange(piece if mistake == "own again" else passing)
            pieces[(rank + turn if mistake == "direction" else rank - turn) % size] = passing
        return pieces

    return all_gather


def step_with(mistake):
    def zero_step(weights, grads, update, limit, group):
        grad = group.reduce_scatter(grads)
        if mistake == "all-reduce":
            grad = group.own(group.all_reduce(grads))
        if mistake == "whole":
            return update(weights, group.all_gather(grad))
        grad = {"mean": grad / group.size, "no sum": group.own(grads)}.get(mistake, grad)
        if mistake == "own norm":
            norm = np.linalg.norm(grad)
        elif mistake == "adds norms":
            norm = group.all_reduce(np.linalg.norm(grad))
        else:
            norm = np.sqrt(group.all_reduce(np.sum((grads if mistake == "early" else grad) ** 2)))
        scale = {"always": limit / norm, "never": 1}.get(mistake, min(1, limit / norm))
        new = update(group.own(weights), scale * grad)
        if mistake == "no gather":
            group.own(weights)[:] = new
            return weights
        return group.all_gather(group.own(weights) if mistake == "in place" else new)

    return zero_step


def rows_first(up, down, rank, size):
    return np.split(up, size)[rank], np.split(down, size, axis=1)[rank]


def other_units(up, down, rank, size):
    return up[:, rank::size], np.split(down, size)[rank]


def pass_with(mistake):
    def mlp_pass(x, grad_y, up, down, bias, group):
        def summed(x, *mistakes):
            return group.all_reduce(x) if mistake in mistakes else x

        hidden = summed(np.maximum(x @ up, 0), "hidden")
        y = hidden @ down + bias
        if mistake != "no sum":
            y = group.all_reduce(y) - (mistake != "bias") * (group.size - 1) * bias
        grad_y = summed(grad_y, "grad_y", "mean") / (group.size if mistake == "mean" else 1)
        grad_hidden = (grad_y @ down.T) * (hidden > 0)
        grad_x = grad_hidden @ up.T
        if mistake != "forward only":
            grad_x = group.all_reduce(grad_x)
        return y, grad_x, summed(x.T @ grad_hidden, "weights"), hidden.T @ grad_y

    return mlp_pass


def starts_with(forwards):
    def one_f_one_b(stage, stages, count):
        return t25.one_f_one_b(0, forwards(stage, stages, count), count)

    return one_f_one_b


def assumes_many(stage, stages, count):
    return t25.one_f_one_b(stage, stages, max(count, stages - stage))


WRONG = [
    ("reduce_scatter", scatter_with("lesson 8"), "Start one piece earlier"),
    ("reduce_scatter", scatter_with("last turn"), "not added at the last turn"),
    ("reduce_scatter", scatter_with("mean"), "we want the sum"),
    ("reduce_scatter", scatter_with("all"), "Return one array"),
    ("reduce_scatter", scatter_with("both laps"), "more than size - 1 turns"),
    ("reduce_scatter", stops_early, "Every rank must join in"),
    ("all_gather", gather_with("direction"), "another order"),
    ("all_gather", gather_with("own again"), "Pass on what has just arrived"),
    ("all_gather", gather_with("own"), "own piece was not put in"),
    ("all_gather", gather_with("extra turn"), "more than size - 1 turns"),
    ("zero_step", step_with("whole"), "this rank's piece of each"),
    ("zero_step", step_with("no sum"), "its own gradient"),
    ("zero_step", step_with("mean"), "we want the sum"),
    ("zero_step", step_with("own norm"), "clipped by its own norm"),
    ("zero_step", step_with("adds norms"), "norms were added"),
    ("zero_step", step_with("early"), "taken before"),
    ("zero_step", step_with("always"), "scaled up"),
    ("zero_step", step_with("never"), "nothing was clipped"),
    ("zero_step", step_with("no gather"), "different models"),
    ("zero_step", step_with("in place"), "returns the new weights"),
    ("zero_step", step_with("all-reduce"), "a whole array was sent"),
    ("split_mlp", rows_first, "ReLU needs"),
    ("split_mlp", lambda up, down, rank, size: (up, down / size), "ReLU needs"),
    ("split_mlp", other_units, "the same row"),
    ("split_mlp", lambda up, down, rank, size: t25.split_mlp(up, down, 0, size), "on one rank"),
    ("mlp_pass", pass_with("no sum"), "part of the sum alone"),
    ("mlp_pass", pass_with("hidden"), "hidden units are its own"),
    ("mlp_pass", pass_with("bias"), "once for each rank"),
    ("mlp_pass", pass_with("forward only"), "every rank used x"),
    ("mlp_pass", pass_with("grad_y"), "had the whole of it"),
    ("mlp_pass", pass_with("weights"), "different weights"),
    ("mlp_pass", pass_with("mean"), "more than two all-reduces"),
    ("bubble", lambda stages, count: (stages - 1) / count, "not over the whole"),
    ("bubble", lambda stages, count: count / (count + stages - 1), "in which a stage works"),
    ("bubble", lambda stages, count: stages / (count + stages), "not for itself"),
    ("bubble", lambda stages, count: 3 / (count + 3), "idle ticks"),
    ("one_f_one_b", starts_with(lambda stage, stages, count: count), "too many forwards"),
    ("one_f_one_b", starts_with(lambda stage, stages, count: stages), "too many forwards"),
    ("one_f_one_b", starts_with(lambda stage, stages, count: 1), "too few forwards"),
    ("one_f_one_b", starts_with(lambda stage, stages, count: stage + 1), "deadlock"),
    ("one_f_one_b", assumes_many, "fewer micro-batches than stages"),
]
