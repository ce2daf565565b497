"""The engine of `run_tf`: model parallelism in stock ops and Keras optimizers.

It uses nothing of the sharded engine. Workers all-gather their distinct keys, each fills in the
rows that it owns, and an all-reduce gives all of them every vector. Gradients are all-gathered,
and each owner keeps its own. Tables of one width travel together.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.baselines import stock
from densedemo.comm import int64_ops
from densedemo.comm.base import Communicator
from densedemo.comm.multiworker import MultiWorkerCommunicator, padded_length
from densedemo.embedding import checks, phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request, tables_in
from densedemo.kernels.rules import Rule


def all_gather_engine(comm: Communicator, seed: int = 0) -> Engine:
    store = KerasStore("baseline", comm, seed)
    description = "the baseline engine with stock (portable) TensorFlow kernels"
    return stock.stock_engine(AllGatherLookup(store), KerasUpdater(store), "portable", description)


class KerasStore(stock.VariableStore):
    """Keeps each table in one variable, whose state belongs to a Keras optimizer of its own."""

    def __init__(self, engine_name: str, comm: Communicator, seed: int) -> None:
        super().__init__(engine_name, Catalog(comm, seed), comm.devices.table_names[:1])
        self.optimizers: WeakKeyDictionary[Table, keras.Optimizer] = WeakKeyDictionary()

    def variable(self, table: Table) -> tf.Variable:
        return self.parts(table)[0][0]

    def _new_state(self, table: Table, rule: Rule, values: tf.Variable) -> list[tf.Variable]:
        optimizer = self.optimizers[table] = rule.keras_optimizer(keras.optimizers, 0.0)
        optimizer.build([values])
        return [variable.value for variable in optimizer.variables if variable.ndim]


class KerasUpdater(stock.StockUpdater):
    store: KerasStore

    def step_table(
        self,
        table: Table,
        gradients: Sequence[tf.IndexedSlices],
        rule: Rule,
        rate: Tensor,
        step: Tensor,
        scale: Tensor,
    ) -> None:
        rows, values = stock.concatenate(gradients)
        variable, optimizer = self.store.variable(table), self.store.optimizers[table]
        # Keras optimizers do not merge repeated indices, and only SGD is sparse throughout.
        if rule.name == "sgd":
            gradient = tf.IndexedSlices(values * scale, rows, tf.shape(variable, tf.int64))
        else:
            gradient = tf.math.unsorted_segment_sum(values * scale, rows, variable.shape[0])
        optimizer.learning_rate = rate
        optimizer.iterations.assign(step - 1)
        optimizer.apply([gradient], [variable])


def report_bad_keys(comm: Communicator, requests: Sequence[Request[Table]]) -> None:
    """A collective that reports any worker's keys outside their tables, and weights that do not fit."""
    bounds = tf.stack([[int64_ops.reduce_min(r.keys), tf.reduce_max(r.keys)] for r in requests])
    checks.report_keys_outside([request.table for request in requests], comm.all_gather(bounds))
    if flags := checks.misfit_flags(requests):
        checks.report_misfits(requests, comm.all_gather(tf.stack(flags)))


class AllGatherLookup(stock.StockLookup):
    def __init__(self, store: KerasStore) -> None:
        self._store = store

    def fetch(
        self, requests: Sequence[Request[Table]], wire: tf.DType
    ) -> tuple[list[Tensor], stock.Backward]:
        requests = phases.mark_keys("key_exchange", requests)
        report_bad_keys(self._store.catalog.comm, requests)
        by_width: dict[int, dict[int, Request[Table]]] = {}
        for i, request in enumerate(requests):
            by_width.setdefault(request.table.width, {})[i] = request
        trips = [_RoundTrip(self._store, group, wire) for group in by_width.values()]
        vectors = {i: of_request for trip in trips for i, of_request in trip.vectors.items()}

        def backward(gradients: list[Tensor]) -> stock.Slices:
            return [pair for trip in trips for pair in trip.return_gradients(gradients)]

        return [vectors[i] for i in range(len(requests))], backward


class _RoundTrip:
    """The lookup of the requests of one width. The k-th key of table t of T travels as the id k × T + t.

    Attributes:
        vectors: those of each request, by its place among all requests.
    """

    def __init__(
        self, store: KerasStore, by_place: dict[int, Request[Table]], wire: tf.DType
    ) -> None:
        self._comm = comm = store.catalog.comm
        self._wire = wire
        requests = list(by_place.values())
        tables = tables_in(requests)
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
        self._owned = _owned_ids(store, tables, wanted)
        vectors = tf.math.unsorted_segment_sum(
            tf.concat([store.gather(table, rows) for table, _, rows in self._owned], axis=0),
            tf.concat([places for _, places, _ in self._owned], axis=0),
            tf.size(wanted, tf.int64),
        )
        # All vectors go round a ring, and later this worker's gradients go to each of the others.
        rows_sent = 2 * others * tf.size(wanted, tf.int64) // comm.size + others * self._length
        row_bytes = tables[0].width * wire.size
        vectors = phases.mark(
            "vector_exchange", vectors, lambda: {"vector_bytes": rows_sent * row_bytes}
        )
        start = comm.rank() * self._length
        vectors = self._join(tf.cast(vectors, wire), add=True)[start : start + count]
        vectors = tf.cast(vectors, tf.float32)
        sizes = tf.stack([tf.size(request.keys, tf.int64) for request in requests])
        by_request = tf.split(tf.gather(vectors, self._positions), sizes, num=len(requests))
        self.vectors = dict(zip(by_place, by_request, strict=True))

    def return_gradients(self, gradients: list[Tensor]) -> stock.Slices:
        joined = tf.concat([gradients[i] for i in self.vectors], axis=0)
        sums = tf.math.unsorted_segment_sum(joined, self._positions, self._length)
        everyone = tf.cast(self._join(tf.cast(sums, self._wire)), tf.float32)
        return [
            (table, tf.IndexedSlices(tf.gather(everyone, places), rows))
            for table, places, rows in self._owned
        ]

    def _join(self, value: Tensor, add: bool = False) -> Tensor:
        """Returns all workers' values end to end, or with `add` their sum."""
        if self._comm.size == 1:
            return value
        # NCCL refuses bfloat16. A sum here adds only zeros, so the bits survive as float16.
        if value.dtype == tf.bfloat16:
            return tf.bitcast(self._join(tf.bitcast(value, tf.float16), add), tf.bfloat16)
        assert isinstance(self._comm, MultiWorkerCommunicator)
        return self._comm.join_padded(value, self._choice, add)


def _owned_ids(
    store: KerasStore, tables: Sequence[Table], ids: Tensor
) -> list[tuple[Table, Tensor, Tensor]]:
    """Returns each table with the places of those of its ids that this worker owns, and their rows."""
    offsets, table_numbers = ids // len(tables), ids % len(tables)
    owned = []
    for number, table in enumerate(tables):
        inside = tf.equal(table_numbers, number) & (offsets >= 0) & (offsets < table.rows)
        owners = store.placement.owner_of(offsets + table.first_key)
        places = tf.where(inside & tf.equal(owners, store.catalog.comm.rank()))[:, 0]
        owned.append((table, places, store.placement.fixed_row(tf.gather(offsets, places))))
    return owned
