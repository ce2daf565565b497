"""The `Context` that `init()` returns, and the current one, which is the process's only global state.

Only the public API looks the current context up. All other code is handed what it needs of it.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import TypeVar, cast

import keras

from densedemo.comm.base import Communicator
from densedemo.embedding.engine import Engine
from densedemo.errors import DenseDemoError

T = TypeVar("T")


class Context:
    """This process's place in the job.

    Attributes:
        size: the number of workers. A worker is one device.
        process_index, process_count: for dividing your own data among the processes.
        is_first: true in one process, which should print and write your own files.
        seed: the one that `init` was given.
    """

    def __init__(self, comm: Communicator, engine: Engine) -> None:
        self.comm = comm
        self.engine = engine
        self.devices = comm.devices
        self.size = comm.size
        self.process_index = comm.process_index
        self.process_count = comm.process_count
        self.is_first = comm.is_first and (not comm.pod or comm.pod.role == "chief")
        # All arguments of the first call of `init`. It is empty if only a command has started.
        self.init_arguments: Mapping[str, object] = {}
        # Gives the model whose `fit`, `evaluate` or `predict` is under way. `init` sets it.
        self.model_under_keras: Callable[[], keras.Model | None] = lambda: None
        self._state: dict[type, object] = {}

    @property
    def seed(self) -> int:
        return self.engine.seed

    def scope(self) -> AbstractContextManager[object]:
        """Returns the scope to build models in, so that each device of this process has their weights."""
        return self.comm.scope()

    def state_of(self, kind: type[T]) -> T:
        """Returns this context's one instance of a class of a higher layer, made on first use."""
        if kind not in self._state:
            self._state[kind] = kind()
        return cast(T, self._state[kind])


_current: list[Context] = []  # It has at most one element.


def make_current(context: Context) -> None:
    """Replaces the current context. What `init` was first given stays in force."""
    if _current:
        context.init_arguments = _current[0].init_arguments
    _current[:] = [context]


def current_or_none() -> Context | None:
    """Returns the current context, or None before `init`."""
    return _current[0] if _current else None


def current() -> Context:
    """Returns the current context, and refuses a program that has not called `init`."""
    if not _current:
        raise DenseDemoError("call densedemo.init() first, at the start of the program.")
    return _current[0]
