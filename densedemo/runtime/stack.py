"""Finds the calls that the running code was reached through, where Keras offers no hook."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any


def callers(*names: str) -> Iterator[FrameType]:
    """The calling thread's frames of functions with these names, from the innermost outward."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name.removeprefix("tf__") in names:  # AutoGraph adds that prefix
            yield frame


def arguments(frame: FrameType) -> list[Any]:
    """The present values of the frame's positional parameters."""
    code = frame.f_code
    return [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount]]
