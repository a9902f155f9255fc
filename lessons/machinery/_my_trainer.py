"""The learner's own file, my_trainer.py, which grows by a piece with each check.

trainer.py is its model: a piece is a definition there that is also an exercise. Nothing is lost,
because each answer that passes first gets a new file in my_answers/, and a definition in
my_trainer.py is replaced only if it is the solution or one of those answers.
"""

import contextlib
import itertools
import linecache
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from unittest import mock

from lessons._definitions import definitions
from lessons._index import FOLDER
from xtrain import XtrainError
from xtrain.files import replace_atomically

FILE, ANSWERS = "my_trainer.py", "my_answers"
REFERENCE = (FOLDER / "trainer.py").read_text(encoding="utf-8")
SOLUTIONS = definitions(REFERENCE)
_NAMES = list(SOLUTIONS)
_OPENING = _NAMES[: _NAMES.index("Tensor")]  # the imports, and the tape
_CLOSING = _NAMES[_NAMES.index("main") + 1 :]  # the command line
_NEW = '''"""My GPT trainer, from lessons 4 to 7. A solution stands in for a piece left blank.

Edit it freely: a lesson never overwrites a change that was made here.
"""
'''
_loads = itertools.count()


def folder() -> Path:
    return Path(os.environ.get("XTRAIN_WORK") or FOLDER)


@contextlib.contextmanager
def scratch(copy_of: Path | None = None) -> Iterator[None]:
    """Notebooks that start in this block keep their answers in a folder that is thrown away."""
    with tempfile.TemporaryDirectory() as work, mock.patch.dict(os.environ, XTRAIN_WORK=work):
        if copy_of and (copy_of / FILE).is_file():
            shutil.copyfile(copy_of / FILE, Path(work, FILE))
        yield


def read() -> str:
    try:
        text = (folder() / FILE).read_text(encoding="utf-8-sig")
        definitions(text)
    except FileNotFoundError:
        return _NEW
    except (OSError, ValueError, SyntaxError) as error:
        raise XtrainError(f"{FILE} cannot be read, and was left as it is: {error}") from None
    return text


def load(text: str) -> ModuleType:
    """Run the text of a trainer, with solutions for the pieces that it lacks."""
    text, module = with_solutions(text, SOLUTIONS), ModuleType("my_trainer")
    name = f"{FILE}, load {next(_loads)}"
    linecache.cache[name] = len(text), None, text.splitlines(True), name  # for tracebacks
    exec(compile(text, name, "exec"), vars(module))
    return module


def with_solutions(text: str, names: Collection[str]) -> str:
    """Add those of `names` that are missing, each where it stands in the reference."""
    wanted = {*_OPENING, *names, *(_CLOSING if "main" in names else [])}
    reference, lines, present = REFERENCE.split("\n"), text.split("\n"), definitions(text)
    at = min((x.start for x in present.values()), default=len(lines)) - 1
    above, at = SOLUTIONS[_NAMES[0]].start - 1, max(at, 0)
    additions = []
    for name, solution in SOLUTIONS.items():
        if name in present:
            at = present[name].stop
        elif name in wanted:
            additions.append((at, reference[above : solution.stop]))  # with the headings above it
        above = solution.stop
    for at, added in sorted(additions, key=lambda addition: addition[0])[::-1]:
        lines[at:at] = added
    return "\n".join(lines)


def with_answer(text: str, name: str, source: str) -> str:
    """Put an answer in the place of the piece `name`, and its helpers above it."""
    text = with_solutions(text, [name])
    for defined, new in definitions(source).items():
        lines, present = text.split("\n"), definitions(text)
        if defined in present:
            lines[present[defined].start : present[defined].stop] = [new.text]
        else:
            lines.insert(present[name].start, new.text + "\n\n")
        text = "\n".join(lines)
    return text


def answers(exercise: str) -> list[str]:
    """The source of each answer that has passed, the latest last."""
    return [path.read_text(encoding="utf-8-sig") for path in _kept(exercise).values()]


def _kept(exercise: str) -> dict[int, Path]:
    paths = {path.stem.split(".")[-1]: path for path in folder().glob(f"{ANSWERS}/{exercise}.*.py")}
    return dict(sorted((int(number), path) for number, path in paths.items() if number.isdigit()))


def keep(exercise: str, source: str) -> None:
    if answers(exercise)[-1:] != [source]:
        path = folder() / ANSWERS / f"{exercise}.{max(_kept(exercise), default=0) + 1}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(source)


def is_yours(exercise: str, text: str) -> bool:
    name = exercise.partition(".")[2]
    found = definitions(text).get(name, SOLUTIONS[name]).text
    return found != SOLUTIONS[name].text or any(found in answer for answer in answers(exercise))


def update(exercise: str, source: str | None, earlier: Collection[str]) -> str:
    """Bring the file up to this piece, put in the answer if one passed, and say what it holds."""
    name, before = exercise.partition(".")[2], read()
    text = with_solutions(before, [*earlier, name])
    if source is None:
        whose = (
            "keeps your earlier answer" if is_yours(exercise, text) else "has the solution for now"
        )
        news = f"{FILE} {whose}."
    elif edited := _edited(exercise, source, text):
        news = (
            f"{FILE} has a different {edited} of your own, which stays. To use this cell's, delete "
            f"that one and check again. This one is kept in {ANSWERS}/."
        )
    else:
        text, news = with_answer(text, name, source), f"It is now in {FILE}."
    if text != before:
        folder().mkdir(parents=True, exist_ok=True)
        with replace_atomically((folder() / FILE).resolve()) as temporary:
            temporary.write_text(text, encoding="utf-8")
    return news


def _edited(exercise: str, source: str, text: str) -> str | None:
    """A definition that the answer would replace, and of which there is no other copy."""
    copies = [SOLUTIONS, *map(definitions, answers(exercise))]
    present = definitions(text)
    for name in definitions(source):
        known = [copy[name].text for copy in copies if name in copy]
        if name in present and present[name].text not in known:
            return name
    return None
