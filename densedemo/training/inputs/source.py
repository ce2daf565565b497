"""One process's batches for a loop that all processes go through together."""

from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any
from weakref import WeakKeyDictionary

from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs import batches


class Peekable(Iterator[Any]):
    """Batches that do not depend on the training, so that one can be seen before its turn."""

    def __init__(self, data: Iterable[Any]) -> None:
        self._source, self._held = iter(data), list[Any]()

    def __next__(self) -> Any:
        item = self._held.pop() if self._held else next(self._source)
        if isinstance(item, Exception):
            raise item
        return item

    def peek(self) -> Any:
        """None at the end, and before an error, which waits for its turn too."""
        if not self._held:
            try:
                self._held.append(next(self._source))
            except Exception as error:
                self._held.append(error)
        return None if isinstance(self._held[0], Exception) else self._held[0]


# The generators of `Reader.train`, with their data's schema. They stay generators, which is what Keras takes.
FROM_READERS: WeakKeyDictionary[Any, Schema] = WeakKeyDictionary()


def schema_behind(data: Iterable[Any]) -> Schema | None:
    return FROM_READERS.get(data) if isinstance(data, GeneratorType) else None


class Source:
    """Keeps an error of the input until all processes can raise it."""

    def __init__(self, group: ProcessGroup, data: Iterable[Any]) -> None:
        self._group, self._batches, self._has_ended = group, iter(data), False
        self.failure: Exception | None = None

    def take(self) -> Any:
        """None from the end on, or from a failure."""
        try:
            if not self._has_ended:
                return batches.as_tensors(next(self._batches))
        except StopIteration:
            pass
        except Exception as error:
            self.failure = error
        self._has_ended = True
        return None

    def peek(self) -> Any:
        """What `take` will give, for data that is `Peekable`."""
        assert isinstance(self._batches, Peekable)
        item = None if self._has_ended else self._batches.peek()
        try:
            return None if item is None else batches.as_tensors(item)
        except Exception:  # `take` will meet it again
            return None

    def share_failure(self) -> None:
        """A collective that raises everywhere if any process has failed; a bug keeps its traceback there."""
        bug = None if isinstance(self.failure, DenseDemoError) else self.failure

        def raise_own() -> None:
            if self.failure:
                raise DenseDemoError(f"the input failed: {bug!r}") if bug else self.failure

        try:
            self._group.gather(raise_own)
        except SharedError:
            if bug:
                raise bug from None
            raise
