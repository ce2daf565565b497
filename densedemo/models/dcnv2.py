"""MLPerf's DLRM-DCNv2: DLRM with the low-rank cross layers of Wang et al. (2021) as its interaction."""

from dataclasses import dataclass

import densedemo
from densedemo import limits
from densedemo.console import up_to
from densedemo.flags import flag
from densedemo.models.catalog import LIKE_CRITEO, Model, ModelConfig, layers_flag

SYNTHETIC_DATA = LIKE_CRITEO


@dataclass(frozen=True)
class Config(ModelConfig):
    dcnv2_bottom: tuple[int, ...] = layers_flag(
        (512, 256),
        "dcnv2: the units of each layer that reads the numeric features; one more layer, as "
        "wide as an embedding vector, follows them",
    )
    dcnv2_crosses: int = flag(3, "dcnv2: the number of cross layers", up_to(limits.CROSSES))
    dcnv2_rank: int = flag(
        512, "dcnv2: the rank of each cross layer's low-rank matrix", up_to(limits.UNITS)
    )
    dcnv2_top: tuple[int, ...] = layers_flag(
        (1024, 1024, 512, 256), "dcnv2: the units of each hidden layer after the cross layers"
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import layers

    flags: Config = spec.flags
    inputs = spec.inputs()
    width = flags.embedding_vec_size or 128
    first = layers.Flatten()(spec.embed(inputs, width, "sum").stacked())
    if numbers := spec.numbers(inputs):
        bottom = densedemo.mlp(numbers[0], (*flags.dcnv2_bottom, width), "bottom")
        first = layers.Concatenate()([bottom, first])
    crossed = first
    for i in range(flags.dcnv2_crosses):
        low = densedemo.Dense(flags.dcnv2_rank, use_bias=False, name=f"cross_{i}_down")(crossed)
        crossed += first * densedemo.Dense(first.shape[1], name=f"cross_{i}_up")(low)
    top = densedemo.mlp(crossed, flags.dcnv2_top, "top")
    return keras.Model(inputs, spec.outputs(top), name="dcnv2")
