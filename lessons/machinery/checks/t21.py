import itertools

import numpy as np

from lessons.judge import Wrong, compare, require
from lessons.ring import Card
from lessons.solutions import t21


def check_misses(misses):
    longer = [tuple(tile) for tile in np.random.default_rng(0).integers(0, 6, (60, 2)).tolist()]
    for tiles, capacity, hint in [
        ([(0, 0)], 4, "row 0 of a and column 0 of b are different strips"),
        ([(0, 1), (0, 1), (0, 2)], 4, "a strip that is in the cache costs nothing"),
        ([(0, 1), (2, 3), (0, 1)], 3, "a full cache must drop a strip to take another"),
        ([(0, 1), (0, 2), (0, 3), (0, 4)], 3, "using a strip makes it the newest again"),
        ([(0, 1), (2, 3), (0, 1)], 4, "the cache holds exactly `capacity` strips"),
        (longer, 5, "a tile uses its strip of a first, and then its strip of b"),
    ]:
        given = f"{tiles if len(tiles) < 9 else 'sixty tiles'} and a capacity of {capacity}"
        compare(misses(list(tiles), capacity), t21.misses(tiles, capacity), given, hint=hint)


def check_tile_at(tile_at):
    for down, across, band in [(16, 16, 4), (24, 40, 8), (19, 23, 8), (3, 9, 4)]:
        given, numbers = f"{down} x {across} tiles and band = {band}", range(down * across)
        tiles = [tuple(tile_at(n, down, across, band)) for n in reversed(numbers)][::-1]
        lost = set(itertools.product(range(down), range(across))) - set(tiles)
        require(
            not lost,
            f"With {given}, no block computes tile {min(lost, default=0)}.\n"
            "Hint: return (row, column), and mind that the last band may have fewer rows.",
        )
        banded = [t21.tile_at(n, down, across, band) for n in numbers]
        found, best = (t21.misses(order, band + 3) for order in (tiles, banded))
        require(
            found <= 1.15 * best,
            f"With {given}, every tile is computed, but a cache of {band + 3} strips misses "
            f"{found} times, where bands miss {best}.\n"
            "Hint: go down a column of the band, and then on to its next column.",
        )


def check_fetch_panel(fetch_panel):
    matrix = np.arange(1, 1 + 150 * 140, dtype=np.float32).reshape(150, 140)
    row, column = np.indices((64, 64))
    for top, left in [(0, 0), (3, 64), (128, 0), (64, 128)]:
        box = np.pad(matrix, (0, 64))[top : top + 64, left : left + 64]
        singly = box[row, column ^ row % 8].ravel()
        causes = {
            "the panel is not swizzled, so a column of chunks lies in four banks": box.ravel(),
            "single numbers were moved, and it is whole chunks of 8 that change places": singly,
            "the chunks are turned round and not XORed. That avoids conflicts too, but the "
            "tensor cores would read other numbers": box[row, (column - 8 * row) % 64].ravel(),
        }
        hint = "the row that counts is the row within the panel, and past the edge lie zeros"
        given = f"a matrix of 150 x 140, top = {top} and left = {left}"
        found = fetch_panel(matrix.copy(), top, left)
        compare(found, t21.fetch_panel(matrix, top, left), given, causes, hint, tolerance=0)


def check_Barrier(Barrier):
    arrive, expect, half = ("arrive",), ("arrive", 64), ("deliver", 32)
    for count, calls, why in [
        (1, [], "phase 0 is under way at the start, and only a phase's parity counts"),
        (3, [arrive] * 3, "a phase ends with the last of its arrivals"),
        (2, [arrive] * 6, "each phase needs all its arrivals anew, and only the parity is kept"),
        (1, [expect, half, half] * 2, "a phase also waits for all the bytes that it expects"),
        (2, [expect, half, half, arrive], "bytes are not an arrival"),
        (2, [expect, expect, half, half, half, half], "expected bytes add up"),
    ]:
        yours, right, said = Barrier(count), t21.Barrier(count), f"Barrier({count})"
        for name, *args in [("has_ended", 0), *calls]:
            for barrier in (yours, right):
                getattr(barrier, name)(*args)
            said += f", {name}({', '.join(map(str, args))})" * (name != "has_ended")
            for phase in range(-1, 4):
                require(
                    bool(yours.has_ended(phase)) == right.has_ended(phase),
                    f"After {said}, has_ended({phase}) should be {right.has_ended(phase)}.\n"
                    f"Hint: {why}.",
                )


def _ticks(Ring, stages, warps, steps, latency, work):
    card = Card(t21.Barrier, stages, warps, latency, work)
    try:
        return card.run(Ring(card), steps)
    except Wrong as wrong:
        raise Wrong(f"With {stages} stages, {warps} warps and {steps} steps, {wrong}") from None


def check_Ring(Ring):
    steady = 4, 2, 24, lambda step: 5, lambda warp, step: 2
    found, best = _ticks(Ring, *steady), _ticks(t21.Ring, *steady)
    # Copies land out of order, and now one side is the slower and now the other.
    random = np.random.default_rng(0)
    for stages, warps, steps, slowest in itertools.product((2, 3), (2, 3), (1, 13), (3, 30)):
        copies, products = random.integers(1, slowest, steps), random.integers(1, 9, (warps, steps))
        _ticks(Ring, stages, warps, steps, copies.item, products.item)
    require(
        found <= 1.1 * best,
        f"The ring is safe, but with 4 stages it takes {found} ticks, and {best} are enough.\n"
        "Likely cause: the loader does not run ahead. It need wait only for the stage that it is "
        "about to fill.",
    )
    return f"With 4 stages it takes {found} ticks, and the best answer takes {best}."
