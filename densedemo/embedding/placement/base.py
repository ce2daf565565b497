"""What engines, kernels and checkpoints ask of a placement."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


@dataclass(frozen=True)
class Placement(ABC):
    """Gives each of a job's `workers` a shard of one table, perhaps an empty one.

    Keys are a NumPy array or a tensor, of int64.
    """

    workers: int
    name: ClassVar[str]
    is_replicated: ClassVar[bool] = False

    @property
    def owners(self) -> range:
        """The workers that divide the table among them, and save it."""
        return range(self.workers)

    @abstractmethod
    def owner_of(self, keys: Tensor) -> Tensor: ...

    @abstractmethod
    def fixed_rows(self, table: Table, worker: int) -> range:
        """Where the rows of a worker's shard start. Each is for its one key before the next start."""

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        """The keys of the rows that start there."""
        return starts

    def seen_from(self, worker: int) -> "Placement":
        """Where this worker sends its keys."""
        return self

    def has_rows_on(self, worker: int) -> bool:
        return worker in self.seen_from(worker).owners

    def holds(self, keys: Tensor, worker: int) -> Tensor:
        return self.seen_from(worker).owner_of(keys) == worker

    def parts_to_read(self, workers: Collection[int], saved: "Placement") -> list[int]:
        """The shards of a table that was placed as `saved` which can have keys for these workers."""
        if not any(map(self.has_rows_on, workers)):
            return []
        return list(workers if saved == self and not self.is_replicated else saved.owners)

    def __str__(self) -> str:
        first, last = self.owners[0], self.owners[-1]
        if self.is_replicated or len(self.owners) == self.workers:
            return self.name
        return f"{self.name} on {first}" + f" to {last}" * (last > first)
