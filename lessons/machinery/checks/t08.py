import itertools

import numpy as np

from lessons.judge import Wrong, compare, require
from lessons.ranks import Stranded, together


def check_share(share):
    for count, size in [(6, 2), (8, 3), *itertools.product(range(1, 25), range(1, 9))]:
        slices = [share(count, rank, size) for rank in range(size)]
        given = f"With {count} things and {size} ranks"
        require(
            all(isinstance(x, slice) for x in slices),
            f"{given}, rank 0's result is {slices[0]}.\nHint: return slice(start, stop).",
        )
        whole = all(not isinstance(end, float) for x in slices for end in (x.start, x.stop))
        require(whole, f"{given}, the shares are {slices}.\nLikely cause: / where // is needed.")
        shares = [list(range(count)[x]) for x in slices]
        taken, fact = sum(shares, []), f"{given}, the shares are {shares}.\nLikely cause:"
        require(
            len(set(taken)) == count,
            f"{fact} the remainder was dropped, or a stop is not the next rank's start. Multiply "
            "before you divide.",
        )
        require(taken == list(range(count)), f"{fact} a start is not the stop of the rank before.")
        require(
            np.ptp([len(x) for x in shares]) <= 1,
            f"{fact} one rank makes up for all the rounding. Multiply before you divide.",
        )


def check_ring(ring):
    for size, length in [(3, 3), (2, 4), (4, 10), (1, 2)]:
        starts = np.outer(
            10.0 ** np.arange(size), np.arange(1, length + 1)
        )  # a digit for each rank
        given = f"{size} ranks, where rank r starts with 10**r * [1, ..., {length}]"
        _check_sum(ring, starts, given)
    # Here a rank cannot tell from its own numbers what the others hold.
    starts = np.random.default_rng(0).integers(1, 100, (7, 23)).astype(float)
    _check_sum(ring, starts, "7 ranks, each with 23 random numbers")


def _check_sum(ring, starts, given):
    size, length = starts.shape
    held, sent, totals = starts.copy(), np.zeros(size, int), starts.sum(0)

    def work(rank, exchange):
        def counted(x):
            sent[rank] += np.size(x)
            return exchange(x)

        ring(pieces := np.array_split(held[rank], size), rank, counted)
        return np.concatenate(pieces)

    try:
        listed = together(size, work)
    except Stranded as error:
        cause = "the ranks do not all call exchange equally often"
        raise Wrong(f"With {given}, {error}.\nLikely cause: {cause}.") from None
    causes = {
        "the list was given new arrays, and the gradient was left as it was. Write into a piece, "
        "with += or [:] =": lambda _: (np.array(listed) == totals).all(),
        "each rank has the total of one piece only. The second lap must hand those round": (
            lambda held: (held == totals).sum() == length and (held <= totals).all()
        ),
        "something was added twice. The second lap overwrites, and the first has size - 1 turns": (
            lambda held: (held >= totals).all()
        ),
    }
    hint = "at turn t, counted through both laps, send piece (rank - t) % size"
    compare(held, np.tile(totals, (size, 1)), given, causes, hint, "the table of [rank, element]")
    enough = 2 * (size - 1) * -(-length // size)
    require(
        sent.max() <= enough,
        f"With {given}, the totals are right, but a rank sent {sent.max()} numbers, and {enough} "
        "would do.\nLikely cause: more than one piece is sent at a turn, or there are extra turns.",
    )
