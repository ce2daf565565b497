"""What `init()` returns. Only the public API looks the current one up; the rest is handed it."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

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
        self.comm, self.engine, self.devices = comm, engine, comm.devices
        self.size, self.is_first = (
            comm.size,
            comm.is_first and (not comm.pod or comm.pod.role == "chief"),
        )
        self.process_index, self.process_count = comm.process_index, comm.process_count
        # Gives the model whose `fit`, `evaluate` or `predict` is under way. `init` sets it.
        self.model_under_keras: Callable[[], keras.Model | None] = lambda: None
        self._state: dict[type, object] = {}
        self.together = comm.collectively  # its name in version 0.1

    def __getattr__(self, name: str) -> Any:
        """The communicator's collectives, such as `gather`."""
        return getattr(self.comm, name)

    @property
    def seed(self) -> int:
        return self.engine.seed

    def scope(self) -> AbstractContextManager[Any]:
        """Build models inside this, so that each of this process's devices has their weights."""
        return self.comm.scope()

    def state_of(self, kind: type[T]) -> T:
        """Returns this context's one instance of a class of a higher layer, made on first use."""
        if kind not in self._state:
            self._state[kind] = kind()
        return cast(T, self._state[kind])


_current: list[Context] = []


def make_current(context: Context) -> None:
    _current[:] = [context]


def current_or_none() -> Context | None:
    return _current[0] if _current else None


def current() -> Context:
    if not _current:
        raise DenseDemoError("call densedemo.init() first, at the start of the program.")
    return _current[0]
