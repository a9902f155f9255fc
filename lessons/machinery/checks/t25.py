import numpy as np

from lessons.cluster import on_ranks, pipeline
from lessons.judge import Wrong, compare, require
from lessons.ranks import Stranded
from lessons.solutions import t25


def _run(size, work, given):
    try:
        return on_ranks(size, work, t25.reduce_scatter, t25.all_gather)
    except Stranded as error:
        cause = "the ranks do not all send equally often. Every rank must join in every collective"
        raise Wrong(f"With {given}, {error}.\nLikely cause: {cause}.") from None


def _require_traffic(sent, enough, given, cause):
    require(
        sent <= enough,
        f"With {given}, the values are right, but a rank sent {sent:,} bytes, and {enough:,} "
        f"would do.\nLikely cause: {cause}.",
    )


def _require_count(found, count, names):
    is_a_list = isinstance(found, list | tuple) or np.ndim(found) > 1
    require(is_a_list and len(found) == count, f"Return {count} arrays: {names}.")


def check_reduce_scatter(reduce_scatter):
    for size, length in [(3, 6), (2, 4), (4, 10), (7, 23), (1, 2)]:
        _check_scatter(reduce_scatter, size, length)


def _check_scatter(reduce_scatter, size, length):
    starts = np.random.default_rng(size).integers(1, 100, (size, length)).astype(float)
    totals, given = np.array_split(starts.sum(0), size), f"{size} ranks of {length} numbers each"

    def work(group):
        pieces = np.array_split(starts[group.rank].copy(), size)
        return reduce_scatter(pieces, group.rank, group.exchange)

    found, sent = _run(size, work, given)
    for rank, total in enumerate(totals):
        is_one = not isinstance(found[rank], list | tuple) or np.isscalar(found[rank][0])
        require(is_one, "Return one array, the total of this rank's piece, and not all the pieces.")
        own = np.array_split(starts[rank], size)[rank]
        causes = {
            "that is the total of the next rank's piece, as in lesson 8. Start one piece earlier": (
                totals[(rank + 1) % size]
            ),
            "the rank's own numbers were not added at the last turn": total - own,
            "that is the mean, and we want the sum": total / size,
        }
        hint = "send piece rank - 1 first. Add your own part to what arrives, and send that on"
        compare(found[rank], total, given, causes, hint, f"rank {rank}'s result")
    cause = "there are more than size - 1 turns, or more than one piece is sent at a turn"
    _require_traffic(sent, (size - 1) * totals[0].nbytes, given, cause)


def check_all_gather(all_gather):
    for size, length in [(3, 6), (2, 4), (4, 10), (7, 23), (1, 2)]:
        _check_gather(all_gather, size, length)


def _check_gather(all_gather, size, length):
    whole = np.random.default_rng(size).permutation(100)[:length].astype(float)
    pieces, given = np.array_split(whole, size), f"{size} ranks and {length} numbers in all"

    def work(group):
        return all_gather(pieces[group.rank].copy(), group.rank, size, group.exchange)

    found, sent = _run(size, work, given)
    for rank, held in enumerate(found):
        _require_count(held, size, "a list with each rank's piece")
        require(
            all(np.ndim(piece) == 1 for piece in held),
            f"With {given}, a place in rank {rank}'s list holds no piece.\nLikely cause: its own "
            "piece was not put in, or there are fewer than size - 1 turns.",
        )
        joined = np.concatenate(held)
        causes = {
            "the pieces are in another order than the ranks'. At turn 1, 2, ... comes that of "
            "(rank - turn) % size": lambda x: sorted(x) == sorted(whole),
            "a piece came twice. Pass on what has just arrived, and not your own again": (
                lambda x: len(set(x)) < length
            ),
        }
        compare(joined, whole, given, causes, what=f"rank {rank}'s pieces, joined,")
    cause = "there are more than size - 1 turns, or more than one piece is sent at a turn"
    _require_traffic(sent, (size - 1) * pieces[0].nbytes, given, cause)


def check_zero_step(zero_step):
    for size, length, limit in [(3, 600, 1000.0), (3, 600, 2.0), (4, 1001, 40.0), (1, 50, 0.5)]:
        _check_step(zero_step, size, length, limit)


