"""`--engine nvidia`: tables and lookups of NVIDIA's SparseOperationKit, with the baseline's optimizers."""

import functools
import importlib
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.comm.base import Communicator
from densedemo.embedding import checks, phases
from densedemo.embedding.engines.base import Delivery, Lookup, Request
from densedemo.embedding.engines.baseline import BaselineEngine, pool, unpool
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError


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

    def __init__(self, cluster: Communicator, seed: int = 0) -> None:
        super().__init__(cluster, seed)
        self._sok = cluster.collectively(_start_sok)
        self.kernels = f"SOK {self._sok.__version__}"

    def lookup(self, requests: Sequence[Request], training: bool, wire: Any = tf.float32) -> Lookup:
        self._check_keys(requests)
        tapes = [tf.GradientTape(watch_accessed_variables=False) for _ in requests]
        found = [self._ask(request, tape) for request, tape in zip(requests, tapes, strict=True)]
        rows = [tf.stop_gradient(vectors) for vectors, _ in found]

        def send_back(gradients: list[tf.Tensor]) -> Delivery:
            parts: dict[Table, list[tf.IndexedSlices]] = {}
            for request, (_, backward), gradient in zip(requests, found, gradients, strict=True):
                parts.setdefault(request.table, []).append(backward(unpool(gradient, request)))
            slices = {
                table: tf.IndexedSlices(
                    tf.concat([part.values for part in own], 0),
                    tf.concat([part.indices for part in own], 0),
                )
                for table, own in parts.items()
            }
            total = tf.add_n([tf.reduce_sum(each.values) for each in slices.values()])
            return Delivery(list(slices), checks.no_refusals(len(slices)), total, slices)

        return Lookup(list(map(pool, rows, requests)), rows.__getitem__, send_back)

    def _ask(self, request: Request, tape: tf.GradientTape) -> tuple[tf.Tensor, Any]:
        """The vectors, and a function from their gradient to that of this worker's rows."""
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

        def backward(upstream: tf.Tensor) -> tf.IndexedSlices:
            slices: list[tf.IndexedSlices] = []

            def exchange() -> tf.Tensor:
                slices.append(tape.gradient(vectors[0], variable, upstream))
                return slices[0].values

            self.cluster.in_order(exchange)
            return slices[0]

        return tf.ensure_shape(self.cluster.in_order(forward), [None, table.width]), backward

    def _origin(self, table: Table) -> int:
        """The key of SOK's index 0: a multiple of the workers, so that both agree on the owner."""
        return table.first_key - table.first_key % self.cluster.size

    def _new_variable(self, table: Table) -> tf.Variable:
        rows = max(table.fixed_keys.stop - self._origin(table), self.cluster.size)
        return self._sok.Variable(
            shape=[rows, table.width], initializer=tf.zeros, dtype=tf.float32, trainable=False
        )

    def _rows(self, table: Table, keys: np.ndarray) -> np.ndarray:
        return (keys - self._origin(table)) // self.cluster.size
