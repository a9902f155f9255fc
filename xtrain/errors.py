"""The error that reaches users as one message, without a traceback."""


class XtrainError(Exception):
    """Bad input, or a machine that cannot do what was asked. The message names the cause."""
