"""The `xtrain` console script, and what every command does about errors."""

import argparse
import difflib
import functools
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from xtrain import __version__, backend
from xtrain.config import Config, apply_overrides, config_to_dict
from xtrain.config.family import came_from_users_code
from xtrain.config.loading import KEYS
from xtrain.errors import XtrainError
from xtrain.run import unused

COMMANDS = {
    "train": "Train a model from a config or a preset, or continue a run.",
    "sample": "Continue a prompt with a model.",
    "chat": "Talk to a fine-tuned model.",
    "evaluate": "Score a model on a text or on multiple-choice questions.",
    "export": "Write a run's model as a folder that transformers loads.",
    "compare": "Show several runs side by side, and plot their losses.",
    "info": "List what this machine supports.",
}
COMPUTE_KEYS = [key for key in KEYS if key.startswith("compute.")]
Main = Callable[[Sequence[str] | None], None]


def command(function: Main) -> Callable[..., None]:
    """Bad input ends in one message and a non-zero status, never in a traceback."""

    @functools.wraps(function)
    def run(argv: Sequence[str] | None = None) -> None:
        _set_up_output()
        warnings.formatwarning = lambda message, *where, **more: f"xtrain: {message}\n"
        try:
            function(argv)
            sys.stdout.flush()
        except BrokenPipeError:  # as in `xtrain sample ... | head`
            sys.exit(1)
        except (XtrainError, OSError) as error:
            if isinstance(error, OSError) and came_from_users_code(error):
                raise
            sys.exit(f"xtrain: {error}")
        except MemoryError as error:
            sys.exit(
                f"xtrain: out of memory: {error}. Work on fewer or shorter sequences at a time: "
                "in training, raise train.accumulate or lower model.context"
            )
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            try:
                sys.stdout.flush()
            except OSError:  # or Python would try again as it exits, and complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return run


def _set_up_output() -> None:
    # Windows would write to a file or a pipe in a code page, which lacks most characters.
    use_utf8 = sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING")
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, as by `>&-`
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        stream = getattr(sys, name)
        if isinstance(stream, io.TextIOWrapper):  # a console may not have a sample's characters
            stream.reconfigure(encoding="utf-8" if use_utf8 else None, errors="backslashreplace")


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub name"
    )


def add_compute_keys(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="section.key=value",
        default=[],
        help="a compute key such as compute.device=cpu, or model.family or model.options.NAME",
    )


def parse_with_keys(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None, keys: Sequence[str] = COMPUTE_KEYS
) -> argparse.Namespace:
    """Parse a command that takes `overrides` of these keys, before or after its options."""
    words = list(sys.argv[1:] if argv is None else argv)
    args, rest = parser.parse_known_intermixed_args(words)
    for word in rest:
        name, equals, _ = word.partition("=")
        is_override = equals and "." in name  # --optim.lr=1e-3 is an ordinary spelling too
        if word.startswith("-") and not is_override:
            raise XtrainError(_unknown_option(parser.prog, words[words.index(word) :], keys))
    args.overrides = [*args.overrides, *(word.removeprefix("--") for word in rest)]
    return args


def _unknown_option(program: str, words: list[str], keys: Sequence[str]) -> str:
    """Other trainers take `--steps 10`, so find the key that the first of `words` stands for."""
    option, _, value = words[0].partition("=")
    if not value and len(words) > 1 and not words[1].startswith("--"):
        value = words[1]
    name = option.lstrip("-").replace("-", "_").rpartition(".")[2]
    names = [key.partition(".")[2] for key in keys]
    nearest = difflib.get_close_matches(name[:100], names, n=1, cutoff=0.65)
    meant = [f"{key}={value or 'VALUE'}" for key in keys if key.partition(".")[2] in nearest]
    if meant:
        return f"there is no option {option}: did you mean {' or '.join(meant)}?"
    return f"there is no option {option}: see `{program} --help`"


def use_compute_keys(overrides: Sequence[str], advice: str) -> list[str]:
    """Returns the overrides that are for `load_model`.

    `advice` is for a stray word, which is most often a value that the shell has split.
    """
    for_model = [x for x in overrides if x.startswith(("model.family=", "model.options."))]
    for override in (rest := [x for x in overrides if x not in for_model]):
        if not override.startswith("compute."):
            more = ", model.family or model.options.NAME" if "=" in override else f". {advice}"
            raise XtrainError(f"{override!r}: expected an option, or compute.key=value{more}")
    backend.use(**config_to_dict(asked := apply_overrides(Config(), rest))["compute"])
    no_backward = asked.compute.recompute != "auto", "nothing is trained", "compute.recompute"
    for holds, why, key in [*unused.of_compute(asked, backend.current()), no_backward]:
        if holds:
            warnings.warn(f"not used, since {why}: {key}", stacklevel=1)
    return for_model


def main() -> None:
    listing = "".join(f"  {name:<10}{purpose}\n" for name, purpose in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "xtrain",
        description=f"A transformer trainer that is written to be read.\n\ncommands:\n{listing}",
        epilog="Start with `xtrain train quickstart`. `xtrain help COMMAND` explains a command.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"xtrain {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of the above")
    words = sys.argv[1:] or ["help"]
    if words[0] == "help":
        words = [*words[1:2], "--help"]
    name = parser.parse_args(words[:1]).command
    importlib.import_module(f"xtrain.{name}").main(words[1:])
