"""The program that renders chat templates: a line of JSON in, and a line of JSON out.

A template is code from a stranger. Jinja's sandbox keeps it from Python's internals, but not from
looping for ever or asking for a terabyte. So it gets a process that can end without taking ours
along. `template.py` runs this file, which imports nothing from xtrain so as to start quickly.
"""

import contextlib
import faulthandler
import functools
import json
import sys
import traceback
from datetime import datetime
from typing import NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

MAX_BYTES = 1 << 30


class Sandbox(ImmutableSandboxedEnvironment):
    def unsafe_undefined(self, obj: object, attribute: str) -> NoReturn:
        """Jinja itself would print nothing, and go on."""
        raise SecurityError(f"it reaches for {attribute!r}, which is unsafe")


class Generation(Extension):
    """A few templates put the assistant's part in a `generation` block. It changes no text."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> jinja2.nodes.Scope:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=4)
def compiled(source: str) -> jinja2.Template:
    """With the settings and the names that transformers gives a template."""
    sandbox = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, loopcontrols])
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def answer(source: str, variables: dict, parts: list[tuple[int, bool]], longest: int) -> dict:
    texts = []
    try:
        for count, prompt in parts:
            part = {"messages": variables["messages"][:count], "add_generation_prompt": prompt}
            texts.append(compiled(source).render(variables | part))
    except MemoryError:
        return {"error": f"needs more than {MAX_BYTES >> 30} GiB of memory"}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename in ("<template>", "<unknown>")]
        where = f" at its line {lines[-1]}" if lines else ""
        return {"error": f"fails{where}: {str(error)[:300]!r}"}
    if (length := max(map(len, texts))) > longest:
        return {"error": f"writes {length:,} characters, far more than it was given"}
    return {"texts": texts}


def main() -> None:
    with contextlib.suppress(ImportError, ValueError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    for line in sys.stdin:
        source, variables, parts, seconds = json.loads(line)
        # This watchdog is a thread in C, so it also ends one long operation, such as 9 ** 9 ** 9.
        faulthandler.dump_traceback_later(seconds, exit=True)
        result = answer(source, variables, parts, longest=8 * len(line) + (1 << 16))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
