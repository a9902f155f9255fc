"""Build the manual and the course as a static website: `python -m docs.tools.website`.

The site is README.md and everything that its links lead to. Each of those files becomes a page of
Markdown at the same path, Zensical turns the pages into HTML, and a broken link fails the build.
"""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import latex2mathml.converter
import yaml

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
COPIED = {".png", ".svg", ".json"}  # a browser shows these as they are
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n\n"
# Code is matched too, so that `kernel[grid](x)` is not taken for a link.
CODE_OR_LINK = re.compile(r"(`+).*?\1|\]\((?!\w+:)([^)#\s]+)(#[^)\s]*)?\)", re.DOTALL)
CODE_OR_MATH = re.compile(r"(`+).*?\1|(\$\$?)([^\s$](?:[^$]*[^\s$])?)\2", re.DOTALL)


def stage(root: Path, pages: Path) -> None:
    """Write a page into `pages` for the README and for each file that it leads to."""
    waiting, seen = [root / "README.md"], set()
    while waiting:
        source = waiting.pop()
        if source in seen:
            continue
        seen.add(source)
        page = pages / page_of(source).relative_to(root)
        page.parent.mkdir(parents=True, exist_ok=True)
        if source.suffix in COPIED:
            shutil.copy(source, page)
            continue
        text, linked = relink(markdown(source, root), source, root)
        page.write_text(with_pictures(text, page), "utf-8")
        waiting += linked


def page_of(source: Path) -> Path:
    if source.suffix in {".md", *COPIED}:
        return source
    if source.suffix == ".ipynb":
        return source.with_suffix(".md")
    if source.is_dir():
        return source / "README.md"
    return source.with_name(source.name + ".md")


def markdown(source: Path, root: Path) -> str:
    if source.is_dir():
        files = sorted(path.name for path in source.glob("*.*") if path.is_file())
        body = "".join(f"- [`{name}`]({name})\n" for name in files)
    elif source.suffix == ".md":
        return source.read_text("utf-8")
    elif source.suffix == ".ipynb":
        return "\n\n".join(notebook_blocks(source))
    else:
        body = fenced(source.read_text("utf-8"), source.suffix[1:] or "text")
    return f"{UNSEARCHED}# `{source.relative_to(root).as_posix()}`\n\n{body}"


def notebook_blocks(path: Path) -> Iterator[str]:
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        text = "".join(cell["source"])
        yield fenced(text, "python") if cell["cell_type"] == "code" else with_mathml(text)
        for output in cell.get("outputs", []):
            data = output.get("data") or {"text/plain": output["text"]}
            if "image/png" in data:
                yield f"![The output of the code above](data:{''.join(data['image/png']).strip()})"
            elif "text/markdown" in data:
                yield "".join(data["text/markdown"])
            else:
                yield fenced("".join(data["text/plain"]), "{ .text .output .no-copy }")


def with_mathml(text: str) -> str:
    """Browsers draw MathML by themselves, where LaTeX would need a script from another site."""

    def replace(match: re.Match[str]) -> str:
        if not match[2]:
            return match[0]
        display = "block" if match[2] == "$$" else "inline"
        return latex2mathml.converter.convert(match[3], display=display)

    return CODE_OR_MATH.sub(replace, text)


def fenced(code: str, language: str) -> str:
    return f"````{language}\n{code.rstrip()}\n````"


def relink(text: str, source: Path, root: Path) -> tuple[str, list[Path]]:
    """The text with its links pointing at pages, and the files that those pages are made from."""
    folder = page_of(source).parent
    linked = []

    def replace(match: re.Match[str]) -> str:
        if not match[2]:
            return match[0]
        target = (folder / match[2]).resolve()
        if not target.exists() or not target.is_relative_to(root):
            sys.exit(f"{source.relative_to(root)} has a broken link to {match[2]}")
        if (target / "README.md").exists():
            target /= "README.md"
        linked.append(target)
        return f"]({Path(os.path.relpath(page_of(target), folder)).as_posix()}{match[3] or ''})"

    return CODE_OR_LINK.sub(replace, text), linked


def with_pictures(text: str, page: Path) -> str:
    """A notebook holds its pictures as text. As files, they keep the page quick to load."""
    parts = re.split(r"(?<=\]\()data:([^)]*)", text)
    for number in range(1, len(parts), 2):
        picture = page.with_name(f"{page.stem}-{number // 2}.png")
        picture.write_bytes(base64.b64decode(parts[number]))
        parts[number] = picture.name
    return "".join(parts)


def menu(index: Path, root: Path) -> Iterator[dict[str, list[dict[str, str]]]]:
    """Each `###` section of an index page, with the pages that the rows of its table link to."""
    for title, body in re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", index.read_text("utf-8"), re.M):
        entries = []
        for number, name, link in re.findall(r"^\| (?:(\w*) ?\| )?\[(.*?)\]\((.*?)\)", body, re.M):
            page = page_of((index.parent / link).resolve()).relative_to(root).as_posix()
            entries.append({f"{number}. {name}" if number else name: page})
        if entries:
            yield {title: entries}


def build(root: Path, site: Path) -> None:
    config = yaml.safe_load((HERE / "website.yml").read_text("utf-8"))
    course = [{"The course": "lessons/README.md"}, *menu(root / "lessons/README.md", root)]
    config["nav"] = [
        {"Manual": [{"Overview": "README.md"}, *menu(root / "README.md", root)]},
        {"Course": course},
    ]
    with tempfile.TemporaryDirectory() as scratch:
        stage(root, Path(scratch, "docs"))
        shutil.copy(HERE / "website.css", Path(scratch, "docs"))
        Path(scratch, "mkdocs.yml").write_text(yaml.safe_dump(config), "utf-8")
        command = [sys.executable, "-m", "zensical", "build", "--strict"]
        if subprocess.run(command, cwd=scratch).returncode:
            sys.exit("The site was not built")
        shutil.rmtree(site, ignore_errors=True)
        shutil.copytree(Path(scratch, "site"), site)


if __name__ == "__main__":
    build(ROOT, ROOT / "site")
    print("To read it, run `python3 -m http.server -d site` and open http://localhost:8000")
