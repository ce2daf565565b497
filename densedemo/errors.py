"""The exceptions that stand for mistakes which a user can mend."""


class DenseDemoError(Exception):
    """Bad input or a bad set-up. The message names the cause and the cure.

    Commands print the message alone; any other exception is a bug and keeps its traceback.
    """

    exit_status = 1


class SharedError(DenseDemoError):
    """An error that every process raises at the same point, so that none is left waiting."""


class DivergedError(SharedError):
    """Numbers are no longer finite. The weights that led there are not worth a checkpoint."""


class RequirementError(SharedError):
    """An evaluation has run, and the model is not good enough. A pipeline can tell that from a fault."""

    exit_status = 3
