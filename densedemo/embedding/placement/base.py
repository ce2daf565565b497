"""What engines, kernels and checkpoints ask of a placement. Nothing here imports TensorFlow."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

from densedemo.embedding.request import Tensor
from densedemo.embedding.table import Table


@dataclass(frozen=True)
class Placement(ABC):
    """Divides every table into one shard for each of `owners`. It does not say who trains."""

    owners: int
    advice: ClassVar[str]  # for the user whose shards are of very different sizes

    @abstractmethod
    def owner_of(self, keys: Tensor) -> Tensor:
        """Takes a key, or a NumPy array or a tensor of them."""

    @abstractmethod
    def fixed_keys(self, table: Table, owner: int) -> range:
        """An owner's keys of a fixed table, in the order of its rows."""

    @abstractmethod
    def fixed_row(self, offsets: Tensor) -> Tensor:
        """The rows, in their owners' shards, of the keys that lie so far above a table's first."""

    @abstractmethod
    def overlapping(self, owners: Collection[int], saved_owners: int) -> list[int]:
        """Which shards of a job with `saved_owners` can hold keys of these owners."""
