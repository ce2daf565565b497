"""`--engine nvidia`: the tables and lookups of NVIDIA's SparseOperationKit, with Keras optimizers."""

import functools
import importlib
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from types import ModuleType
from typing import NoReturn

import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.baselines import stock
from densedemo.baselines.all_gather import KerasStore, KerasUpdater, report_bad_keys
from densedemo.comm.base import Communicator
from densedemo.embedding import phases
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request


def nvidia_engine(comm: Communicator, seed: int = 0) -> Engine:
    store = SokStore(comm.collectively(_start_sok), comm, seed)
    kernels = f"SOK {store.sok.__version__}"
    description = f"NVIDIA's engine, {kernels}, with Keras optimizers"
    return stock.stock_engine(SokLookup(store), SokUpdater(store), kernels, description)


@functools.cache
def _start_sok() -> ModuleType:
    with redirect_stdout(io.StringIO()):  # It greets from every worker.
        try:
            sok = importlib.import_module("sparse_operation_kit")
        except Exception as error:  # It raises a bare Exception when its CUDA library is missing.
            raise DenseDemoError(
                f"--engine nvidia needs NVIDIA's sparse_operation_kit, which does not import ({error}). "
                "It needs an NVIDIA GPU, CUDA, NCCL and TensorFlow 2.16; docs/from-sok.md has the "
                "steps. Or leave the flag out."
            ) from error
        sok.init(use_legacy_optimizer=False)  # By default it would replace Keras's optimizers.
    return sok


class SokStore(KerasStore):
    """Keeps each table in a `sok.Variable`."""

    def __init__(self, sok: ModuleType, comm: Communicator, seed: int) -> None:
        super().__init__("nvidia", comm, seed)
        self.sok = sok

    def origin(self, table: Table) -> int:
        """Returns the key of SOK's index 0. It is one that worker 0 owns, so that both agree on owners."""
        return table.first_key - self.placement.owner_of(table.first_key)

    def rows_of(self, table: Table, keys: Array | Tensor) -> Array | Tensor:
        return self.placement.fixed_row(keys - self.origin(table))

    def _new_variable(self, table: Table, rows: int) -> tf.Variable:
        # SOK takes the shape of the whole table, and divides it among the workers itself.
        shape = [
            max(table.fixed_keys.stop - self.origin(table), self.placement.workers),
            table.width,
        ]
        return self.sok.Variable(
            shape=shape, initializer=tf.zeros, dtype=tf.float32, trainable=False
        )


class SokUpdater(KerasUpdater):
    def by_key(self, arrived: stock.StockGradients) -> NoReturn:
        raise DenseDemoError("NVIDIA's engine cannot clip or accumulate gradients.")


class SokLookup(stock.StockLookup):
    """Makes each feature one `sok.all2all_dense_embedding`, and takes its gradient from SOK's own."""

    def __init__(self, store: SokStore) -> None:
        self._store = store

    def fetch(
        self, requests: Sequence[Request[Table]], wire: tf.DType
    ) -> tuple[list[Tensor], stock.Backward]:
        requests = phases.mark_keys("key_exchange", requests)
        report_bad_keys(self._store.catalog.comm, requests)
        calls = [_SokCall(self._store, request) for request in requests]

        def backward(gradients: list[Tensor]) -> stock.Slices:
            pairs = zip(calls, gradients, strict=True)
            return [(call.table, call.backward(gradient)) for call, gradient in pairs]

        return [call.vectors for call in calls], backward


class _SokCall:
    """One request's lookup. SOK's collectives are put in order with the communicator's."""

    def __init__(self, store: SokStore, request: Request[Table]) -> None:
        self.table = table = request.table
        self._comm = store.catalog.comm
        self._variable = store.variable(table)
        self._tape = tf.GradientTape(watch_accessed_variables=False)
        # A key outside the table fails the step. Until then it must not reach a CUDA kernel.
        inside = tf.clip_by_value(request.keys, *table.valid_keys)
        counts = {"keys": tf.size(inside), "distinct_keys": tf.size(inside)}
        indices = phases.mark("lookup", inside - store.origin(table), lambda: counts)

        def exchange() -> Tensor:
            with self._tape:
                self._tape.watch(self._variable)
                self._recorded = store.sok.all2all_dense_embedding(self._variable, indices)
            return self._recorded

        vectors = tf.ensure_shape(self._comm.in_order(exchange), [None, table.width])
        self.vectors = tf.stop_gradient(vectors)

    def backward(self, gradient: Tensor) -> tf.IndexedSlices:
        slices: list[tf.IndexedSlices] = []

        def exchange() -> Tensor:
            slices.append(self._tape.gradient(self._recorded, self._variable, gradient))
            return slices[0].values

        self._comm.in_order(exchange)
        return slices[0]
