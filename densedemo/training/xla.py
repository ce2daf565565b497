"""Compiles a model's dense tower with XLA. Lookups stay outside: their shapes change every step."""

from collections.abc import Callable

import keras
import tensorflow as tf

from densedemo.arrays import Nest
from densedemo.embedding.layer import Embedding
from densedemo.errors import DenseDemoError
from densedemo.layers.dropout import Dropout
from densedemo.layers.fusion import stock_ops_only
from densedemo.layers.normalization import SyncBatchNormalization
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.retrieval import InBatchSoftmax
from densedemo.layers.sequences import SequenceLayer

SLOWER_ON_A_CPU = (
    "on a CPU, XLA's matrix products are slower than TensorFlow's own, and it cannot use the fused "
    "layers. Most models step faster without it (--xla, xla=True)."
)


def with_compiled_tower(model: keras.Model) -> Callable[..., Nest]:
    """Returns a function that computes what the model does, as a lookup model and then a compiled one."""
    lookups = [layer for layer in model.layers if isinstance(layer, Embedding)]
    refusal = DenseDemoError(
        "XLA needs a functional model that calls each Embedding layer once, at its top level, so "
        "that the dense tower can be cut off. Build it so, or leave out --xla."
    )
    if not isinstance(model, keras.Function) or not lookups:
        raise refusal
    for layer in layers_in(model):
        if isinstance(layer, SequenceLayer | SyncBatchNormalization | InBatchSoftmax | Dropout):
            raise DenseDemoError(
                f"XLA cannot compile layer {layer.name!r}, which takes ragged sequences or talks to other "
                "workers. Leave out --xla."
            )
    vectors = [vector for layer in lookups for vector in keras.tree.flatten(layer.output)]
    floats = [tensor for tensor in model.inputs if "float" in tensor.dtype and not tensor.ragged]
    try:
        front = keras.Model(model.input, vectors)
        tower = keras.Model([*vectors, *floats], model.output)
    except ValueError as error:
        raise refusal from error
    if any(isinstance(layer, Embedding) for layer in tower.layers):
        raise refusal
    places = [i for i, tensor in enumerate(model.inputs) if any(tensor is f for f in floats)]
    compiled = tf.function(
        lambda inputs, training: tower(inputs, training=training), jit_compile=True, autograph=False
    )

    def forward(x: Nest, training: bool) -> Nest:
        given = keras.tree.flatten(x)
        looked_up = keras.tree.flatten(front(x, training=training))
        with stock_ops_only():
            return compiled([*looked_up, *(given[i] for i in places)], training)

    return forward
