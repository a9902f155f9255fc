"""One experiment for each phase of the course. experiments/README.md lists them.

results = experiments.run("t07")       # measured here
results = experiments.recorded("t07")  # measured at full size on a GPU
print(experiments.summary(results))
experiments.plot(results)
"""

import importlib
import json
import os
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from xtrain import XtrainError, backend

__all__ = ["NAMES", "SIZES", "plot", "recorded", "run", "summary"]

_FOLDER = Path(__file__).parent
_MODULES = {path.stem[:3]: path.stem for path in sorted(_FOLDER.glob("t[0-9][0-9]_*.py"))}
_MODULES["speed_ladder"] = "speed_ladder"
NAMES = tuple(_MODULES)
SIZES = ("smoke", "quick", "full")
RESULTS = _FOLDER / "results"


def short_name(text: str) -> str:
    """The short name, given it or the script's."""
    for name, module in _MODULES.items():
        if text.lower() in (name, module):
            return name
    raise XtrainError(f"there is no experiment {text!r}: expected one of {', '.join(NAMES)}")


def module_of(name: str) -> ModuleType:
    return importlib.import_module(f"experiments.{_MODULES[short_name(name)]}")


# `lab` is imported where it is used, since the benchmark `regression` imports this package under
# older releases of xtrain, which lack what `lab` needs.
def checked_size(size: str | None) -> str:
    from experiments import lab

    size = size or os.environ.get("XTRAIN_SIZE") or "quick"
    if size not in SIZES:
        raise XtrainError(f"there is no size {size!r}: expected one of {', '.join(SIZES)}")
    if size == "full" and not lab.gpu():
        raise XtrainError(f'the full size needs a GPU, and {lab.why_no_gpu()}. Use "quick"')
    return size


def run(name: str, size: str | None = None) -> dict[str, Any]:
    """Check, then measure. `size` defaults to $XTRAIN_SIZE, or else to "quick"."""
    from experiments import lab

    name, size = short_name(name), checked_size(size)
    module, began = module_of(name), time.perf_counter()
    settings = module.SIZES[size]
    if lab.gpu():
        settings = module.SIZES.get(f"{size} on a GPU", settings)
    compute = lab.nearest(module.COMPUTE)
    with backend.use(**compute):
        found = module.measure(compute, **settings)
        backend.trim()
    results = {
        "name": name,
        "title": module.__doc__.splitlines()[0],
        "size": size,
        "machine": lab.machine(),
        "recorded": False,
        "settings": settings,
        "compute": compute,
        "left_out": [],
        "seconds": round(time.perf_counter() - began, 2),
    }
    return json.loads(json.dumps(results | found, allow_nan=False))  # just as a file would hold it


def recorded(name: str) -> dict[str, Any]:
    """The results that ship with the course."""
    return _read(RESULTS / f"{short_name(name)}.json") | {"recorded": True}


def _read(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise XtrainError(f"cannot read results from {path}: {error}") from None


def _origin(results: dict[str, Any]) -> str:
    verb = "Recorded" if results["recorded"] else "Measured"
    text = f"{verb} on {results['machine']}, at {results['size']} size"
    if model := results["settings"].get("model"):
        batch = "" if "batches" in results["settings"] else ", batch {batch}"
        text += (": layers {layers}, width {width}, context {context}" + batch).format(**model)
    return text


def summary(results: dict[str, Any]) -> str:
    """A few lines: where the results come from, the figures, and what was left out."""
    lines = [results["title"], _origin(results), *module_of(results["name"]).report(results)]
    return "\n".join(lines + [f"Left out: {note}" for note in results["left_out"]])


def plot(results: dict[str, Any]) -> Any:
    """A matplotlib Figure, drawn from the results alone."""
    from experiments import drawing

    notes = [f"Left out: {note}" for note in results["left_out"]]
    with drawing.page(results["title"], _origin(results), notes) as figure:
        module_of(results["name"]).draw(results, figure)
    return figure


def write_results(name: str, size: str | None, folder: Path, replot: bool) -> None:
    """What the command does for one experiment."""
    file = folder / f"{name}.json"
    if replot:
        results = _read(file)
    else:
        folder.mkdir(parents=True, exist_ok=True)
        results = run(name, size)
        file.write_text(json.dumps(results, indent=1) + "\n")  # first, in case drawing fails
    results["recorded"] = folder.resolve() == RESULTS.resolve()
    plot(results).savefig(file.with_suffix(".png"), dpi=130)
    print(summary(results))
    print(f"{file.with_suffix('.png')} ({results['seconds']:.1f} s)\n", flush=True)
