"""What the three baselines share: fixed tables in TensorFlow's variables, and gradients as slices."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.embedding.lookup.protocol import KeyGradients, LookupResult, RowGradients
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.store.rows import reset_values, rows_per_piece
from densedemo.embedding.table import Initializer, Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.interface import all_of
from densedemo.kernels.placement import RowWise
from densedemo.kernels.portable.kernels import PortableKernels
from densedemo.kernels.requests import AnyRequest, Request, tables_in
from densedemo.kernels.rules import Rule
from densedemo.kernels.shard import ShardRows
from densedemo.runtime.scopes import outside_scopes

Part: TypeAlias = list[
    tf.Variable
]  # It has the values of some rows, and then their optimizer state.
Slices: TypeAlias = list[
    tuple[Table, tf.IndexedSlices]
]  # These are gradients of this worker's rows.
# It takes the gradients of each request's vectors, which have a row for each key.
Backward: TypeAlias = Callable[[list[Tensor]], Slices]


def check_supported(table: Table, who: str) -> None:
    """Refuses a table that no baseline can hold. `who` is the runner or flag that has chosen one."""
    cure = "a run_sok_* runner on its own engine."
    if table.placement != RowWise.name:
        raise DenseDemoError(
            f"{who} places every table by rows, and {table.name!r} asks for {table.placement}. Use {cure}"
        )
    if option := table.needs_a_core:
        raise DenseDemoError(
            f"{who} does not have the option {option} of table {table.name!r}. Use {cure}"
        )
    if not table.rows:
        raise DenseDemoError(
            f"{who} needs fixed tables, but table {table.name!r} grows. Give it a size "
            f"(--vocabulary_size, or `rows`), or use {cure}"
        )


class VariableStore:
    """A `Store` of fixed tables for a process with one worker, placed by rows.

    The worker's rows of a table lie in one `Part`, or in several, by row number modulo the parts.

    Attributes:
        engine_name: names the engine in messages.
        devices: those on which the parts are created, in turn.
        slice_bytes: if above 0, tables are cut into parts of at least this size.
    """

    def __init__(
        self,
        engine_name: str,
        catalog: Catalog,
        devices: Sequence[str],
        drain: Callable[[], object] = lambda: None,
    ) -> None:
        """`drain` waits for the steps in flight, if other processes take them."""
        self.engine_name = engine_name
        self.catalog = catalog
        self.devices = devices
        self.slice_bytes = 0
        self.placement = RowWise(catalog.comm.size)
        self._drain = drain
        self._next_devices = cycle(devices)
        self._parts: WeakKeyDictionary[Table, list[Part]] = WeakKeyDictionary()

    def find(self, table: Table, keys: Array) -> tuple[Array, ShardRows]:
        found = self._holds(keys) & (keys >= table.first_key) & (keys < table.fixed_keys.stop)
        return found, self._read(table, keys[found], state=True)

    def insert(self, table: Table, rows: ShardRows) -> None:
        self._drain()
        rows = rows.select(self._holds(rows.keys))
        numbers = tf.constant(self.rows_of(table, rows.keys))
        for i, matrix in enumerate(rows.matrices):
            for part, indices, values in self.divide(table, numbers, tf.constant(matrix)):
                tf.raw_ops.ResourceScatterUpdate(
                    resource=part[i].handle, indices=indices, updates=values
                )

    def erase(self, table: Table, keys: Array) -> None:
        reset_values(self, table, keys)

    def scan(self, table: Table, local_index: int, state: bool = False) -> Iterator[ShardRows]:
        for keys in self._pieces_of_keys(table):
            yield self._read(table, keys, state)

    def row_counts(self, table: Table) -> list[int]:
        return [len(self.own_keys(table))]

    def clear(self, table: Table) -> None:
        catalog = self.catalog
        for keys in self._pieces_of_keys(table):
            values = catalog.initial_values(table, keys)
            state = [
                np.full_like(values, catalog.rules[table].state_fill)
                for _ in catalog.state_of(table)
            ]
            self.insert(table, ShardRows(keys, [values, *state]))

    def reset_state(self, table: Table, rule: Rule) -> None:
        if not rule.in_keras or rule.l2 or rule.weight_decay:
            raise DenseDemoError(
                f"the {self.engine_name} engine steps table {table.name!r} with a stock Keras optimizer: "
                "sgd, adagrad or adam, with no penalty or weight decay. Use a run_sok_* runner on its own "
                "engine."
            )
        for part in self.parts(table):
            with tf.device(part[0].device):
                part[1:] = self._new_state(table, rule, part[0])
        self.catalog.rules[table] = rule

    def reseed(self, table: Table, initializer: Initializer) -> None:
        self.catalog.restored_initializers[table] = initializer

    def own_keys(self, table: Table) -> range:
        """Returns the keys that this worker owns, in the order of their rows."""
        return self.placement.fixed_rows(table, self.catalog.local_owners[0])

    def rows_of(self, table: Table, keys: Array | Tensor) -> Array | Tensor:
        """Returns the row numbers of some keys that this worker owns."""
        return self.placement.fixed_row(keys - table.first_key)

    def parts(self, table: Table) -> list[Part]:
        """Returns the variables of a table, which are allocated at its first use."""

        def allocate() -> None:
            rows = len(self.own_keys(table))
            slices = rows * table.value_bytes // self.slice_bytes if self.slice_bytes else 1
            count = min(len(self.devices), max(1, slices))
            parts = []
            for first in range(count):
                with tf.device(next(self._next_devices)):
                    parts.append([self._new_variable(table, len(range(first, rows, count)))])
            self._parts[table] = parts
            self.clear(table)

        if table not in self._parts:
            outside_scopes(allocate)
        return self._parts[table]

    def divide(
        self, table: Table, rows: Tensor, values: Tensor
    ) -> list[tuple[Part, Tensor, Tensor]]:
        """Returns each part with its own numbers for those of the rows that it has, and their values."""
        parts = self.parts(table)
        if len(parts) == 1:
            return [(parts[0], rows, values)]
        holders = tf.cast(rows % len(parts), tf.int32)
        rows_by_part = tf.dynamic_partition(rows // len(parts), holders, len(parts))
        values_by_part = tf.dynamic_partition(values, holders, len(parts))
        return list(zip(parts, rows_by_part, values_by_part, strict=True))

    def gather(self, table: Table, rows: Tensor, matrix: int = 0) -> Tensor:
        """Returns these rows of the values, or of a later matrix."""
        divided = self.divide(table, rows, tf.range(tf.size(rows)))
        values = [part[matrix].sparse_read(indices) for part, indices, _ in divided]
        if len(values) == 1:
            return values[0]
        return tf.dynamic_stitch([places for _, _, places in divided], values)

    def _new_variable(self, table: Table, rows: int) -> tf.Variable:
        return tf.Variable(tf.zeros([max(rows, 1), table.width]), trainable=False)

    def _new_state(self, table: Table, rule: Rule, values: tf.Variable) -> list[tf.Variable]:
        return [
            tf.Variable(tf.fill(values.shape, rule.state_fill), trainable=False)
            for _ in rule.state(table.width)
        ]

    def _holds(self, keys: Array) -> Array:
        return self.placement.holds(keys, self.catalog.local_owners[0])

    def _read(self, table: Table, keys: Array, state: bool) -> ShardRows:
        self._drain()
        count = 1 + len(self.catalog.state_of(table)) if state else 1
        rows = tf.constant(self.rows_of(table, keys))
        return ShardRows(keys, [self.gather(table, rows, i).numpy() for i in range(count)])

    def _pieces_of_keys(self, table: Table) -> Iterator[Array]:
        keys, size = self.own_keys(table), rows_per_piece(table)
        for start in range(0, len(keys), size):
            piece = keys[start : start + size]
            yield np.arange(piece.start, piece.stop, piece.step)


@dataclass(frozen=True)
class StockResult(LookupResult):
    vectors: list[Tensor]  # Each request's has a row for each key.
    backward: Backward


@dataclass(frozen=True)
class StockGradients(RowGradients):
    slices: Slices

    @classmethod
    def of(cls, tables: Sequence[Table], slices: Slices) -> "StockGradients":
        finiteness = tf.add_n([tf.reduce_sum(gradient.values) for _, gradient in slices])
        return cls(tables, checks.no_refusals(len(tables)), finiteness, slices)

    def of_table(self, table: Table) -> list[tf.IndexedSlices]:
        return [gradient for other, gradient in self.slices if other is table]


class StockLookup(ABC):
    """A `Lookup` that fetches a vector for each key, and pools bags on the worker that asked."""

    pools_bags = False

    @abstractmethod
    def fetch(
        self, requests: Sequence[Request[Table]], wire: tf.DType
    ) -> tuple[list[Tensor], Backward]:
        """Returns each request's vectors, and the function that sends their gradients to the owners."""

    def forward(
        self, requests: Sequence[AnyRequest[Table]], training: bool, wire: tf.DType
    ) -> StockResult:
        single = all_of(Request, requests)
        vectors, backward = self.fetch(single, wire)
        return StockResult(requests, list(map(pooling.pool, vectors, single)), vectors, backward)

    def unpooled(self, result: StockResult, i: int) -> Tensor:
        return result.vectors[i]

    def return_gradients(self, result: StockResult, gradients: list[Tensor]) -> StockGradients:
        by_key = list(map(pooling.unpool, gradients, all_of(Request, result.requests)))
        return StockGradients.of(tables_in(result.requests), result.backward(by_key))


