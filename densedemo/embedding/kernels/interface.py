"""What a set of kernels does.

Exchanged keys, vectors and gradients are flat, ordered by worker and then by table, with a
[workers, tables] matrix of counts beside them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.embedding.engine import Request, Rows
from densedemo.embedding.rules import Rule
from densedemo.embedding.table import Table
from densedemo.hashing import signed


@dataclass(frozen=True)
class ShardSpec:
    """Holds no Table, so that a shard is freed with its table."""

    width: int
    workers: int
    grows: bool
    fixed_keys: range  # by row
    max_rows: int  # of this shard, if it grows
    stream: int
    unit: float  # the step between possible first values
    device: str

    @classmethod
    def of(cls, table: Table, rank: int, workers: int, stream: int, device: str) -> "ShardSpec":
        own, most = table.fixed_keys_of(rank, workers), table.max_rows_per_worker or 2**31 - 1
        unit = table.init_scale / 2**23
        return cls(table.width, workers, not table.rows, own, most, signed(stream), unit, device)


class Shard(ABC):
    """One worker's rows of one table. These methods run eagerly."""

    spec: ShardSpec

    @abstractmethod
    def reset_state(self, widths: list[int], fill: float) -> None: ...

    @abstractmethod
    def clear(self) -> None:
        """Returns to the untrained table, in place: traced steps refer to this shard."""

    @abstractmethod
    def row_count(self) -> int: ...

    @abstractmethod
    def read(self, start: int, stop: int, matrices: int) -> Rows:
        """These rows of the first so many matrices."""

    @abstractmethod
    def write(self, keys: np.ndarray, matrices: Sequence[np.ndarray]) -> bool:
        """False if there was no room."""


class Route(ABC):
    """The asking worker's side of one lookup."""

    keys: tf.Tensor  # distinct within each table, grouped by owner
    counts: tf.Tensor
    bounds: tf.Tensor  # [tables, 2]: smallest and largest key; the wrong way round if none

    @abstractmethod
    def expand(self, vectors: tf.Tensor) -> list[tf.Tensor]:
        """From a vector for each of `keys` to each request's output."""

    @abstractmethod
    def unpooled(self, vectors: tf.Tensor, request: int) -> tf.Tensor: ...

    @abstractmethod
    def collapse(self, gradients: list[tf.Tensor]) -> tf.Tensor:
        """The gradient of `expand`."""


@dataclass(frozen=True)
class Received:
    """The keys that all workers ask of one owner."""

    shards: Sequence[Any]
    keys: tf.Tensor
    counts: tf.Tensor


class Kernels(ABC):
    name: str
    native_ops: Any = None

    @abstractmethod
    def new_shard(self, spec: ShardSpec) -> Shard: ...

    @abstractmethod
    def route(self, requests: Sequence[Request], tables: list[Table], workers: int) -> Route: ...

    @abstractmethod
    def serve(self, asked: Received) -> tuple[tf.Tensor, Any]:
        """The vectors, and the rows found. A key with no row reads its first value."""

    def serve_directly(self, asked: Received, route: Route) -> tuple[list[tf.Tensor], Any] | None:
        """For a lone worker: `serve` and `expand` in one, or None if that would not pay.

        `update` then takes the route and the outputs' gradients in place of collapsed ones.
        """
        return None

    @abstractmethod
    def claim(self, asked: Received, found: Any) -> tuple[Any, tf.Tensor]:
        """Creates the missing rows. Returns all rows, and 1.0 for each table that had no room."""

    @abstractmethod
    def update(
        self,
        lookups: Sequence[tuple[Received, Any, Any]],
        rule: Rule,
        rate: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        """Takes the keys, rows and gradients of each lookup. Adam's `rate` is bias-corrected."""
