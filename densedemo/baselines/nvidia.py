"""`--engine nvidia`: tables and lookups of NVIDIA's SparseOperationKit, with the baseline's optimizers."""

import functools
import importlib
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.baselines.baseline import BaselineEngine, StockLookup
from densedemo.comm.base import Communicator
from densedemo.embedding import phases
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels import pooling
from densedemo.kernels.requests import Request


@functools.cache
def _start_sok() -> Any:
    with redirect_stdout(io.StringIO()):  # it greets from every worker
        try:
            sok = importlib.import_module("sparse_operation_kit")
        except Exception as error:  # it raises a bare Exception when its CUDA library is missing
            raise DenseDemoError(
                f"--engine nvidia needs NVIDIA's sparse_operation_kit, which does not import ({error}). "
                "It needs an NVIDIA GPU, CUDA, NCCL and TensorFlow 2.16; docs/from-sok.md has the "
                "steps. Or leave the flag out."
            ) from error
        sok.init(use_legacy_optimizer=False)  # which would replace Keras's optimizers
    return sok


class NvidiaEngine(BaselineEngine):
    """Each feature is one `sok.all2all_dense_embedding`, and takes its gradient from SOK's own."""

    name = "nvidia"

    def __init__(self, comm: Communicator, seed: int = 0) -> None:
        super().__init__(comm, seed)
        self._sok = comm.collectively(_start_sok)
        self.kernels = f"SOK {self._sok.__version__}"
        self.description = f"NVIDIA's engine, {self.kernels}, with Keras optimizers"

    def lookup(
        self, requests: Sequence[Request[Table]], training: bool, wire: tf.DType
    ) -> StockLookup:
        requests = phases.mark_keys("key_exchange", requests)
        self._check_keys(requests)
        found = [self._ask(request, i) for i, request in enumerate(requests)]
        vectors = [tf.stop_gradient(vectors) for vectors, _ in found]
        outputs = list(map(pooling.pool, vectors, requests))
        return StockLookup(requests, outputs, vectors, [backward for _, backward in found])

    def gradients_by_key(self, arrived: Any) -> Any:
        raise DenseDemoError("NVIDIA's engine cannot clip or accumulate gradients.")

    def _ask(self, request: Request[Table], i: int) -> tuple[tf.Tensor, Any]:
        """The vectors of request i, and its entry of `StockLookup.backward`."""
        tape = tf.GradientTape(watch_accessed_variables=False)
        table, variable = request.table, self.variable(request.table)
        # A key outside the table fails the step; until then it must not reach a CUDA kernel.
        inside = tf.clip_by_value(request.keys, table.first_key, table.fixed_keys[-1])
        counts = {"keys": tf.size(inside), "distinct_keys": tf.size(inside)}
        indices = phases.mark("lookup", inside - self._origin(table), lambda: counts)
        vectors: list[tf.Tensor] = []

        def forward() -> tf.Tensor:
            with tape:
                tape.watch(variable)
                vectors.append(self._sok.all2all_dense_embedding(variable, indices))
            return vectors[0]

        def backward(gradients: list[tf.Tensor]) -> dict[Table, tf.IndexedSlices]:
            slices: list[tf.IndexedSlices] = []

            def exchange() -> tf.Tensor:
                slices.append(tape.gradient(vectors[0], variable, gradients[i]))
                return slices[0].values

            self.comm.in_order(exchange)
            return {table: slices[0]}

        return tf.ensure_shape(self.comm.in_order(forward), [None, table.width]), backward

    def _origin(self, table: Table) -> int:
        """The key of SOK's index 0: one that worker 0 owns, so that both agree on the owner."""
        return table.first_key - self.placement.owner_of(table.first_key)

    def _new_variable(self, table: Table) -> tf.Variable:
        rows = max(table.fixed_keys.stop - self._origin(table), self.placement.workers)
        return self._sok.Variable(
            shape=[rows, table.width], initializer=tf.zeros, dtype=tf.float32, trainable=False
        )

    def _rows(self, table: Table, keys: np.ndarray) -> np.ndarray:
        return self.placement.fixed_row(keys - self._origin(table))
