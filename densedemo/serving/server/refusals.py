"""Why a request gets no answer, in the codes of both protocols."""

from enum import Enum


class Code(Enum):
    """Each has the name of gRPC's status, and HTTP's as its value."""

    INVALID_ARGUMENT = 400
    UNAUTHENTICATED = 401
    NOT_FOUND = 404
    DEADLINE_EXCEEDED = 408
    OUT_OF_RANGE = 413
    RESOURCE_EXHAUSTED = 429
    INTERNAL = 500
    UNAVAILABLE = 503


class RefusalError(Exception):
    """Its message goes to the client. It may quote the request, and so is cut short."""

    def __init__(self, message: str, code: Code = Code.INVALID_ARGUMENT) -> None:
        super().__init__(message[:1000].encode(errors="replace").decode())
        self.code = code
