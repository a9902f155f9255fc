"""For lesson 26: a small stand-in for a crawl of the web, whose faults are known.

Its good text is the docstrings of this Python's standard library. The rest is made up here.
"""

import ast
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

Generator = np.random.Generator
_DEFINITIONS = ast.Module, ast.ClassDef, ast.FunctionDef
_MENU = "HOME SHOP BLOG LOGIN CART HELP JOBS PRESS DEALS GIFTS MAPS NEWS FORUM CONTACT"
_NOTICE = (
    "We value your privacy. We and our partners use cookies to keep you safe, to show you offers "
    "that you may enjoy, and to know how you browse. By staying you agree to our Cookie Policy and "
    "our Privacy Policy. You may always opt out. Copyright Bigshop Group. All rights reserved."
)
_LETTER = (
    "Dear {name}, thank you very much for shopping with us today! We have packed your order, and "
    "a van will bring your box by Friday. Should you be away, we will knock next door. Do you love "
    "what you bought? Why not tell your family, or give us five stars? We hope to welcome you back "
    "very soon. Warm wishes from everybody at Bigshop. Your order: {number}"
)


class Crawl(NamedTuple):
    documents: list[str]
    kinds: list[str]  # what each document really is, which no real crawl tells you
    validation: dict[str, list[str]]


def make_crawl() -> Crawl:
    rng = np.random.default_rng(0)
    prose, code = _from_the_library(rng)
    public = sorted(_take(prose, 20), key=len)[:3]  # short, so as to be a small part of a page
    validation = {"private": _take(prose, 40), "public": public, "code": _take(code, 20)}
    hosts = _take(prose, 90)
    makers: dict[str, Callable[[int], str]] = {
        "prose": lambda i: prose[i],
        "copy": lambda i: _NOTICE.replace(". ", rng.choice([". ", ".  ", ".\n"])),
        "near copy": lambda i: _LETTER.format(name=_word(rng).title(), number=1000 + i),
        "junk": lambda i: [_table, _menu, _spam][i % 3](rng),
        "code": lambda i: code[i],
        "quotation": lambda i: f"{hosts[i]} As somebody wrote: {public[i % 3]}",
    }
    counts = {"prose": min(len(prose), 500), "code": len(code), "quotation": len(hosts)}
    counts |= {"copy": 1500, "near copy": 900, "junk": 3000}
    pages = [(makers[kind](i), kind) for kind, count in counts.items() for i in range(count)]
    rng.shuffle(pages)
    return Crawl([text for text, _ in pages], [kind for _, kind in pages], validation)


def _from_the_library(rng: Generator) -> tuple[list[str], list[str]]:
    """Docstrings, and functions that have none, each of a few hundred characters."""
    prose, code = set(), set()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        source = path.read_text(encoding="utf-8")
        with warnings.catch_warnings(action="ignore"):
            nodes = [ast.parse(source)]
        for node in nodes:  # the list grows by what each one defines
            nodes += [child for child in node.body if isinstance(child, _DEFINITIONS)]
            docstring = ast.get_docstring(node)
            if docstring and ">>>" not in docstring:
                prose.add(" ".join(docstring.split()))
            elif not docstring and isinstance(node, ast.FunctionDef) and node.col_offset == 0:
                code.add(ast.unparse(node))
    prose, code = (sorted(x for x in texts if 200 <= len(x) <= 900) for texts in (prose, code))
    rng.shuffle(prose)
    rng.shuffle(code)
    return prose, code


def _take(texts: list[str], count: int) -> list[str]:
    return [texts.pop() for _ in range(count)]


def _word(rng: Generator) -> str:
    return "".join(rng.choice(list("bdgkvxz")) + rng.choice(list("aiouy")) for _ in range(4))


def _table(rng: Generator) -> str:
    rows = rng.integers(2**16, size=(10, 7))
    return "\n".join(" ".join(f"{number:05}" for number in row) for row in rows)


def _menu(rng: Generator) -> str:
    return " ".join(rng.choice(_MENU.split(), 70))


def _spam(rng: Generator) -> str:
    goods = _word(rng)
    return "\n".join([f"Buy {goods} and get the best {goods} NOW!!!"] * 8)
