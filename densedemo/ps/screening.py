"""The chief's look at a batch's keys, before any worker gets the batch.

By the time that a worker meets a bad key, others may have applied the batches after it, and the model
is then that of no step. So the chief runs the model as far as its keys, and keeps a bad batch back.
"""

from contextlib import suppress
from typing import Any

import keras
import tensorflow as tf

from densedemo.embedding import checks
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.kernels.requests import Request, tables_in
from densedemo.layers.interaction import stock_ops_only
from densedemo.training.inputs import feeding
from densedemo.training.step.graph import Step
from densedemo.training.step.verdict import Flags


class KeyScreen:
    def __init__(self, model: keras.Model) -> None:
        self._model, self._step = model, Step(self._graph, False, "check of the keys")

    def check(self, batch: Any) -> None:
        """Raises what a worker would, for a key outside its table or weights of the wrong shape."""
        # TensorFlow prunes the dense layers, as nothing needs them. Keys that are computed from rows
        # cannot be known here: their graph fails, and only a worker can judge them.
        with suppress(tf.errors.OpError):
            self._step(batch, Flags())

    def _graph(self, batch: Any, flags: tf.Tensor) -> Any:
        requests: list[Request[Table]] = []
        with (
            answered_by(feeding.shape_only, lambda _, own: requests.extend(own)),
            stock_ops_only(),
            checks.collected([]),  # the model's own checks may need rows
            keras.StatelessScope(),  # so that no layer changes a weight
        ):
            self._model(feeding.inputs_for(self._model, batch[0]), training=False)
        with checks.collected([]) as found:
            if fixed := [table for table in tables_in(requests) if table.rows]:
                keys = [tf.concat([r.keys for r in requests if r.table is t], 0) for t in fixed]
                bounds = [[tf.reduce_min(own), tf.reduce_max(own)] for own in keys]
                checks.report_keys_outside(fixed, tf.convert_to_tensor([bounds]))
            if misfits := checks.misfit_flags(requests):
                checks.report_misfits(requests, tf.stack([misfits]))
        return {"flags": flags}, found
