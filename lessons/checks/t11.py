from unittest import mock

import numpy as np

from lessons.judge import compare, require
from xtrain.backend import cpu


def check_Pool(Pool):
    sizes, live, story = {}, {}, []  # address -> size; name -> address; the calls so far

    def allocate(size):
        sizes[address := sum(sizes.values())] = size
        return address

    def insist(condition, fact, cause):
        require(condition, f"After {'; '.join(story)}: {fact}.\nLikely cause: {cause}.")

    pool = Pool(allocate)
    script = [("a", 8), ("b", 8), ("a", 0), ("c", 16), ("d", 8), ("e", 8)]
    for name, size in [*script, ("b", 0), ("d", 0), ("f", 8), ("g", 8)]:
        if not size:
            story.append(f"give_back({name})")
            pool.give_back(address := live.pop(name), sizes[address])
            continue
        story.append(f"{name} = take({size})")
        idle = [at for at in sizes if sizes[at] == size and at not in live.values()]
        before, address = len(sizes), pool.take(size)
        insist(address in sizes, f"{name} is {address}", "take does not return an address")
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


def check_descend(descend):
    weights, grads = np.zeros(3, np.float32), np.ones(3, np.float32)
    lr, count, launches = np.array(1, np.float32), np.array(0, np.float32), []
    with mock.patch.object(cpu, "apply_formula", lambda *launch: launches.append(launch)):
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
                cpu.apply_formula(*launch)
        given = f"replay {step}, lr = {rate} and grads = {grads.tolist()}"
        in_place = "the result went to a new array. Use `out=`"
        compare(count, step, given, {in_place: 0}, "add 1 at each replay", what="count")
        causes = {
            in_place: before,
            "lr was read during capture, so the graph holds its first value. Pass the array to "
            "the launch": before - grads / np.sqrt(step),
            "the count was used while it was still 0: it was read during capture, or its launch "
            "comes second": lambda found: not np.isfinite(found).all(),
        }
        hint = "do all the arithmetic inside the formula, and pass it all four arrays"
        compare(weights, before - rate / np.sqrt(step) * grads, given, causes, hint, "weights")