class StockUpdater(ABC):
    """An `Updater` that steps one table after another."""

    def __init__(self, store: VariableStore) -> None:
        self.store = store

    @abstractmethod
    def step_table(
        self,
        table: Table,
        gradients: Sequence[tf.IndexedSlices],
        rule: Rule,
        rate: Tensor,
        step: Tensor,
        scale: Tensor,
    ) -> None:
        """Steps a table by `scale` times the sum of these gradients."""

    def update(
        self,
        arrived: Sequence[StockGradients],
        rules: Mapping[Table, tuple[Rule, Tensor]],
        step: Tensor,
        scale: Tensor,
    ) -> None:
        for table, (rule, rate) in rules.items():
            gradients = [gradient for sent in arrived for gradient in sent.of_table(table)]
            self.step_table(table, gradients, rule, rate, step, scale)

    def discard(self, arrived: Sequence[StockGradients]) -> None:  # noqa: B027
        """Does nothing, because a step creates no row of a fixed table."""

    def by_key(self, arrived: StockGradients) -> dict[Table, KeyGradients]:
        by_table = {}
        for table in arrived.tables:
            rows, values = concatenate(arrived.of_table(table))
            keys = self.store.own_keys(table)
            by_table[table] = KeyGradients(keys.start + rows * keys.step, values)
        return by_table

    def from_keys(
        self, local_index: int, gradients: Mapping[Table, KeyGradients]
    ) -> StockGradients:
        slices = [
            (table, tf.IndexedSlices(part.values, self.store.rows_of(table, part.keys)))
            for table, part in gradients.items()
        ]
        return StockGradients.of(list(gradients), slices)


def concatenate(gradients: Sequence[tf.IndexedSlices]) -> tuple[Tensor, Tensor]:
    """Returns the rows of all these gradients end to end, and their values."""
    rows = tf.concat([gradient.indices for gradient in gradients], axis=0)
    return rows, tf.concat([gradient.values for gradient in gradients], axis=0)


def stock_engine(
    lookup: StockLookup, updater: StockUpdater, kernels: str, description: str
) -> Engine:
    """Returns the engine of a baseline, which has none of the optional parts."""
    return Engine(
        name=updater.store.engine_name,
        kernels=kernels,
        description=description,
        lookup=lookup,
        store=updater.store,
        updater=updater,
        dense_kernels=PortableKernels(),
    )
