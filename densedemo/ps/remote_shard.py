"""The chief's handle on a shard that a server holds."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.embedding.request import Refusal, Rows
from densedemo.kernels.interface import CoreShard, Purpose, ShardSpec


class RemoteShard(CoreShard):
    def __init__(self, call: Callable[..., Any], number: int, spec: ShardSpec) -> None:
        """`call` calls a method of the server."""
        self._call, self._number, self.spec, self.widths = call, number, spec, [spec.width]
        self._there = partial(call, "shard", number)

    def reset_state(self, widths: list[int], fill: float) -> None:
        self._there("reset_state", widths, fill)
        self.widths = [self.spec.width, *widths]

    def clear(self) -> None:
        self._there("clear")

    def reseed(self, spec: ShardSpec) -> None:
        self._call("reseed", self._number, spec.seed, spec.unit)
        self.spec = spec

    def row_count(self) -> int:
        return int(self._there("row_count"))

    def erase(self, keys: np.ndarray) -> None:
        self._there("erase", keys)

    def call(self, function: str, words: Any) -> tf.Tensor:
        return tf.constant(self._there("call", function, np.asarray(words, np.int64)))

    def freeze(self, wanted: np.ndarray, piece_rows: int = 0, budget: int = 0) -> None:
        self._there("freeze", wanted, piece_rows, budget)

    def take(self, only_copies: bool, piece_rows: int) -> tuple[np.ndarray, Rows]:
        rows, (keys, matrices) = self._there("take", only_copies, piece_rows)
        return rows, (keys, matrices)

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
