"""The engine of `--tf`: each table in plain variables, stepped by TensorFlow's own fused ops."""

from collections.abc import Sequence

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.baselines import stock
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine
from densedemo.embedding.store.catalog import Catalog
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request, tables_in
from densedemo.kernels.rules import Rule


def plain_engine(comm: Communicator, seed: int) -> Engine:
    """Returns the engine for a job of one worker."""
    store = stock.VariableStore("plain", Catalog(comm, seed), comm.devices.table_names)
    description = "plain TensorFlow variables and ops"
    return stock.stock_engine(PlainLookup(store), PlainUpdater(store), "stock", description)


class PlainLookup(stock.StockLookup):
    """Reads each table's distinct keys once. The variables may lie on the devices of other tasks."""

    def __init__(self, store: stock.VariableStore) -> None:
        self._store = store

    def fetch(
        self, requests: Sequence[Request[Table]], wire: tf.DType
    ) -> tuple[list[Tensor], stock.Backward]:
        vectors: dict[int, Tensor] = {}
        reads = []
        bounds = []
        for table in tables_in(requests):
            keys = {i: request.keys for i, request in enumerate(requests) if request.table is table}
            distinct, places = tf.unique(tf.concat(list(keys.values()), 0))
            bounds.append([tf.reduce_min(distinct), tf.reduce_max(distinct)])
            rows = tf.clip_by_value(distinct, *table.valid_keys) - table.first_key
            joined = tf.gather(self._store.gather(table, rows), places)
            pieces = (
                tf.split(joined, list(map(tf.size, keys.values()))) if len(keys) > 1 else [joined]
            )
            vectors.update(zip(keys, pieces, strict=True))
            reads.append((table, list(keys), rows, places))
        checks.report_bad_keys(requests, tf.convert_to_tensor(bounds))

        def backward(gradients: list[Tensor]) -> stock.Slices:
            slices = []
            for table, members, rows, places in reads:
                joined = tf.concat([gradients[i] for i in members], 0)
                sums = tf.math.unsorted_segment_sum(joined, places, tf.size(rows))
                slices.append((table, tf.IndexedSlices(sums, rows)))
            return slices

        return [vectors[i] for i in range(len(requests))], backward


class PlainUpdater(stock.StockUpdater):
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
        if len(gradients) > 1:  # The rows of one lookup are distinct already.
            rows, places = tf.unique(rows)
            values = tf.math.unsorted_segment_sum(values, places, tf.size(rows))
        for part, indices, gradient in self.store.divide(table, rows, values * scale):
            apply_rule(rule, part, gradient, rate, tf.cast(step, tf.float32), indices)


def apply_rule(
    rule: Rule,
    matrices: Sequence[tf.Variable],
    gradient: Tensor,
    rate: Tensor,
    step: Tensor,
    rows: Tensor | None = None,
) -> None:
    """Steps a variable on its own device. `matrices` are it and its state, and `rows` are distinct."""
    weights, *state = (matrix.handle for matrix in matrices)
    ops = tf.raw_ops
    common = {"var": weights, "lr": rate, "epsilon": rule.epsilon}
    with tf.device(matrices[0].device):
        if rule.name == "adam":
            if rows is not None:  # Adam moves every row.
                shape = tf.shape(matrices[0], tf.int64)
                gradient = tf.scatter_nd(rows[:, tf.newaxis], gradient, shape)
            betas = {"beta1": rule.beta_1, "beta2": rule.beta_2}
            powers = {f"{name}_power": beta**step for name, beta in betas.items()}
            ops.ResourceApplyAdam(
                m=state[0], v=state[1], grad=gradient, **betas, **powers, **common
            )
        elif rule.name == "adagrad" and rows is not None:
            ops.ResourceSparseApplyAdagradV2(accum=state[0], grad=gradient, indices=rows, **common)
        elif rule.name == "adagrad":
            ops.ResourceApplyAdagradV2(accum=state[0], grad=gradient, **common)
        elif rows is not None:
            ops.ResourceScatterSub(resource=weights, indices=rows, updates=rate * gradient)
        else:
            ops.ResourceApplyGradientDescent(var=weights, alpha=rate, delta=gradient)
