"""What engines, kernels and checkpoints ask of a placement."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


@dataclass(frozen=True)
class Placement(ABC):
    """Gives each of `owners` a shard of one table, perhaps an empty one. It does not say who trains.

    Keys are a NumPy array or a tensor, of int64.
    """

    owners: int
    name: ClassVar[str]
    is_replicated: ClassVar[bool] = False

    @property
    def sole_owner(self) -> int | None:
        """The worker that answers for every key, if one does."""
        return None

    @abstractmethod
    def owner_of(self, keys: Tensor) -> Tensor:
        """The worker that answers for each key, and saves its row."""

    @abstractmethod
    def fixed_rows(self, table: Table, worker: int) -> range:
        """Where the rows of a worker's shard start. Each is for its one key before the next start."""

    def keys_from(self, starts: Tensor, worker: int) -> Tensor:
        """The keys of the rows that start there."""
        return starts

    def seen_from(self, worker: int) -> "Placement":
        """Where this worker sends its keys."""
        return self

    def holds(self, keys: Tensor, worker: int) -> Tensor:
        return self.seen_from(worker).owner_of(keys) == worker

    def parts_to_read(self, workers: Collection[int], saved: "Placement") -> list[int]:
        """The shards of a table that was placed as `saved` which can have keys for these workers."""
        if not any(self.seen_from(worker).sole_owner in (None, worker) for worker in workers):
            return []
        if saved.sole_owner is not None:
            return [saved.sole_owner]
        return list(workers if saved == self else range(saved.owners))

    def __str__(self) -> str:
        return self.name
