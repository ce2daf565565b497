"""Wide & Deep (Cheng et al., 2016): a linear model on the keys, beside an MLP on their vectors."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import densedemo
from densedemo.flags import flag
from densedemo.models.catalog import ModelConfig, SyntheticData, layer_sizes

if TYPE_CHECKING:
    import keras

SYNTHETIC_DATA = SyntheticData(slots=26, nnz=1, floats=13, table_per_slot=True)


@dataclass(frozen=True)
class Config(ModelConfig):
    wide_and_deep_mlp: tuple[int, ...] = flag(
        (1024, 512, 256),
        "wide_and_deep: the units of each hidden layer of the deep part",
        layer_sizes,
    )


def build(spec: densedemo.ModelSpec) -> "keras.Model":
    import keras

    flags: Config = spec.flags
    inputs = spec.inputs()
    vectors = spec.embed(inputs, flags.embedding_vec_size or 16, wide=True)
    deep = densedemo.mlp(vectors.joined(), flags.wide_and_deep_mlp, "deep")
    return keras.Model(inputs, spec.outputs(deep, plus=vectors.wide), name="wide_and_deep")
