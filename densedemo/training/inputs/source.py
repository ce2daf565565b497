"""One process's batches for a loop that all processes go through together."""

from collections.abc import Callable, Iterable, Iterator

import keras

from densedemo.arrays import Nest
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs import batches
from densedemo.training.inputs.key_checks import drawing_for


class Peekable(Iterator[Nest]):
    """Batches that do not depend on the training, so that one can be seen before its turn."""

    def __init__(self, data: Iterable[Nest]) -> None:
        self._source = iter(data)
        self._held: list[Nest | Exception] = []  # the next item, once it has been peeked at

    def __next__(self) -> Nest:
        item = self._held.pop() if self._held else next(self._source)
        if isinstance(item, Exception):
            raise item
        return item

    def peek(self) -> Nest:
        """Returns the next batch. It returns None at the end, and before an error, which waits its turn."""
        if not self._held:
            try:
                self._held.append(next(self._source))
            except Exception as error:
                self._held.append(error)
        return None if isinstance(self._held[0], Exception) else self._held[0]


class Source:
    """The batches for a model. It keeps an error of the input until all processes can raise it."""

    def __init__(self, group: ProcessGroup, data: Iterable[Nest], model: keras.Model) -> None:
        self._group, self._model = group, model
        self._batches = iter(data)
        self._has_ended = False
        self.failure: Exception | None = None

    def take(self) -> Nest:
        """Returns the next batch, or None once the data has ended or failed."""
        try:
            if not self._has_ended:
                with drawing_for(self._model):
                    return batches.as_tensors(next(self._batches))
        except StopIteration:
            pass
        except Exception as error:
            self.failure = error
        self._has_ended = True
        return None

    def keep_error_of(self, check: Callable[[], None]) -> None:
        """Treats an error of the check as one of the input, so that all processes stop between two steps."""
        try:
            check()
        except DenseDemoError as error:
            self.failure = self.failure or error

    def peek(self) -> Nest:
        """Returns what `take` will give, for data that is `Peekable`."""
        assert isinstance(self._batches, Peekable)
        with drawing_for(self._model):
            item = None if self._has_ended else self._batches.peek()
        try:
            return None if item is None else batches.as_tensors(item)
        except Exception:  # `take` will meet it again
            return None

    def share_failure(self) -> None:
        """Raises in every process if the input of any has failed. A bug keeps its traceback in its own."""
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
