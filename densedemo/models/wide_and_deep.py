"""Wide & Deep (Cheng et al., 2016): a linear model on the keys, beside an MLP on their vectors."""

from dataclasses import dataclass

import densedemo
from densedemo.models.catalog import LIKE_CRITEO, Model, ModelConfig, layers_flag

SYNTHETIC_DATA = LIKE_CRITEO


@dataclass(frozen=True)
class Config(ModelConfig):
    wide_and_deep_mlp: tuple[int, ...] = layers_flag(
        (1024, 512, 256), "wide_and_deep: the units of each hidden layer of the deep part"
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras

    flags: Config = spec.flags
    inputs = spec.inputs()
    vectors = spec.embed(inputs, flags.embedding_vec_size or 16, wide=True)
    deep = densedemo.mlp(vectors.joined(), flags.wide_and_deep_mlp, "deep")
    return keras.Model(inputs, spec.outputs(deep, plus=vectors.wide), name="wide_and_deep")
