"""The errors of a pod that cannot reach another."""

from densedemo.errors import DenseDemoError

LOST = 75  # The status of a job that has lost a server or its chief, and should be started again.


class UnreachableError(DenseDemoError):
    """A server or the chief does not answer, or has been started again."""

    exit_status = LOST


class WrongSecretError(UnreachableError):
    """The pod that was called has another secret, and so belongs to another job."""
