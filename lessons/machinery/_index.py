"""The course's order, which is that of the tables in lessons/README.md."""

import re
from pathlib import Path
from typing import NamedTuple

from xtrain import XtrainError

FOLDER = Path(__file__).resolve().parents[1]
ROOT = FOLDER.parent  # JupyterLab serves this, so that links to the source and the manual open
INDEX = FOLDER / "README.md"
_ROW = re.compile(r"\| (\d+) \| \[(.+?)\]\((.+?)\)")


class Entry(NamedTuple):
    part: str
    number: int
    title: str
    file: str

    def link(self) -> str:
        return f"[{self.number}. {self.title}]({self.file})"


def entries() -> list[Entry]:
    found, part = [], ""
    for line in INDEX.read_text(encoding="utf-8").splitlines():
        if line.startswith("#"):
            part = line.lstrip("# ")
        elif row := _ROW.match(line):
            found.append(Entry(part, int(row[1]), row[2], row[3]))
    return found


def navigation(lesson: str) -> str:
    """The line of links that stands above and below a lesson."""
    course = entries()
    names = [entry.file[:3] for entry in course]
    if lesson not in names:
        raise XtrainError(f"{lesson} has no row in the tables of lessons/README.md")
    place = names.index(lesson)
    links = ["[Index](README.md)", course[place].part, f"[Solutions](solutions/{lesson}.py)"]
    if place + 1 < len(course):
        links.append(f"Next: {course[place + 1].link()}")
    return " · ".join(links)
