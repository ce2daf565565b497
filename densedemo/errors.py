"""The one exception that stands for a mistake a user can mend."""


class DenseDemoError(Exception):
    """Bad input or a bad set-up. The message names the cause and the cure.

    Commands print the message alone; any other exception is a bug and keeps its traceback.
    """


class SharedError(DenseDemoError):
    """An error that all workers have agreed on: each raises it at the same point."""


class DivergedError(SharedError):
    """Numbers are no longer finite. The weights that led there are not worth a checkpoint."""