def _check_step(zero_step, size, length, limit):
    rng = np.random.default_rng(size)
    weights, grads = rng.normal(size=length), rng.normal(size=(size, length))
    total, used = grads.sum(0), [[] for _ in range(size)]
    norm = np.linalg.norm(total)
    given = f"{size} ranks, a gradient of norm {norm:.1f} and a limit of {limit:g}"

    def rule(weight, grad):
        return 0.9 * weight - np.tanh(grad)

    def work(group):
        def update(weight, grad):
            shape = group.own(weights).shape
            require(
                np.shape(weight) == np.shape(grad) == shape,
                f"`update` was given shapes {np.shape(weight)} and {np.shape(grad)}, and this rank "
                f"has state for {shape} only.\nHint: give it this rank's piece of each.",
            )
            used[group.rank].append(np.array(grad))
            return rule(weight, grad)

        return zero_step(weights.copy(), grads[group.rank].copy(), update, limit, group)

    def clipped(x, norm):
        return x * min(1, limit / norm)

    found, sent = _run(size, work, given)
    require(
        all(len(calls) == 1 for calls in used),
        "Each rank must call `update` once, since every call moves the optimizer's averages.",
    )
    pieces = np.array_split(total, size)
    norms = [np.linalg.norm(piece) for piece in pieces]
    causes = {
        "each rank used its own gradient, and not the sum of all": np.concatenate(
            [np.array_split(grads[rank], size)[rank] for rank in range(size)]
        ),
        "that is the mean of the ranks' gradients. As in lesson 8, we want the sum": total / size,
        "nothing was clipped": total,
        "a gradient that was under the limit was scaled up": total * limit / norm,
        "each piece was clipped by its own norm, and not by the whole gradient's": np.concatenate(
            list(map(clipped, pieces, norms))
        ),
        "norms were added. Add the sums of squares, and then take the root": clipped(
            total, sum(norms)
        ),
        "the norm was taken before the ranks' gradients were added up": clipped(
            total, np.linalg.norm(grads)
        ),
        "the square root is missing": clipped(total, norm**2),
    }
    hint = "reduce-scatter first, and then all-reduce the sum of your piece's squares"
    given_grads = np.concatenate([calls[0] for calls in used])
    compare(given_grads, clipped(total, norm), given, causes, hint, "the gradient for `update`")
    expected = rule(weights, clipped(total, norm))
    for rank in range(size):
        causes = {"`update` returns the new weights, and leaves the old as they were": weights}
        hint = "all-gather what `update` returns, or the ranks will hold different models"
        compare(found[rank], expected, given, causes, hint, f"rank {rank}'s result")
    cause = "a whole array was sent that is not needed. For the norm, one number is enough"
    _require_traffic(sent, 2 * (size - 1) * pieces[0].nbytes + 32 * size, given, cause)


def _mlp(tokens, width, units):
    rng = np.random.default_rng(units)
    shapes = (tokens, width), (width, units), (units, width)
    return [rng.normal(size=shape) for shape in shapes]


def check_split_mlp(split_mlp):
    for width, units, size in [(6, 12, 2), (6, 24, 3), (8, 8, 4), (3, 5, 1)]:
        x, up, down = _mlp(5, width, units)
        given, each = f"C = {width}, H = {units} and {size} ranks", units // size
        shards = [split_mlp(up.copy(), down.copy(), rank, size) for rank in range(size)]
        for shard in shards:
            _require_count(shard, 2, "this rank's parts of `up` and of `down`")
            shapes = np.shape(shard[0]), np.shape(shard[1])
            require(
                shapes == ((width, each), (each, width)),
                f"With {given}, a rank's parts have the shapes {shapes}.\nHint: ReLU needs a "
                f"unit's whole sum. Give a rank all the weights into and out of {each} units.",
            )
        parts = [np.maximum(x @ mine, 0) @ following for mine, following in shards]
        whole = np.maximum(x @ up, 0) @ down
        hint = "each unit must be on one rank, with its column of `up` and the same row of `down`"
        compare(sum(parts), whole, given, hint=hint, what="the sum of the ranks' results")


def check_mlp_pass(mlp_pass):
    for tokens, width, units, size in [(6, 4, 24, 3), (8, 6, 12, 2), (3, 4, 8, 1)]:
        _check_pass(mlp_pass, tokens, width, units, size)


