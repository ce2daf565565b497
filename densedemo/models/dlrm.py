"""DLRM (Naumov et al., 2019): a table for each slot, and dot products between all vectors."""

from dataclasses import dataclass

import densedemo
from densedemo import limits
from densedemo.flags import flag
from densedemo.models.catalog import LIKE_CRITEO, Model, ModelConfig, layers_flag

SYNTHETIC_DATA = LIKE_CRITEO


@dataclass(frozen=True)
class Config(ModelConfig):
    bottom_mlp: tuple[int, ...] | None = layers_flag(
        None,
        "dlrm: the units of each layer that reads the numeric features; the last must equal "
        "the width of an embedding vector (default: 512,256,64 and then that width)",
    )
    top_mlp: tuple[int, ...] = layers_flag(
        (512, 256, 1),
        "dlrm: the units of each layer after the vectors' dot products; the last must be 1",
    )
    combiner: str = flag(
        "sum",
        "dlrm: how the vectors of a list, or of a slot with several keys, are pooled into one",
        choices=["sum", "mean", "sqrtn"],
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import ops

    flags: Config = spec.flags
    width = flags.embedding_vec_size or (flags.bottom_mlp[-1] if flags.bottom_mlp else 16)
    bottom = flags.bottom_mlp or (512, 256, 64, width)
    if bottom[-1] != width or flags.top_mlp[-1] != 1:
        raise densedemo.DenseDemoError(
            f"--bottom_mlp must end in the width of the vectors ({width}), and --top_mlp in 1."
        )
    limits.LAYERS.check(len(bottom + flags.top_mlp), "--bottom_mlp with --top_mlp")
    inputs = spec.inputs()
    vectors = spec.embed(inputs, width, flags.combiner)
    if numbers := spec.numbers(inputs):
        dense = densedemo.mlp(numbers[0], bottom, "bottom")
    else:
        dense = ops.mean(vectors.stacked(), axis=1)
    pairs = densedemo.PairwiseDots()([dense, *vectors.blocks])
    hidden = densedemo.mlp(ops.concatenate([dense, pairs], axis=1), flags.top_mlp[:-1], "top")
    return keras.Model(inputs, spec.outputs(hidden), name="dlrm")
