"""DeepFM (Guo et al., 2017): a factorisation machine and an MLP, on the same vectors."""

from dataclasses import dataclass
from typing import Any

import densedemo
from densedemo.flags import flag
from densedemo.models.catalog import ModelConfig, SyntheticData, layer_sizes

SYNTHETIC_DATA = SyntheticData(slots=26, nnz=1, floats=13, table_per_slot=True)


@dataclass(frozen=True)
class Config(ModelConfig):
    deepfm_mlp: tuple[int, ...] = flag((400, 400, 400), "deepfm: the deep part", layer_sizes)


def build(spec: densedemo.ModelSpec) -> Any:
    import keras
    from keras import layers, ops

    flags: Config = spec.flags
    inputs, width = spec.inputs(), flags.embedding_vec_size or 16
    vectors = spec.embed(inputs, width, wide=True)
    fields, linear = vectors.stacked(), vectors.wide
    for numbers in spec.numbers(inputs):  # each is a field too: its value times a vector
        start, shape = keras.initializers.RandomUniform(-0.01, 0.01), (numbers.shape[1], width)
        scaled = layers.EinsumDense(
            "bn,nw->bnw", shape, kernel_initializer=start, name="number_vectors"
        )
        fields = layers.Concatenate(axis=1)([fields, scaled(numbers)])
        linear += layers.Dense(len(spec.labels), None, False, "zeros", name="number_weights")(
            numbers
        )
    # The sum of all pairs' dot products, without making the pairs.
    twice = ops.square(ops.sum(fields, axis=1)) - ops.sum(ops.square(fields), axis=1)
    machine = linear + ops.sum(twice, axis=1, keepdims=True) / 2
    deep = densedemo.mlp(layers.Flatten()(fields), flags.deepfm_mlp, "deep")
    return keras.Model(inputs, spec.outputs(deep, plus=machine), name="deepfm")
