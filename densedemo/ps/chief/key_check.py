"""The chief's check of a batch's keys, before any worker gets the batch.

By the time that a worker meets a bad key, others may have applied the batches after it, and the model
is then that of no step. So the chief runs the model as far as its keys, and keeps a bad batch back.
"""

from contextlib import suppress

import keras
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.embedding import checks
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request, tables_in
from densedemo.layers.fusion import stock_ops_only
from densedemo.training.inputs import feeding
from densedemo.training.step.graph import Step
from densedemo.training.step.verdict import Flags


class KeyCheck:
    """A graph that runs a model without any row, and judges the keys that it asks for."""

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._step = Step(self._graph, False, "check of the keys")

    def check(self, batch: Nest) -> None:
        """Raises what a worker would, for a key outside its table or weights of the wrong shape."""
        # TensorFlow prunes the dense layers, as nothing needs them. Keys that are computed from rows
        # cannot be known here: their graph fails, and only a worker can judge them.
        with suppress(tf.errors.OpError):
            self._step(batch, Flags())

    def _graph(self, batch: Nest, flags: Tensor) -> tuple[Tensor, list[checks.Check]]:
        requests: list[Request[Table]] = []
        with (
            answered_by(feeding.shape_only, lambda _, of_layer: requests.extend(of_layer)),
            stock_ops_only(),
            checks.collected([]),  # The model's own checks may need rows.
            keras.StatelessScope(),  # No layer may change a weight.
        ):
            self._model(feeding.inputs_for(self._model, batch[0]), training=False)
        with checks.collected([]) as found:
            if fixed := [table for table in tables_in(requests) if table.rows]:
                bounds = [_bounds(requests, table) for table in fixed]
                checks.report_keys_outside(fixed, tf.convert_to_tensor([bounds]))
            if misfits := checks.misfit_flags(requests):
                checks.report_misfits(requests, tf.stack([misfits]))
        return flags, found


def _bounds(requests: list[Request[Table]], table: Table) -> list[Tensor]:
    """Returns the smallest and the largest key that is asked of a table."""
    keys = tf.concat([request.keys for request in requests if request.table is table], 0)
    return [tf.reduce_min(keys), tf.reduce_max(keys)]
