"""The chief's handle on a shard that a server holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.kernels.core_shard import CoreShard, Purpose
from densedemo.kernels.shard import Refusal, ShardRows, ShardSpec


class RemoteShard(CoreShard):
    """A shard whose every method is a call to the server, where it has the table's `number`."""

    def __init__(self, call: Callable[..., Any], number: int, spec: ShardSpec) -> None:
        """`call` takes the name of a method of the server, and then its arguments."""
        super().__init__(spec)
        self._call = call
        self._number = number
        self._call_shard = partial(call, "shard", number)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._call_shard("reset_state", widths, fill)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._call_shard("clear")

    def reseed(self, spec: ShardSpec) -> None:
        self._call("reseed", self._number, spec.table.seed, spec.table.init_scale)
        self.spec = spec

    def row_count(self) -> int:
        return int(self._call_shard("row_count"))

    def erase(self, keys: np.ndarray) -> None:
        self._call_shard("erase", keys)

    def clock(self) -> tf.Tensor:
        return tf.constant(self._call_shard("clock"))

    def set_clock(self, clock: int) -> None:
        self._call_shard("set_clock", clock)

    def track_access(self) -> None:
        self._call_shard("track_access")

    def counters(self) -> np.ndarray:
        return self._call_shard("counters")

    def histogram(self, place: tf.Tensor, rank: tf.Tensor, waiting: bool = False) -> tf.Tensor:
        return tf.constant(self._call_shard("histogram", int(place), np.asarray(rank), waiting))

    def evict(self, threshold: tf.Tensor, waiting: bool = False) -> None:
        self._call_shard("evict", np.asarray(threshold), waiting)

    def keep_rows(self, wanted: np.ndarray, piece_rows: int, budget: int) -> None:
        self._call_shard("keep_rows", wanted, piece_rows, budget)

    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, ShardRows]:
        numbers, rows = self._call_shard("read_snapshot", only_copies, piece_rows)
        return numbers, ShardRows(*rows)

    def find_in_matrix(
        self, matrix: int, width: int, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        found, values = self._call_shard("find_in_matrix", matrix, width, keys)
        return found, values

    def write_matrices(
        self, keys: np.ndarray, matrices: Mapping[int, np.ndarray], purpose: Purpose
    ) -> Refusal | None:
        refusal = self._call("write", self._number, keys, matrices, purpose)
        return None if refusal is None else Refusal(refusal)

    def read_matrix(
        self, matrix: int, width: int, start: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        keys, values = self._call_shard("read_matrix", matrix, width, start, count)
        return keys, values.copy()  # The reply is read-only, and the caller may change this.
