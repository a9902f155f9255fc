"""The `xtrain` console script, and what every command does about errors."""

import argparse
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
from xtrain.errors import XtrainError
from xtrain.run import unused

COMMANDS = ("train", "sample", "chat", "evaluate", "export", "compare", "info")
Main = Callable[[Sequence[str] | None], None]


def command(function: Main) -> Callable[..., None]:
    """Bad input ends in one message and a non-zero status, never in a traceback."""

    @functools.wraps(function)
    def run(argv: Sequence[str] | None = None) -> None:
        for name in ("stdout", "stderr"):
            if getattr(sys, name) is None:  # it was closed, as by `>&-`
                setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        if isinstance(sys.stdout, io.TextIOWrapper):  # a console may not have a sample's characters
            sys.stdout.reconfigure(errors="backslashreplace")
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
                f"xtrain: out of memory: {error}. Raise train.accumulate, or lower model.context"
            )
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            try:
                sys.stdout.flush()
            except OSError:  # or Python would try again as it exits, and complain
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

    return run


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run folder, a Hugging Face folder or a hub name"
    )


def add_compute_keys(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "compute",
        nargs="*",
        metavar="section.key=value",
        default=[],
        help="compute keys such as compute.device=cpu, model.family, and model.options.NAME",
    )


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
    parser = argparse.ArgumentParser(
        "xtrain", description="A transformer trainer that you can read."
    )
    parser.add_argument("--version", action="version", version=f"xtrain {__version__}")
    parser.add_argument("command", choices=COMMANDS, help="each takes --help")
    name = parser.parse_args(sys.argv[1:2]).command
    importlib.import_module(f"xtrain.{name}").main(sys.argv[2:])


if __name__ == "__main__":
    main()
