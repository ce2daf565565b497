"""The baseline engine of `run_tf`: model parallelism in stock ops and Keras optimizers.

It uses nothing of the sharded engine. Workers all-gather their distinct keys, each fills in the
rows that it owns, and an all-reduce gives all of them every vector. Gradients are all-gathered,
and each owner keeps its own. Tables of one width travel together.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import keras
import numpy as np
import tensorflow as tf

from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.multiworker import MultiWorkerCommunicator, padded_length
from densedemo.embedding import checks, phases
from densedemo.embedding.engine import Engine, rows_per_piece
from densedemo.embedding.request import KeyGradients, Lookup, RowGradients, Rows
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.placement import RowWise
from densedemo.kernels.requests import Request, tables_in
from densedemo.kernels.rules import Rule
from densedemo.runtime.scopes import outside_scopes


@dataclass(frozen=True)
class StockLookup(Lookup):
    vectors: list[tf.Tensor]  # for each request, one for each key
    # Each takes the gradients of those vectors, and gives those of some of this worker's rows.
    backward: list[Callable[[list[tf.Tensor]], dict[Table, tf.IndexedSlices]]]


@dataclass(frozen=True)
class StockGradients(RowGradients):
    slices: list[tuple[Table, tf.IndexedSlices]]


def check_stock_rule(engine: str, table: Table, rule: Rule) -> None:
    if not rule.in_keras or rule.l2 or rule.weight_decay:
        raise DenseDemoError(
            f"the {engine} engine steps table {table.name!r} with a stock Keras optimizer: sgd, "
            "adagrad or adam, with no penalty or weight decay. Use a run_sok_* runner on its own engine."
        )


class BaselineEngine(Engine[StockLookup, StockGradients]):
    name = "baseline"
    kernels = "portable"
    description = "the baseline engine with stock (portable) TensorFlow kernels"

    def __init__(self, comm: Communicator, seed: int = 0) -> None:
        super().__init__(comm, seed)
        self.placement = RowWise(comm.size)  # of every table
        self._variables: WeakKeyDictionary[Table, tf.Variable] = WeakKeyDictionary()
        self._optimizers: WeakKeyDictionary[Table, Any] = WeakKeyDictionary()

    def lookup(
        self, requests: Sequence[Request[Table]], training: bool, wire: tf.DType
    ) -> StockLookup:
        requests = phases.mark_keys("key_exchange", requests)
        self._check_keys(requests)
        widths = dict.fromkeys(request.table.width for request in requests)
        trips = [_RoundTrip(self, requests, width, wire) for width in widths]
        by_request = {i: vectors for trip in trips for i, vectors in trip.vectors.items()}
        vectors = [by_request[i] for i in range(len(requests))]
        outputs = list(map(pooling.pool, vectors, requests))
        return StockLookup(requests, outputs, vectors, [trip.return_gradients for trip in trips])

    def unpooled(self, lookup: StockLookup, i: int) -> tf.Tensor:
        return lookup.vectors[i]

    def return_gradients(self, lookup: StockLookup, gradients: list[tf.Tensor]) -> StockGradients:
        by_key = list(map(pooling.unpool, gradients, lookup.requests))
        tables = tables_in(lookup.requests)
        slices = [pair for backward in lookup.backward for pair in backward(by_key).items()]
        probe = tf.add_n([tf.reduce_sum(gradient.values) for _, gradient in slices])
        return StockGradients(tables, checks.no_refusals(len(tables)), probe, slices)

    def _check_keys(self, requests: Sequence[Request[Table]]) -> None:
        bounds = tf.stack([[int64_ops.reduce_min(r.keys), tf.reduce_max(r.keys)] for r in requests])
        checks.report_keys_outside([r.table for r in requests], self.comm.all_gather(bounds))
        if flags := checks.misfit_flags(requests):
            checks.report_misfits(requests, self.comm.all_gather(tf.stack(flags)))

    def attach(self, table: Table, rule: Rule) -> None:
        check_stock_rule(self.name, table, rule)
        optimizer = rule.keras_optimizer(keras.optimizers, 0.0)
        with tf.device(self.comm.devices.table_names[0]):
            optimizer.build([self.variable(table)])
        self._optimizers[table], self.rules[table] = optimizer, rule

    def update(
        self,
        arrived: Sequence[StockGradients],
        rules: Mapping[Table, tuple[Rule, tf.Tensor]],
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        for table in dict.fromkeys(table for each in arrived for table in each.tables):
            parts = [part for each in arrived for t, part in each.slices if t is table]
            rows = tf.concat([part.indices for part in parts], axis=0)
            values = tf.concat([part.values for part in parts], axis=0) * scale
            variable, optimizer = self.variable(table), self._optimizers[table]
            rule, rate = rules[table]
            # Keras optimizers do not merge repeated indices, and only SGD is sparse throughout.
            if rule.name == "sgd":
                gradient = tf.IndexedSlices(values, rows, tf.shape(variable, tf.int64))
            else:
                gradient = tf.math.unsorted_segment_sum(values, rows, variable.shape[0])
            optimizer.learning_rate = rate
            optimizer.iterations.assign(step - 1)
            optimizer.apply([gradient], [variable])

    def gradients_by_key(self, arrived: StockGradients) -> dict[Table, KeyGradients]:
        def keyed(table: Table) -> KeyGradients:
            parts, own = [part for t, part in arrived.slices if t is table], self._own(table)
            rows = tf.concat([part.indices for part in parts], axis=0)
            return KeyGradients(
                own.start + rows * own.step, tf.concat([p.values for p in parts], 0)
            )

        return {table: keyed(table) for table in arrived.tables}

    def from_keys(
        self, local_index: int, gradients: Mapping[Table, KeyGradients]
    ) -> StockGradients:
        slices = [
            (t, tf.IndexedSlices(g.values, self._rows(t, g.keys))) for t, g in gradients.items()
        ]
        return StockGradients(list(gradients), checks.no_refusals(len(slices)), 0.0, slices)

    def discard(self, arrived: Sequence[StockGradients]) -> None:
        """Its tables are fixed, so no step creates a row."""

    def row_counts(self, table: Table) -> list[int]:
        return [len(self._own(table))]

    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        matrices = self._matrices(table) if state else [self.variable(table)]
        for keys in self._own_keys(table):
            yield keys, [tf.gather(m, self._rows(table, keys)).numpy() for m in matrices]

    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        mine = self.placement.owner_of(keys) == self.local_owners[0]
        rows = tf.constant(self._rows(table, keys[mine]))
        for variable, values in zip(self._matrices(table), matrices, strict=False):
            variable.scatter_update(tf.IndexedSlices(tf.constant(values[mine]), rows))

    def clear(self, table: Table) -> None:
        for keys in self._own_keys(table):
            values = self.initial_values(table, keys)
            state = [
                np.full_like(values, self.rules[table].state_fill) for _ in self.state_of(table)
            ]
            self.write(table, keys, values, *state)

    @staticmethod
    def check_supported(table: Table, who: str) -> None:
        if table.placement != RowWise.name:
            raise DenseDemoError(
                f"{who} places every table by rows, and {table.name!r} asks for {table.placement}. "
                "Use a run_sok_* runner on its own engine."
            )
        if option := table.needs_a_core:
            raise DenseDemoError(
                f"{who} does not have the option {option} of table {table.name!r}. Use a run_sok_* runner "
                "on its own engine."
            )
        if not table.rows:
            raise DenseDemoError(
                f"{who} needs fixed tables, but table {table.name!r} grows. Give it `rows`, or "
                "use a run_sok_* runner on its own engine."
            )

    def variable(self, table: Table) -> tf.Variable:
        def allocate() -> None:
            with tf.device(self.comm.devices.table_names[0]):
                self._variables[table] = self._new_variable(table)
            self.clear(table)

        if table not in self._variables:
            outside_scopes(allocate)
        return self._variables[table]

    def _new_variable(self, table: Table) -> tf.Variable:
        return tf.Variable(tf.zeros([max(len(self._own(table)), 1), table.width]), trainable=False)

    def _matrices(self, table: Table) -> list[tf.Variable]:
        state = self._optimizers[table].variables if table in self._optimizers else []
        return [self.variable(table), *(variable.value for variable in state if variable.ndim)]

    def _own_keys(self, table: Table) -> Iterator[np.ndarray]:
        own, step = self._own(table), rows_per_piece(table)
        for start in range(0, len(own), step):
            piece = own[start : start + step]
            yield np.arange(piece.start, piece.stop, piece.step)

    def _own(self, table: Table) -> range:
        return self.placement.fixed_rows(table, self.local_owners[0])

    def _rows(self, table: Table, keys: np.ndarray) -> np.ndarray:
        return self.placement.fixed_row(keys - table.first_key)


class _RoundTrip:
    """The lookup of the requests of one width. The k-th key of table t of T travels as k × T + t."""

    def __init__(
        self, engine: BaselineEngine, requests: Sequence[Request[Table]], width: int, wire: tf.DType
    ) -> None:
        self._comm, self._wire = (comm := engine.comm), wire
        members = [i for i, request in enumerate(requests) if request.table.width == width]
        requests = [requests[i] for i in members]
        tables = tables_in(requests)
        variables = [engine.variable(table) for table in tables]
        ids = [(r.keys - r.table.first_key) * len(tables) + tables.index(r.table) for r in requests]
        distinct, self._positions = tf.unique(tf.concat(ids, axis=0), out_idx=tf.int64)
        count = tf.size(distinct, tf.int64)
        self._length, self._choice = padded_length(tf.reduce_max(comm.all_gather(count)))
        padding = tf.fill([self._length - count], tf.constant(-1, tf.int64))

        others = comm.size - 1
        counts = {"key_bytes": 8 * others * count, "distinct_keys": count}
        wanted = phases.mark(
            "lookup",
            self._join(tf.concat([distinct, padding], axis=0)),
            lambda: counts | {"keys": tf.size(self._positions)},
        )
        keys, table_numbers = wanted // len(tables), wanted % len(tables)
        self._owned: dict[Table, tuple[tf.Tensor, tf.Tensor]] = {}  # places in `wanted`, and rows
        for number, table in enumerate(tables):
            inside = tf.equal(table_numbers, number) & (keys >= 0) & (keys < table.rows)
            owned = tf.equal(engine.placement.owner_of(keys + table.first_key), comm.rank())
            places = tf.where(inside & owned)[:, 0]
            self._owned[table] = places, engine.placement.fixed_row(tf.gather(keys, places))
        places, rows = zip(*self._owned.values(), strict=True)
        vectors = tf.math.unsorted_segment_sum(
            tf.concat(list(map(tf.gather, variables, rows)), axis=0),
            tf.concat(places, axis=0),
            tf.size(wanted, tf.int64),
        )
        # Round a ring for all vectors, and later this worker's gradients to each of the others.
        rows_sent = 2 * others * tf.size(wanted, tf.int64) // comm.size + others * self._length
        row_bytes = width * wire.size
        vectors = phases.mark(
            "vector_exchange", vectors, lambda: {"vector_bytes": rows_sent * row_bytes}
        )
        start = comm.rank() * self._length
        vectors = self._join(tf.cast(vectors, wire), add=True)[start : start + count]
        vectors = tf.cast(vectors, tf.float32)
        sizes = tf.stack([tf.size(request.keys, tf.int64) for request in requests])
        by_request = tf.split(tf.gather(vectors, self._positions), sizes, num=len(requests))
        self.vectors = dict(zip(members, by_request, strict=True))

    def return_gradients(self, gradients: list[tf.Tensor]) -> dict[Table, tf.IndexedSlices]:
        joined = tf.concat([gradients[i] for i in self.vectors], axis=0)
        sums = tf.math.unsorted_segment_sum(joined, self._positions, self._length)
        everyone = tf.cast(self._join(tf.cast(sums, self._wire)), tf.float32)
        return {
            table: tf.IndexedSlices(tf.gather(everyone, places), rows)
            for table, (places, rows) in self._owned.items()
        }

    def _join(self, value: tf.Tensor, add: bool = False) -> tf.Tensor:
        if self._comm.size == 1:
            return value
        # NCCL refuses bfloat16. A sum here adds only zeros, so the bits survive as float16.
        if value.dtype == tf.bfloat16:
            return tf.bitcast(self._join(tf.bitcast(value, tf.float16), add), tf.bfloat16)
        assert isinstance(self._comm, MultiWorkerCommunicator)
        return self._comm.join_padded(value, self._choice, add)
