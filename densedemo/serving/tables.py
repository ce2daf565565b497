"""What an export needs of its tables, whether they are in the SavedModel or in a file beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.embedding import checks
from densedemo.embedding.table import Initializer, Table, spec_of
from densedemo.kernels.pooling import pool
from densedemo.kernels.portable.shard import initial_values
from densedemo.kernels.requests import Request
from densedemo.serving.manifest import TableLayout
from densedemo.serving.tracing import traced_once


class Changes(NamedTuple):
    """How the tables differ from an older checkpoint's.

    Attributes:
        arrays: what the update's bundle is to hold, by the names of `change_specs`.
        layouts: those of its file of rows, if it has one.
    """

    changed: int
    gone: int
    arrays: Mapping[str, Sequence[Array]]
    layouts: list[TableLayout] | None = None


class Tables(Protocol):
    """All tables of a model. Traced code never reads `variables`, but `held`: their values at one moment.

    Attributes:
        update_inputs: what the signature `update` takes for them, beside the update's path.
    """

    variables: list[tf.Variable]
    update_inputs: dict[str, tf.TensorSpec]

    def find(self, table: Table, keys: Tensor, held: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Returns a float32 row for each key, and whether it is that key's own."""

    def some_keys(self, table: Table) -> Array:
        """Returns keys that have rows, drawn from all over a growing table."""

    def changes_since(self, older: Checkpoint, folder: Path) -> Changes:
        """Compares the rows. It may write into the update's folder."""

    def change_specs(self) -> dict[str, list[tf.TensorSpec]]: ...

    def changed(
        self,
        held: Sequence[Tensor],
        arrays: Mapping[str, Sequence[Tensor]],
        inputs: Mapping[str, Tensor],
    ) -> list[Tensor]:
        """Returns new values for `variables`, from the arrays of `Changes` and the `update_inputs`."""


def answer(
    request: Request[Table], rows: Tensor, found: Tensor, initializer: Initializer, strict: bool
) -> Tensor:
    """Returns a request's vectors, given what `find` has. A key without a row reads its initial value.

    With `strict`, a key outside a fixed table is an error.
    """
    table = request.table
    spec = spec_of(initializer.given_to(table), initializer.stream)
    guards = []
    if request.misfit is not None:
        guards.append(tf.debugging.Assert(~request.misfit, [checks.weights_misfit(table)]))
    complaint = f"keys outside the fixed table {table.name}:"
    with tf.control_dependencies(guards):
        return _pooled(
            request.keys,
            request.splits,
            request.weights,
            rows,
            found,
            tf.constant(spec.signed_seed, tf.int64),
            tf.constant(complaint) if table.rows and strict else None,
            tf.constant(spec.unit, tf.float32),
            normal=spec.normal,
            combiner=request.combiner,
        )


@traced_once
def _pooled(
    keys: Tensor,
    splits: Tensor | None,
    weights: Tensor | None,
    rows: Tensor,
    found: Tensor,
    seed: Tensor,
    complaint: Tensor | None,
    unit: Tensor,
    *,
    normal: bool,
    combiner: str,
) -> Tensor:
    width, unseen = rows.shape[1], tf.where(~found)
    unseen_keys = tf.gather(keys, unseen[:, 0])
    guards = []
    if complaint is not None:
        guards = [tf.debugging.Assert(tf.size(unseen_keys) == 0, [complaint, unseen_keys])]
    with tf.control_dependencies(guards):
        fresh = initial_values(unseen_keys, width, seed, normal, unit)
        vectors = tf.tensor_scatter_nd_update(rows, unseen, fresh)
    return pool(vectors, Request(Table("any", width), keys, splits, weights, combiner))