def _check_pass(mlp_pass, tokens, width, units, size):
    x, up, down = _mlp(tokens, width, units)
    rng = np.random.default_rng(0)
    grad_y, bias = rng.normal(size=x.shape), rng.normal(size=width)
    given = f"{tokens} tokens, C = {width}, H = {units} and {size} ranks"

    def work(group):
        arrays = x, grad_y, *t25.split_mlp(up, down, group.rank, size), bias
        return mlp_pass(*(array.copy() for array in arrays), group)

    found, sent = _run(size, work, given)
    hidden = np.maximum(x @ up, 0)
    grad_hidden = (grad_y @ down.T) * (hidden > 0)
    for rank, own in enumerate(np.split(np.arange(units), size)):
        _require_count(found[rank], 4, "y, grad_x, grad_up and grad_down")
        y, grad_x, grad_up, grad_down = found[rank]
        causes = {
            "that is this rank's part of the sum alone": hidden[:, own] @ down[own] + bias,
            "the bias went into the sum once for each rank": hidden @ down + size * bias,
            "the bias is missing": hidden @ down,
        }
        hint = "a rank's hidden units are its own. Only their results are added up"
        compare(y, hidden @ down + bias, given, causes, hint, f"rank {rank}'s y")
        causes = {
            "every rank used x, so its gradient is the sum of theirs": (
                grad_hidden[:, own] @ up[:, own].T
            ),
            "grad_y was added up, but every rank had the whole of it": size * grad_hidden @ up.T,
        }
        compare(grad_x, grad_hidden @ up.T, given, causes, hint, f"rank {rank}'s grad_x")
        hint = "the ranks hold different weights, so their weights' gradients are not added up"
        compare(grad_up, x.T @ grad_hidden[:, own], given, hint=hint, what="grad_up")
        compare(grad_down, hidden[:, own].T @ grad_y, given, hint=hint, what="grad_down")
    cause = "there are more than two all-reduces, or the weights were gathered"
    _require_traffic(sent, 2 * 2 * (size - 1) * x.nbytes // size, given, cause)
    return "A rank sends two all-reduces of x's size, and no weights."


def _gpipe(stage, stages, count):
    return [(kind, i) for kind in "FB" for i in range(count)]


def check_bubble(bubble):
    for stages, count in [(4, 6), (4, 1), (2, 8), (7, 3), (1, 5), (8, 32)]:
        idle = pipeline(_gpipe, stages, count).idle
        causes = {
            "that is the share in which a stage works": 1 - idle,
            "that is the idle time over the working time, and not over the whole": (
                (stages - 1) / count
            ),
            "a stage waits for the stages - 1 others, and not for itself": stages
            / (count + stages),
        }
        hint = "count one stage's idle ticks in the picture, and its busy ones"
        compare(bubble(stages, count), idle, f"{stages} stages and count = {count}", causes, hint)


def check_one_f_one_b(one_f_one_b):
    for stages, count in [(4, 8), (2, 3), (3, 7), (4, 2), (5, 1), (1, 3), (6, 13)]:
        _check_schedule(one_f_one_b, stages, count)


def _check_schedule(one_f_one_b, stages, count):
    given, lists = f"With {stages} stages and count = {count}", []
    for stage in range(stages):
        jobs = one_f_one_b(stage, stages, count)
        require(jobs is not None, "The result is None.\nLikely cause: a missing `return`.")
        lists.append(jobs := [tuple(job) for job in jobs])
        require(
            sorted(jobs) == sorted(_gpipe(stage, stages, count)),
            f"{given}, stage {stage}'s jobs are {jobs}. Each micro-batch needs one ('F', i) and "
            "one ('B', i).\nHint: there may be fewer micro-batches than stages, and the last "
            "backwards have no forward after them.",
        )
    try:
        timeline = pipeline(lambda stage, *_: lists[stage], stages, count)
    except Stranded as error:
        raise Wrong(
            f"{given}, the pipeline is in deadlock: {error}.\nLikely cause: a stage starts with "
            "more forwards than the one before it, or a backward comes before its forward."
        ) from None
    for stage, held in enumerate(timeline.held):
        require(
            held <= stages - stage,
            f"{given}, stage {stage} holds the activations of {held} micro-batches at once, and "
            f"{stages - stage} would do.\nLikely cause: too many forwards before a backward.",
        )
    best = pipeline(_gpipe, stages, count).ticks
    require(
        timeline.ticks <= best,
        f"{given}, the step takes {timeline.ticks} ticks, and GPipe's takes {best}.\nLikely cause: "
        "too few forwards before the first backward, so that the later stages run dry.",
    )
