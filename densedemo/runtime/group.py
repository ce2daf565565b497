"""The processes of a job, and the messages that they exchange outside TensorFlow's graphs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError, SharedError

T = TypeVar("T")


class ProcessGroup(ABC):
    """The processes of a job. Every method is a collective, which all call in the same order.

    If a function that is passed in raises DenseDemoError in any process, all raise SharedError.
    """

    process_index: int
    process_count: int

    @property
    def is_first(self) -> bool:
        return self.process_index == 0

    @abstractmethod
    def gather_arrays(self, array: Array, to: int | None = None) -> list[Array]:
        """Returns every process's `array`, in order. The arrays may differ in length.

        With `to`, only the process of that index receives them, and the others get an empty list.
        """

    def gather(self, function: Callable[[], object]) -> list[Any]:
        """Calls `function` in every process and returns all their results, which must be JSON."""
        try:
            outcome = {"result": function()}
        except DenseDemoError as error:
            outcome = {"error": str(error)}
        messages = self.gather_arrays(np.frombuffer(json.dumps(outcome).encode(), np.uint8))
        outcomes = [json.loads(message.tobytes()) for message in messages]
        failed = [i for i, outcome in enumerate(outcomes) if "error" in outcome]
        if failed:
            where = "" if len(failed) == len(outcomes) else f"on worker {failed[0]}: "
            raise SharedError(where + outcomes[failed[0]]["error"])
        return [outcome["result"] for outcome in outcomes]

    def collectively(self, function: Callable[[], T]) -> T:
        """Calls `function` in every process, and returns this one's result."""
        result: list[T] = []
        self.gather(lambda: result.append(function()))
        return result[0]

    def on_first(self, function: Callable[[], object]) -> Any:
        """Calls `function` in the first process alone, and broadcasts its JSON result."""
        return self.gather(lambda: function() if self.is_first else None)[0]

    def barrier(self) -> None:
        """Returns once every process has called it."""
        self.gather(lambda: None)
