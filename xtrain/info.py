"""Say what this machine supports, and why not the rest."""

import argparse
import sys
from collections.abc import Sequence

from xtrain import cli
from xtrain.diagnostics import info
from xtrain.errors import XtrainError


@cli.command
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("xtrain info", description=__doc__)
    parser.add_argument(
        "--check",
        nargs="*",
        metavar="compute.key=value",
        help="test and time each fast path that this machine would use, under any keys given",
    )
    overrides = parser.parse_args(argv).check
    if overrides is None:
        return info.show()
    for override in overrides:
        if not override.startswith("compute."):
            raise XtrainError(f"{override!r}: expected compute.key=value")
    if not info.check(overrides):
        sys.exit(1)


if __name__ == "__main__":
    main()
