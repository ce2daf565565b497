"""What every kind of batches offers, and the processes that share them.

A batch depends on the files, the batch size, the seed, the epoch and the step, and never on the number of
processes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Protocol, TypeVar

import numpy as np

from densedemo.arrays import Array
from densedemo.data.features import Statistics
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.data.statistics.reference import Reference
from densedemo.errors import SharedError

T = TypeVar("T")
DEFAULT_BATCH_SIZE = 1536
DEFAULT_NEGATIVES = 99


class Gather(Protocol):
    """Runs a function in every process, and returns all their results, which must be JSON.

    If it fails in one process, the error is raised in all.
    """

    def __call__(self, function: Callable[[], T], /) -> list[T]: ...


@dataclass(frozen=True)
class Peers:
    """The processes that read together, and this one's place among them."""

    index: int = 0
    count: int = 1
    gather: Gather = lambda function: [function()]

    def shards_to_read(self, shards: int) -> range:
        """Returns the shards that overlap this process's slice of a batch."""
        return range(self.index * shards // self.count, -(-(self.index + 1) * shards // self.count))

    def share(self, samples: int, shard: int = 0, shards: int = 1) -> range:
        """Returns this process's part of so many samples. Parts may differ in size, and may be empty.

        With `shards`, the samples are one shard's, and only the processes that read it share them.
        """
        return range(*(samples * int(edge) // self.count for edge in self.edges(shard, shards)))

    def edges(self, shard: int | Array, shards: int) -> list[Array]:
        """Returns where this process's part of each shard begins and ends, from 0 to `count`."""
        # Each process covers `shards` units of a line, and each shard covers `count`.
        edges = (index * shards - shard * self.count for index in (self.index, self.index + 1))
        return [np.minimum(np.maximum(edge, 0), self.count) for edge in edges]


class Batches(ABC):
    """This process's part of the training and evaluation samples.

    Attributes:
        notes: what the user should be told about the data.
        dropped: the training samples of an epoch that fill no batch.
        order: all that decides which samples a step gets. Checkpoints store it.
        eval_identity: names the evaluation samples, where `order` does not. Checkpoints store it too.
        eval_group: how many consecutive evaluation samples are ranked against each other.
        raw_ids: the ids that the keys stand for, if the converter has renumbered them.
        statistics: the mean and the standard deviation of each named number.
        leak: the reason to refuse training, if it would use evaluation samples.
    """

    name: str
    schema: Schema
    notes: list[str]
    batch_size: int
    steps_per_epoch: int
    dropped: int
    eval_samples: int
    order: dict[str, object]
    eval_identity: str | None = None
    eval_group = 1
    raw_ids: Mapping[str, Array] = MappingProxyType({})
    statistics: Statistics = MappingProxyType({})
    leak: str | None = None

    def check_trainable(self) -> None:
        """Refuses data that fills no batch. Opening does not, because evaluation needs no full batch."""
        if not self.steps_per_epoch:
            raise SharedError(
                f"{self.name} has {self.dropped:,} samples to train on, too few for one batch of "
                f"{self.batch_size:,}. Lower --global_batch_size, or use more data."
            )

    def preload(self) -> None:  # noqa: B027
        """Makes the batches that are held in memory, once the job is known to fit."""

    def training_labels(self) -> Iterator[Array]:
        """Yields the labels of the training samples in this process's files, except those of weight 0."""
        return iter(())

    @cached_property
    def reference(self) -> Reference:
        """What a checkpoint notes of the training samples' features. Only files have any."""
        return {}

    @abstractmethod
    def train_batch(self, epoch: int, step: int) -> Samples:
        """Returns this process's slice of one global batch."""

    @abstractmethod
    def eval_batches(self, batch_size: int) -> Iterator[Samples]:
        """Yields at least one batch, perhaps empty. Together the processes see every sample once."""
