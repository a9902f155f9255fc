"""What the course's notebooks call. lessons/README.md is the course's index."""

import os

# This folder is what a learner sees, so the package's modules lie in machinery/, out of the way.
# They are imported as if they lay here: machinery/draw.py is `lessons.draw`.
__path__.append(os.path.join(os.path.dirname(__file__), "machinery"))

from lessons._checking import check, my_pieces, my_trainer, yours
from lessons._showing import experiment, recorded, show
from lessons._training import copy_weights, losses, swap, tiny_trainer

__all__ = [
    "check", "copy_weights", "experiment", "losses", "my_pieces", "my_trainer", "recorded", "show",
    "swap", "tiny_trainer", "yours",
]  # fmt: skip

# On a CPU the lessons explain, and time, the backend that a reader can follow.
os.environ.setdefault("XTRAIN_CPU", "numpy")
