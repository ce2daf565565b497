"""The engine of `--tf`: each table in plain variables, stepped by TensorFlow's own fused ops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from weakref import WeakKeyDictionary

import numpy as np
import tensorflow as tf

from densedemo.baselines.baseline import check_stock_rule
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.engine import Engine, rows_per_piece
from densedemo.embedding.request import KeyGradients, Lookup, RowGradients, Rows
from densedemo.embedding.table import Table
from densedemo.kernels import pooling
from densedemo.kernels.requests import Request, tables_in
from densedemo.kernels.rules import Rule
from densedemo.runtime.scopes import outside_scopes


@dataclass(frozen=True)
class PlainLookup(Lookup):
    vectors: list[tf.Tensor]  # for each request, one for each key
    distinct: dict[
        Table, tuple[tf.Tensor, tf.Tensor]
    ]  # keys, and each given key's place among them


@dataclass(frozen=True)
class PlainGradients(RowGradients):
    by_table: Mapping[Table, KeyGradients]  # of distinct keys


def apply_rule(
    rule: Rule,
    matrices: Sequence[tf.Variable],
    gradient: tf.Tensor,
    rate: tf.Tensor,
    step: tf.Tensor,
    rows: tf.Tensor | None = None,
) -> None:
    """Steps a variable where it lies. `matrices` are it and its state, and `rows` are distinct."""
    weights, *state = (matrix.handle for matrix in matrices)
    ops, given = tf.raw_ops, {"var": weights, "lr": rate, "epsilon": rule.epsilon}
    with tf.device(matrices[0].device):
        if rule.name == "adam":  # it moves every row
            dense = (
                gradient
                if rows is None
                else tf.scatter_nd(rows[:, tf.newaxis], gradient, tf.shape(matrices[0], tf.int64))
            )
            betas = {"beta1": rule.beta_1, "beta2": rule.beta_2}
            powers = {f"{name}_power": beta**step for name, beta in betas.items()}
            ops.ResourceApplyAdam(m=state[0], v=state[1], grad=dense, **betas, **powers, **given)
        elif rule.name == "adagrad" and rows is not None:
            ops.ResourceSparseApplyAdagradV2(accum=state[0], grad=gradient, indices=rows, **given)
        elif rule.name == "adagrad":
            ops.ResourceApplyAdagradV2(accum=state[0], grad=gradient, **given)
        elif rows is not None:
            ops.ResourceScatterSub(resource=weights, indices=rows, updates=rate * gradient)
        else:
            ops.ResourceApplyGradientDescent(var=weights, alpha=rate, delta=gradient)


class PlainEngine(Engine[PlainLookup, PlainGradients]):
    """For one process. Its variables may lie on the devices of other tasks, which take turns.

    Attributes:
        slice_bytes: cut tables into parts of at least this size, by row number modulo the parts.
    """

    name, kernels = "plain", "stock"
    description = "plain TensorFlow variables and ops"

    def __init__(self, comm: Communicator, seed: int, devices: Sequence[str] = ()) -> None:
        super().__init__(comm, seed)
        self.devices, self.is_remote, self.slice_bytes = (
            devices or comm.devices.table_names,
            bool(devices),
            0,
        )
        self._turns = cycle(self.devices)
        self._parts: WeakKeyDictionary[Table, list[list[tf.Variable]]] = (
            WeakKeyDictionary()
        )  # each with its state

    def check_fits(self, tables: Sequence[Table], rule: Rule | None = None) -> None:
        if not self.is_remote:
            super().check_fits(tables, rule)

    def lookup(
        self, requests: Sequence[Request[Table]], training: bool, wire: tf.DType
    ) -> PlainLookup:
        tables, vectors, distinct, bounds = tables_in(requests), dict[int, tf.Tensor](), {}, []
        for table in tables:
            own = {i: request.keys for i, request in enumerate(requests) if request.table is table}
            keys, places = distinct[table] = tf.unique(tf.concat(list(own.values()), 0))
            bounds.append([tf.reduce_min(keys), tf.reduce_max(keys)])
            found = tf.gather(
                self._gather(table, tf.clip_by_value(keys, *table.valid_keys), 0), places
            )
            pieces = tf.split(found, list(map(tf.size, own.values()))) if len(own) > 1 else [found]
            vectors |= dict(zip(own, pieces, strict=True))
        checks.report_keys_outside(tables, tf.convert_to_tensor([bounds]))
        if flags := checks.misfit_flags(requests):
            checks.report_misfits(requests, tf.stack([flags]))
        ordered = [vectors[i] for i in range(len(requests))]
        return PlainLookup(requests, list(map(pooling.pool, ordered, requests)), ordered, distinct)

    def unpooled(self, lookup: PlainLookup, i: int) -> tf.Tensor:
        return lookup.vectors[i]

    def return_gradients(self, lookup: PlainLookup, gradients: list[tf.Tensor]) -> PlainGradients:
        by_table, pairs = {}, list(zip(gradients, lookup.requests, strict=True))
        for table, (keys, places) in lookup.distinct.items():
            joined = tf.concat(
                [pooling.unpool(g, request) for g, request in pairs if request.table is table], 0
            )
            by_table[table] = KeyGradients(
                keys, tf.math.unsorted_segment_sum(joined, places, tf.size(keys))
            )
        return self.from_keys(0, by_table)

    def gradients_by_key(self, arrived: PlainGradients) -> dict[Table, KeyGradients]:
        return dict(arrived.by_table)

    def from_keys(
        self, local_index: int, gradients: Mapping[Table, KeyGradients]
    ) -> PlainGradients:
        probe = tf.add_n([tf.reduce_sum(each.values) for each in gradients.values()])
        return PlainGradients(list(gradients), checks.no_refusals(len(gradients)), probe, gradients)

    def attach(self, table: Table, rule: Rule) -> None:
        check_stock_rule(self.name, table, rule)
        for part in self._parts_of(table):
            with tf.device(part[0].device):
                part[1:] = [
                    tf.Variable(tf.fill(part[0].shape, rule.state_fill), False)
                    for _ in rule.state(1)
                ]
        self.rules[table] = rule

    def update(
        self,
        arrived: Sequence[PlainGradients],
        rules: Mapping[Table, tuple[Rule, tf.Tensor]],
        step: tf.Tensor,
        scale: tf.Tensor,
    ) -> None:
        for table, (rule, rate) in rules.items():
            own = [each.by_table[table] for each in arrived if table in each.by_table]
            keys, values = (
                tf.concat([g.keys for g in own], 0),
                tf.concat([g.values for g in own], 0),
            )
            if len(own) > 1:
                keys, places = tf.unique(keys)
                values = tf.math.unsorted_segment_sum(values, places, tf.size(keys))
            for part, rows, gradient in self._divided(table, keys, values * scale):
                apply_rule(rule, part, gradient, rate, tf.cast(step, tf.float32), rows)

    def discard(self, arrived: Sequence[PlainGradients]) -> None:
        """Its tables are fixed, so no step creates a row."""

    def row_counts(self, table: Table) -> list[int]:
        return [len(table.fixed_keys)]

    def read(self, table: Table, local_index: int, state: bool = False) -> Iterator[Rows]:
        for keys in _pieces(table):
            yield (
                keys,
                [
                    self._gather(table, keys, i).numpy()
                    for i in range(1 + state * len(self.state_of(table)))
                ],
            )

    def write(self, table: Table, keys: np.ndarray, *matrices: np.ndarray) -> None:
        self.settle()
        for i, matrix in enumerate(matrices):
            for part, rows, values in self._divided(table, tf.constant(keys), tf.constant(matrix)):
                tf.raw_ops.ResourceScatterUpdate(
                    resource=part[i].handle, indices=rows, updates=values
                )

    def clear(self, table: Table) -> None:
        for keys in _pieces(table):
            values = self.initial_values(table, keys)
            self.write(
                table,
                keys,
                values,
                *(np.full_like(values, self.rules[table].state_fill) for _ in self.state_of(table)),
            )

    def _parts_of(self, table: Table) -> list[list[tf.Variable]]:
        def allocate() -> None:
            rows, self._parts[table] = len(table.fixed_keys), []
            count = (
                min(len(self.devices), max(1, rows * table.value_bytes // self.slice_bytes))
                if self.slice_bytes
                else 1
            )
            for first in range(count):
                with tf.device(next(self._turns)):
                    self._parts[table].append(
                        [
                            tf.Variable(
                                tf.zeros([len(range(first, rows, count)), table.width]), False
                            )
                        ]
                    )
            self.clear(table)

        if table not in self._parts:
            outside_scopes(allocate)
        return self._parts[table]

    def _divided(
        self, table: Table, keys: tf.Tensor, values: tf.Tensor
    ) -> list[tuple[list[tf.Variable], tf.Tensor, tf.Tensor]]:
        """For each part: its rows for these keys, and their values."""
        parts, rows = self._parts_of(table), keys - table.first_key
        if len(parts) == 1:
            return [(parts[0], rows, values)]
        owners = tf.cast(rows % len(parts), tf.int32)
        own = (
            tf.dynamic_partition(each, owners, len(parts)) for each in (rows // len(parts), values)
        )
        return list(zip(parts, *own, strict=True))

    def _gather(self, table: Table, keys: tf.Tensor, matrix: int) -> tf.Tensor:
        parts = self._divided(table, tf.convert_to_tensor(keys), tf.range(tf.size(keys)))
        found = [part[matrix].sparse_read(rows) for part, rows, _ in parts]
        return (
            found[0]
            if len(parts) == 1
            else tf.dynamic_stitch([places for *_, places in parts], found)
        )


def _pieces(table: Table) -> Iterator[np.ndarray]:
    keys, step = table.fixed_keys, rows_per_piece(table)
    return (np.arange(start, min(start + step, keys.stop)) for start in keys[::step])
