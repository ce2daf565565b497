"""DeepFM (Guo et al., 2017): a factorisation machine and an MLP, on the same vectors."""

from dataclasses import dataclass

import densedemo
from densedemo.data.names import identifier
from densedemo.models.catalog import LIKE_CRITEO, Model, ModelConfig, layers_flag

SYNTHETIC_DATA = LIKE_CRITEO


@dataclass(frozen=True)
class Config(ModelConfig):
    deepfm_mlp: tuple[int, ...] = layers_flag(
        (400, 400, 400), "deepfm: the units of each hidden layer of the deep part"
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import layers

    flags: Config = spec.flags
    inputs = spec.inputs()
    width = flags.embedding_vec_size or 16
    vectors = spec.embed(inputs, width, wide=True)
    fields, linear = vectors.stacked(), vectors.wide
    of_numbers = [name for name in vectors.number_inputs if name not in spec.vector_names]
    if scaled := spec.numbers(inputs, of_numbers):  # each is a field too: its value times a vector
        (numbers,) = scaled
        start = keras.initializers.RandomUniform(-0.01, 0.01)
        times_vectors = layers.EinsumDense(
            "bn,nw->bnw", (numbers.shape[1], width), kernel_initializer=start, name="number_vectors"
        )
        fields = layers.Concatenate(axis=1)([fields, times_vectors(numbers)])
        weigh = densedemo.Dense(
            len(spec.labels), use_bias=False, kernel_initializer="zeros", name="number_weights"
        )
        linear += weigh(numbers)
    for name in spec.vector_names:  # each is one field, through a linear layer
        (given,) = spec.numbers(inputs, [name])
        field = densedemo.Dense(width, use_bias=False, name=f"field_{identifier(name)}")(given)
        fields = layers.Concatenate(axis=1)([fields, layers.Reshape((1, width))(field)])
    machine = linear + densedemo.FactorizationMachine()(fields)
    deep = densedemo.mlp(layers.Flatten()(fields), flags.deepfm_mlp, "deep")
    return keras.Model(inputs, spec.outputs(deep, plus=machine), name="deepfm")
