"""The chief's handle on a shard that a server holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.kernels.core_shard import CoreShard, Purpose
from densedemo.kernels.shard import Refusal, ShardRows, ShardSpec


class RemoteShard(CoreShard):
    def __init__(self, call: Callable[..., Any], number: int, spec: ShardSpec) -> None:
        """`call` calls a method of the server."""
        super().__init__(spec)
        self._call, self._number = call, number
        self._there = partial(call, "shard", number)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._there("reset_state", widths, fill)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._there("clear")

    def reseed(self, spec: ShardSpec) -> None:
        self._call("reseed", self._number, spec.table.seed, spec.table.init_scale)
        self.spec = spec

    def row_count(self) -> int:
        return int(self._there("row_count"))

    def erase(self, keys: np.ndarray) -> None:
        self._there("erase", keys)

    def clock(self) -> tf.Tensor:
        return tf.constant(self._there("clock"))

    def set_clock(self, clock: int) -> None:
        self._there("set_clock", clock)

    def track_access(self) -> None:
        self._there("track_access")

    def counters(self) -> np.ndarray:
        return self._there("counters")

    def histogram(self, place: tf.Tensor, rank: tf.Tensor, waiting: bool = False) -> tf.Tensor:
        return tf.constant(self._there("histogram", int(place), np.asarray(rank), waiting))

    def evict(self, threshold: tf.Tensor, waiting: bool = False) -> None:
        self._there("evict", np.asarray(threshold), waiting)

    def keep_rows(self, wanted: np.ndarray, piece_rows: int, budget: int) -> None:
        self._there("keep_rows", wanted, piece_rows, budget)

    def read_snapshot(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, ShardRows]:
        numbers, rows = self._there("read_snapshot", only_copies, piece_rows)
        return numbers, ShardRows(*rows)

    def find_in_matrix(
        self, matrix: int, width: int, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        found, values = self._there("find_in_matrix", matrix, width, keys)
        return found, values

    def write_matrices(
        self, keys: np.ndarray, matrices: Mapping[int, np.ndarray], purpose: Purpose
    ) -> Refusal | None:
        refusal = self._call("write", self._number, keys, matrices, purpose)
        return None if refusal is None else Refusal(refusal)

    def read_matrix(
        self, matrix: int, width: int, start: int, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        keys, values = self._there("read_matrix", matrix, width, start, count)
        return keys, values.copy()  # which may be changed
