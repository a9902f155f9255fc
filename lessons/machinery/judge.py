"""What checks are written with. A failure names the input, the index and the likely cause."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from xtrain import Tensor

__all__ = ["Wrong", "compare", "compare_counts", "require", "simulate", "unwritten"]


class Wrong(Exception):
    """An answer is wrong. The message is for the learner."""


class Launch(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    counts: Any


launches: list[Launch] = []  # of the check that is running, which launches the answer first


def require(condition: Any, message: str) -> None:
    if not condition:
        raise Wrong(message)


def compare(
    found: Any,
    expected: Any,
    given: str,
    causes: Mapping[str, Any] | None = None,
    hint: str = "",
    what: str = "the result",
    tolerance: float = 1e-5,
) -> None:
    """Raise `Wrong` unless the two agree, to within `tolerance` times (1 + the expected size).

    `given` describes the input, and follows the word "With". `causes` maps a mistake's description
    to what that mistake would give, or to a function that says whether `found` shows it. The first
    that fits is named; if none does, `hint` is.
    """
    require(found is not None, f"With {given}, {what} is None.\nLikely cause: a missing `return`.")
    found, expected = _numbers(found), _numbers(expected)

    def agree(other: np.ndarray) -> np.ndarray:
        return np.isclose(found, other, rtol=tolerance, atol=tolerance, equal_nan=True)

    def fits(sign: Any) -> bool:
        if callable(sign):
            return found.shape == expected.shape and bool(sign(found))
        return _numbers(sign).shape == found.shape and bool(agree(_numbers(sign)).all())

    if found.shape != expected.shape:
        fact = f"{what} has shape {found.shape}, and should have shape {expected.shape}."
    elif (right := agree(expected)).all():
        return
    else:
        index = tuple(np.argwhere(~right)[0].tolist())
        place = f" at {list(index)}" if index else ""
        fact = f"{what}{place} is {found[index]:.6g}, and should be {expected[index]:.6g}."
        if index:
            fact += f" Wrong: {np.count_nonzero(~right)} of {right.size} elements."
    cause = next((cause for cause, sign in (causes or {}).items() if fits(sign)), None)
    advice = f"\nLikely cause: {cause}." if cause else f"\nHint: {hint}." if hint else ""
    raise Wrong(f"With {given}, {fact}{advice}")


def _numbers(values: Any) -> np.ndarray:
    return np.asarray(values.numpy() if isinstance(values, Tensor) else values, np.float64)


def unwritten(*shape: int) -> np.ndarray:
    """An output full of NaN, so that an element which no thread writes stands out."""
    return np.full(shape, np.nan, np.float32)


def simulate(
    kernel: Any,
    grid: Any,
    block: Any,
    *args: Any,
    given: str,
    cause: str = "",
    hint: str = "",
    **options: Any,
) -> Any:
    """Launch a kernel, and return its `Counts`. A race, a barrier that not all threads reach or an
    error becomes a `Wrong` that names the thread and the line. `cause` explains an index that is
    out of bounds, and `hint` arithmetic that fails."""
    from lessons import simulator  # it imports numba, which most lessons do without

    try:
        counts = simulator.launch(kernel, grid, block, *args, **options)
    except simulator.Fault as fault:
        raise Wrong(f"With {given}, {fault}") from None
    except (NotImplementedError, Wrong):
        raise
    except Exception as error:
        advice = ""
        if isinstance(error, IndexError):
            cause = cause or "no guard for the threads that lie past the edge"
            advice = f"\nLikely cause: {cause}."
        elif isinstance(error, ArithmeticError | ValueError):
            advice = f"\nHint: {hint or 'a GPU would go on with inf or nan from there'}."
        where = " ".join(getattr(error, "__notes__", ["the launch failed"]))
        raise Wrong(f"With {given}, {where}: {type(error).__name__}: {error}.{advice}") from None
    launches.append(Launch(kernel, args, counts))
    return counts


_COUNTS = {
    "loads": "loads from global memory",
    "stores": "stores to global memory",
    "requests": "requests to global memory",
    "shared_loads": "loads from shared memory",
    "shared_bytes": "bytes of shared memory",
    "conflicts": "bank conflicts",
    "work": "accesses by the busiest thread",
}


def compare_counts(counts: Any, best: Any, given: str, **limits: tuple[float, str]) -> str:
    """Raise `Wrong` if a count is too far above the best answer's, or else return them in words.

    Each limit has the name of a count, and is (the factor allowed, the likely cause of more).
    """
    said = []
    for name, (factor, cause) in limits.items():
        found, least, words = getattr(counts, name), getattr(best, name), _COUNTS.get(name, name)
        require(
            found <= factor * least,
            f"With {given}, the values are right, but the count of {words} is {found:,}, and the "
            f"best answer's is {least:,}.\nLikely cause: {cause}.",
        )
        said.append(f"{words} {found:,} ({least:,})")
    return f"Your counts, with the best answer's in brackets: {', '.join(said)}."
