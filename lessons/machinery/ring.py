"""A stand-in for one Hopper block in lesson 21: stages, TMA, and warps that take turns.

Time goes in ticks. Only what a stage holds is followed, and not its numbers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lessons.judge import Wrong, require

STAGE_BYTES = 49_152
MOST_AT_ONCE = 1000  # waits that end within one tick. More is a loop that would never end


class Wait(NamedTuple):
    is_over: Callable[[], bool]
    words: str


class Span(NamedTuple):
    step: int
    stage: int
    start: int
    end: int


class Card:
    """`latency(step)` is the ticks that a copy takes, and `work(warp, step)` a multiplication."""

    def __init__(self, barrier: Any, stages: int, warps: int, latency: Any, work: Any) -> None:
        self.barrier, self.stages, self.warps = barrier, stages, warps
        self._latency, self._work, self._warp, self._flying = latency, work, 0, []
        self.now = 0
        self.copies: list[Span] = []
        self.products: list[list[Span]] = [[] for _ in range(warps)]

    def _latest(self, stage: int) -> Span | None:
        require(stage in range(self.stages), f"there is no stage {stage}.")
        return next((copy for copy in reversed(self.copies) if copy.stage == stage), None)

    def copy(self, step: int, stage: int, barrier: Any) -> None:
        old = self._latest(stage)
        for warp, done in enumerate(self.products if old else []):
            require(
                any(each.step == old.step and each.end <= self.now for each in done),
                f"step {step} is copied into stage {stage} before warp {warp} has finished with "
                f"step {old.step} there.\nLikely cause: the loader must wait until every warp has "
                "said, after multiplying, that the stage is empty.",
            )
        self.copies.append(Span(step, stage, self.now, self.now + self._latency(step)))
        self._flying.append((self.copies[-1].end, barrier))

    def multiply(self, stage: int) -> Wait:
        done, held = self.products[self._warp], self._latest(stage)
        require(
            not done or done[-1].end <= self.now,
            f"warp {self._warp} starts a product during another.\nLikely cause: a missing `yield`.",
        )
        require(
            held and held.step == len(done) and held.end <= self.now,
            f"warp {self._warp} multiplies stage {stage}, where step {len(done)} has not landed.\n"
            "Likely cause: it must wait for this lap's phase of the stage's barrier, and that "
            "barrier must expect the bytes.",
        )
        end = self.now + self._work(self._warp, len(done))
        done.append(Span(len(done), stage, self.now, end))
        return Wait(lambda: self.now >= end, "its product")

    def wait(self, barrier: Any, phase: int) -> Wait:
        return Wait(lambda: barrier.has_ended(phase), f"the end of phase {phase}")

    def run(self, ring: Any, steps: int) -> int:
        """Run the loader and the multiplying warps to their ends, and return the ticks taken."""
        programs = [*(ring.multiply(steps) for _ in range(self.warps)), ring.load(steps)]
        require(all(hasattr(each, "send") for each in programs), "a method has no `yield`.")
        waits = {warp: Wait(lambda: True, "") for warp in range(len(programs))}
        while True:
            for end, barrier in self._flying:
                if end == self.now:
                    barrier.deliver(STAGE_BYTES)
            self._take_turns(programs, waits)
            busy = self.copies + [span for done in self.products for span in done]
            if not (later := [span.end for span in busy if span.end > self.now]):
                break
            self.now = min(later)
        names = [*(f"warp {warp}" for warp in range(self.warps)), "the loader"]
        stuck = ", ".join(f"{names[warp]} for {wait.words}" for warp, wait in waits.items())
        require(
            not waits,
            f"these wait for ever: {stuck}.\nLikely cause: a wrong phase, a barrier's count, or "
            "a missing arrival. On the first lap the loader has nobody to wait for.",
        )
        require(all(len(done) == steps for done in self.products), "some steps were left out.")
        return self.now

    def _take_turns(self, programs: list[Any], waits: dict[int, Wait]) -> None:
        for _ in range(MOST_AT_ONCE):
            if not (ready := [warp for warp, wait in waits.items() if wait.is_over()]):
                return
            self._warp = warp = ready[0]
            try:
                waits[warp] = next(programs[warp])
            except StopIteration:
                del waits[warp]
            else:
                require(
                    isinstance(waits[warp], Wait),
                    "a warp may yield only `card.wait(...)` or `card.multiply(...)`.",
                )
        raise Wrong("a warp goes round a loop in which no time passes.")
