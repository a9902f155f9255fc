"""The capstone's scorer. lessons/capstone/README.md has the rules.

`contest.py` trains and scores an entry, which `entry.py` reads. `meter.py` counts its FLOPs, and
`judging.py` examines its predictions. They catch accidents, and would not stop a determined cheat.
"""

from xtrain import XtrainError


class Refused(XtrainError):
    """The entry breaks a rule, so it gets no score."""
