import numpy as np

from lessons.judge import compare, compare_counts, require, simulate, unwritten
from lessons.solutions import t14 as best
from xtrain.backend.types import ceil_div

_SIZE, _BLOCK = 4, 4
_RESCALE = "when the top rises, `{}` must shrink by exp(top - new_top) before more is added"
_STRAY = "the axes are [head, token, element], and the last key is i"
_OVERFLOW = "exp overflowed or gave 0. Give it only a score minus the largest score so far"
_KEPT = "the scores are kept, and a long row has no room for them. Absorb each, and forget it"
_ALONE = "a few threads do the work of all. Each should take one query"


def check_absorb(absorb):
    values = np.array([[1.0, 0.0], [3.0, 5.0]])
    for top, total, result, scores in [
        (1.0, 1.5, [10.0, 20.0], [2.0, 0.0]),
        (3.0, 1.5, [10.0, 20.0], [2.0, 0.0]),
        (-np.inf, 0.0, [0.0, 0.0], [-1001.0, -1000.0]),
    ]:
        given = f"{top = }, {total = }, {result = }, {scores = } and values = {values.tolist()}"
        result, scores = np.array(result), np.array(scores)
        with np.errstate(all="ignore"):
            found = absorb(top, total, result.copy(), scores.copy(), values.copy())
        require(
            isinstance(found, tuple | list) and len(found) == 3,
            "absorb must return three things: the new top, total and result.",
        )
        new_top = max(top, *scores)
        causes = {
            "that is the top of this piece, but an earlier piece had a larger score": scores.max(),
            "that is the old top": top,
        }
        compare(found[0], new_top, given, causes, "it is the largest score so far", "top")

        shrink, weights = np.exp(top - new_top), np.exp(scores - new_top)
        sums = {"total": (total, weights.sum()), "result": (result, weights @ values)}
        for answer, (name, (old, new)) in zip(found[1:], sums.items(), strict=True):
            causes = {
                _RESCALE.format(name): old + new,
                "the factor is upside down: the old sum must shrink": old / max(shrink, 1e-9) + new,
                "the new piece was shrunk too. Only the old sum needs it": (old + new) * shrink,
                "it was divided by the total, which waits until the last piece": (
                    (old * shrink + new) / (total * shrink + weights.sum())
                ),
            }
            hint = "the new piece's weights are exp(scores - new_top)"
            compare(answer, old * shrink + new, given, causes, hint, name)


def _scores(q, k, scale=_SIZE**-0.5, ahead=0):
    """Query i sees the keys up to i + ahead."""
    scores = q.astype(float) @ k.swapaxes(1, 2) * scale
    return np.where(np.tri(q.shape[1], k=ahead), scores, -np.inf)


def _weights(scores):
    return np.exp(scores - np.logaddexp.reduce(scores, 2, keepdims=True))


@np.errstate(all="ignore")
def _causes(q, k, v):
    scores = _scores(q, k)
    top = scores.max(2, keepdims=True)
    right, stale = np.exp(scores - top), np.exp(scores - np.maximum.accumulate(scores, 2))
    total, stale_total = right.sum(2, keepdims=True), stale.sum(2, keepdims=True)
    return {
        "nothing was stored in `out`": unwritten(*v.shape),
        "queries can see the future: stop at key i": _weights(_scores(q, k, ahead=99)) @ v,
        "the scores were not divided by √SIZE": _weights(_scores(q, k, scale=1)) @ v,
        "transposed: the query is i and the key is j": _weights(_scores(k, q)) @ v,
        "the result was not divided by the total at the end": right @ v,
        _RESCALE.format("result"): stale @ v / total,
        _RESCALE.format("total"): right @ v / stale_total,
        _RESCALE.format("total` and `result"): stale @ v / stale_total,
    }


def _run(flash, q, k, v, given, cause, stray=_STRAY, **options):
    """`cause` explains an arithmetic error, where a GPU would have gone on with inf or nan."""
    out, notes = unwritten(*q.shape), unwritten(*q.shape[:2])
    launch = (ceil_div(q.shape[1], _BLOCK), len(q)), _BLOCK, q, k, v, out, notes
    counts = simulate(flash, *launch, given=given, cause=stray, hint=cause, **options)
    return out, notes, counts


def _last_queries(flash, T):
    """The counts of the block that has most keys."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, T, _SIZE)).astype(np.float32)
    given = f"the last {_BLOCK} queries of {T}"
    out, _, counts = _run(flash, q, k, v, given, _OVERFLOW, _KEPT, last_block=True)
    expected = _weights(_scores(q, k)) @ v
    compare(out[0, -_BLOCK:], expected[0, -_BLOCK:], given, hint=_KEPT, what="out", tolerance=1e-4)
    return counts, given


def _check_online(flash):
    """An online softmax reads each key once, and remembers no more of a long row than a short."""
    (short, _), (long, given) = _last_queries(flash, 128), _last_queries(flash, 256)
    require(
        long.held - short.held < 32,
        f"The values are right, but a thread holds {short.held} numbers after 128 keys, and "
        f"{long.held} after 256.\nLikely cause: {_KEPT}.",
    )
    passes = "one pass to find the top and another to add up. Do both at once"
    keys, enough = long.loads_from[1], sum(range(256, 256 - _BLOCK, -1)) * _SIZE
    require(
        keys <= enough,
        f"With {given}, the values are right, but k was read {keys:,} times, and {enough:,} would "
        f"do.\nLikely cause: {passes}.",
    )
    compare_counts(long, _last_queries(best.flash, 256)[0], given, work=(3, _ALONE))


def check_flash(flash):
    heads, T = 2, 6
    q, k, v = np.random.default_rng(0).standard_normal((3, heads, T, _SIZE)).astype(np.float32)
    given, scores = f"{heads} heads of {T} tokens, in blocks of {_BLOCK}", _scores(q, k)
    no_keys = "query 0 saw no key, so its total is 0. A token attends to itself: range(i + 1)"
    out, notes, counts = _run(flash, q, k, v, given, no_keys)
    causes = _causes(q, k, v) | {no_keys: lambda out: np.isnan(out[:, 0]).all()}
    hint = "start each score from 0, and set `top = new_top` only after working out the shrink"
    compare(out, _weights(scores) @ v, given, causes, hint, "out")

    expected = np.logaddexp.reduce(scores, 2)
    causes = {
        "nothing was stored in `notes`": unwritten(heads, T),
        "the top is missing from the note": expected - scores.max(2),
    }
    compare(notes, expected, given, causes, "a note is top + log(total)", "notes")
    compare_counts(counts, _run(best.flash, q, k, v, given, "")[2], given, work=(3, _ALONE))

    # Scores that jump up and down by more than exp can bear, and start far below zero.
    q, k = np.ones((1, 4, _SIZE), np.float32), np.zeros((1, 4, _SIZE), np.float32)
    k[0, :, 0], given = [-2000, 2000, -2000, 2002], "scores of -1000, 1000, -1000 and 1001"
    out, _, _ = _run(flash, q, k, v[:1, :4], given, _OVERFLOW)
    compare(out, _weights(_scores(q, k)) @ v[:1, :4], given, hint=_OVERFLOW, what="out")
    _check_online(flash)
