from unittest import mock

import numpy as np

from lessons.judge import compare, require
from xtrain import backend
from xtrain.backend import cpu


def check_Pool(Pool):
    # A name with a size is taken, and one with 0 is given back.
    script = [("a", 8), ("b", 8), ("a", 0), ("c", 16), ("d", 8), ("e", 8)]
    _follow(Pool, [*script, ("b", 0), ("d", 0), ("f", 8), ("g", 8)])
    _follow(Pool, [("a", 24), ("a", 0), ("b", 20), ("c", 24)])
    step = [*zip("abcde", [12, 12, 8, 12, 12], strict=True), *((name, 0) for name in "badce")]
    _follow(Pool, step * 2)


def _follow(Pool, script):
    sizes, live, story = {}, {}, []  # address -> size; name -> address; the calls so far

    def allocate(size):
        sizes[address := sum(sizes.values())] = size
        return address

    def insist(condition, fact, cause):
        require(condition, f"After {'; '.join(story)}: {fact}.\nLikely cause: {cause}.")

    pool = Pool(allocate)
    for name, size in script:
        if not size:
            story.append(f"give_back({name})")
            pool.give_back(address := live.pop(name), sizes[address])
            continue
        story.append(f"{name} = take({size})")
        idle = [at for at in sizes if sizes[at] == size and at not in live.values()]
        before, address = len(sizes), pool.take(size)
        insist(
            address in sizes,
            f"{name} is {address}",
            "take does not return an address that this pool got from `self.allocate`",
        )
        insist(
            address not in live.values(),
            f"{name} got address {address}, which is still in use",
            "a piece that is handed out must leave its shelf",
        )
        insist(
            sizes[address] == size,
            f"{name} got a piece of {sizes[address]} bytes",
            "each size needs a shelf of its own",
        )
        insist(
            len(sizes) == before + (not idle),
            "the driver was called when there was no need",
            "a piece that was given back has been forgotten. A shelf can hold several",
        )
        live[name] = address


def _replay(launch, memory, captured):
    """A kernel gets today's values only through its arguments, and gives them only as results.

    A GPU runs no Python, so an array that the formula merely mentions is as it was at capture.
    """
    formula, *rest = launch

    def kernel(*args):
        args = [x.copy() if isinstance(x, np.ndarray) else x for x in args]
        today, memory[:] = memory.copy(), captured
        results = formula(*args)
        memory[:] = today
        return results

    cpu.apply_formula(kernel, *rest)


def check_descend(descend):
    memory, launches = np.float32([0, 0, 0, 1, 1, 1, 1, 0]), []
    weights, grads, lr, count = memory[:3], memory[3:6], memory[6, ...], memory[7, ...]
    captured = memory.copy()
    noting = mock.patch.object(cpu, "apply_formula", lambda *launch: launches.append(launch))
    with backend.use(device="cpu", cpu="numpy"), noting:
        descend(weights, grads, lr, count)
    for name, array in [("count", count), ("weights", weights)]:
        require(
            not array.any(),
            f"`{name}` changed during capture, when nothing should run.\nLikely cause: Python "
            "changed it, and a replay will not. Make that a launch of backend.elementwise.",
        )
    for step, rate in enumerate([1, 0.5, 0.25], 1):
        lr[...], grads[...], before = rate, np.arange(1, 4) * step, weights.copy()
        with np.errstate(all="ignore"):
            for launch in launches:
                _replay(launch, memory, captured)
        given = f"replay {step}, lr = {rate} and grads = {grads.tolist()}"
        in_place = "the result went to a new array. Use `out=`"
        compare(count, step, given, {in_place: 0}, "add 1 at each replay", what="count")
        causes = {
            in_place: before,
            "lr was read during capture, so the graph holds its first value. Pass the array to "
            "the launch, as an argument of the formula": before - grads / np.sqrt(step),
            "the count was used while it was still 0: it was read during capture, it is not an "
            "argument of the formula, or its launch comes second": (
                lambda found: not np.isfinite(found).all()
            ),
        }
        hint = "do all the arithmetic inside the formula, and pass it all four arrays"
        compare(weights, before - rate / np.sqrt(step) * grads, given, causes, hint, "weights")
