"""The penalties that a model's call adds to its loss, of which Keras does not say what they are."""

from collections.abc import Sequence
from functools import cache

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.errors import DenseDemoError
from densedemo.layers import global_batch
from densedemo.layers.preprocessing import layers_in
from densedemo.runtime.scopes import outside_scopes

_SUMS_OVER_ELEMENTS = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)
_ADD_NO_LOSS = (
    "keras.",
    "densedemo.embedding.",
)  # The layers of these modules never call `add_loss`.
_ROWS_ARE_NO_SAMPLES = checks.Problem(
    "an activity regulariser is on an output that has no row for each sample, so the result would depend "
    "on the number of workers. In its place, call self.add_loss(densedemo.global_mean(values))."
)


def of_last_call(layer: keras.Layer) -> list[Tensor]:
    """Returns the penalties that the layer's last call has added, with which `layer.losses` begins.

    The rest of that list regularise weights, and are the same on every worker.
    """
    losses = layer.losses
    return losses[: len(losses) - sum(w.regularizer is not None for w in layer.trainable_weights)]


def are_activity_penalties(model: keras.Model) -> list[bool]:
    """Returns, for each of `of_last_call`, whether one of Keras's activity regularisers made it."""
    if not (terms := of_last_call(model)):
        return []
    known: set[int] = set()
    for layer in layers_in(model):
        if type(layer.activity_regularizer) in _SUMS_OVER_ELEMENTS:
            added = _added_by(layer)
            if len(added) == 1 or type(layer).__module__.startswith(_ADD_NO_LOSS):
                known |= added
    return [id(term) in known for term in terms]


def which_are_sums(
    comm: Communicator,
    model: keras.Model,
    terms: Sequence[Tensor],
    are_activity: Sequence[bool],
    samples: Tensor,
) -> list[bool]:
    """Returns which of the call's penalties, the first of `terms`, are sums over this worker's samples.

    The others are means over those samples, or are the same on every worker. Any further kind is refused.
    """
    for term, is_activity in zip(terms, are_activity, strict=False):
        if not is_activity:
            _require_global(comm, model, term)
        elif comm.size > 1 and not tf.executing_eagerly() and term.op.type == "DivNoNan":
            differs = tf.not_equal(tf.cast(term.op.inputs[1], tf.float32), samples)
            anywhere = comm.all_reduce(tf.cast(differs, tf.float32)[tf.newaxis])
            checks.report(anywhere > 0, [_ROWS_ARE_NO_SAMPLES])
    return [is_activity and _keras_sums_activity() for is_activity in are_activity]


@cache
def _keras_sums_activity() -> bool:
    """Returns whether Keras sums an activity penalty over the samples. Newer versions take the mean."""

    def of_two_ones() -> float:
        layer = keras.layers.Identity(activity_regularizer=keras.regularizers.L1(1.0), name="ones")
        layer(tf.ones([2, 1]))
        return float(layer.losses[0])

    return outside_scopes(of_two_ones) == 2


def _require_global(comm: Communicator, model: keras.Model, term: Tensor) -> None:
    """Refuses a penalty that each worker would take of its own part of the batch."""
    if comm.size > 1 and not global_batch.is_global(comm, term):
        adders = [layer for layer in layers_in(model) if id(term) in _added_by(layer)]
        where = (
            f"of layer {adders[0].name!r} ({type(adders[0]).__name__})"
            if adders
            else "of the model"
        )
        raise DenseDemoError(
            f"a penalty {where} is taken of each worker's own samples, so the result would depend on "
            "the number of workers. Say what it is: self.add_loss(densedemo.global_mean(values, weights)) "
            "or self.add_loss(densedemo.global_sum(values)), with any factor around it."
        )


def _added_by(layer: keras.Layer) -> set[int]:
    """Returns the ids of the layer's own penalties, without those of the layers inside it."""
    inner = {id(term) for child in layers_in(layer)[1:] for term in of_last_call(child)}
    return set(map(id, of_last_call(layer))) - inner
