"""The `Context` that `init()` returns, and the current one, which is the process's only global state.

Only the public API looks the current context up. All other code is handed what it needs of it.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar, cast

from densedemo.embedding.engine import Engine
from densedemo.embedding.keras_bridge import KerasBridge
from densedemo.embedding.update.recording import EagerTags, ForwardPasses
from densedemo.errors import DenseDemoError

T = TypeVar("T")


class Drainable(Protocol):
    """What the context needs of a training driver that may have batches in flight."""

    def drain(self, afresh: bool = False) -> int: ...


class PendingSave(Protocol):
    """A checkpoint that is being written while training goes on."""

    def advance(self, wait: bool) -> None:
        """A collective that moves it on, with `wait` until it is complete. It raises if the write failed."""


class Context:
    """This process's place in the job.

    Attributes:
        size: the number of workers. A worker is one device.
        process_index, process_count: for dividing your own data among the processes.
        is_first: true in one process, which should print and write your own files.
        seed: the one that `init` was given.
    """

    def __init__(
        self, engine: Engine, is_first: bool, keras: KerasBridge, eager_tags: EagerTags
    ) -> None:
        self.engine = engine
        self.comm = comm = engine.comm
        self.devices = comm.devices
        self.size = comm.size
        self.process_index = comm.process_index
        self.process_count = comm.process_count
        self.is_first = is_first
        self.keras = keras
        self.eager_tags = eager_tags
        self.forward_passes = ForwardPasses(comm)
        # A driver sets it if its steps run in other processes.
        self.driver: Drainable | None = None
        self.pending_save: PendingSave | None = None
        # These are all arguments of the first call of `init`. A command starts without any.
        self.init_arguments: Mapping[str, object] = {}
        self._state: dict[type, object] = {}

    @property
    def seed(self) -> int:
        return self.engine.seed

    def scope(self) -> AbstractContextManager[object]:
        """Returns the scope to build models in, so that each device of this process has their weights."""
        return self.comm.scope()

    def drain(self, afresh: bool = False) -> int:
        """Lets the batches in flight finish, so that the model is that of a whole step.

        Returns how many have been applied beyond those whose losses `Trainer.train` has yielded. `afresh`
        forgets those, and the batches that were read ahead.
        """
        return self.driver.drain(afresh) if self.driver else 0

    def finish_saving(self, wait: bool = True) -> None:
        """A collective that completes the checkpoint being written, or without `wait` only moves it on."""
        if self.pending_save:
            self.pending_save.advance(wait)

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
