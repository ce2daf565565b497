"""Wide & Deep (Cheng et al., 2016): a linear model on keys and crosses, beside an MLP on vectors."""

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
    crosses = [feature.name for feature in spec.features if feature.is_cross]
    if len(crosses) == len(spec.features):
        raise densedemo.DenseDemoError(
            "wide_and_deep gives crosses to its wide part, and this data has no other feature for the "
            "deep one. Name their columns under --categorical too."
        )
    vectors = spec.embed(inputs, flags.embedding_vec_size or 16, wide=True, only_wide=crosses)
    deep = densedemo.mlp(vectors.joined(), flags.wide_and_deep_mlp, "deep")
    return keras.Model(inputs, spec.outputs(deep, plus=vectors.wide), name="wide_and_deep")
