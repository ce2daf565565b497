"""DLRM (Naumov et al., 2019): a table for each slot, and dot products between all vectors."""

from dataclasses import dataclass
from typing import Any

import densedemo
from densedemo import limits
from densedemo.flags import flag
from densedemo.models.catalog import ModelConfig, SyntheticData, layer_sizes

SYNTHETIC_DATA = SyntheticData(slots=26, nnz=1, floats=13, table_per_slot=True)


@dataclass(frozen=True)
class Config(ModelConfig):
    bottom_mlp: tuple[int, ...] | None = flag(
        None, "dlrm: layers on the floats (default: 512,256,64 and the width)", layer_sizes
    )
    top_mlp: tuple[int, ...] = flag((512, 256, 1), "dlrm: layers on the products", layer_sizes)
    combiner: str = flag("sum", "dlrm: pools a slot's keys", choices=["sum", "mean", "sqrtn"])


def build(spec: densedemo.ModelSpec) -> Any:
    import keras
    from keras import ops

    flags: Config = spec.flags
    width = flags.embedding_vec_size or (flags.bottom_mlp[-1] if flags.bottom_mlp else 16)
    bottom = flags.bottom_mlp or (512, 256, 64, width)
    if bottom[-1] != width or flags.top_mlp[-1] != 1:
        raise densedemo.DenseDemoError(
            f"--bottom_mlp must end in the width of the vectors ({width}), and --top_mlp in 1."
        )
    if not spec.slots + spec.lists:
        raise densedemo.DenseDemoError("dlrm needs keys, and this data has only floats.")
    limits.TABLES.check(spec.slots + spec.lists, "dlrm on so many slots")
    limits.LAYERS.check(len(bottom + flags.top_mlp), "--bottom_mlp with --top_mlp")

    def mlp(hidden: Any, sizes: tuple[int, ...], name: str) -> Any:
        for i, units in enumerate(sizes):
            hidden = keras.layers.Dense(units, "relu", name=f"{name}_{i}")(hidden)
        return hidden

    lists = [f"list_{i}" for i in range(spec.lists)]
    columns = ["keys"] * bool(spec.slots) + lists + ["floats"] * bool(spec.floats)
    inputs = {name: spec.input(name) for name in columns}
    names = [f"slot_{i}" for i in range(spec.slots)] + lists
    tables = [spec.table(name, width, slots=[i]) for i, name in enumerate(names)]
    features: dict[str, Any] = (
        {"keys": densedemo.Packed(tables[: spec.slots])} if spec.slots else {}
    )
    features |= dict(zip(lists, tables[spec.slots :], strict=True))
    embedding = densedemo.Embedding(features, flags.combiner, name="embedding")
    looked_up = embedding({name: inputs[name] for name in features})
    counts = {name: spec.slots if name == "keys" else 1 for name in features}
    vectors = [ops.reshape(looked_up[name], (-1, counts[name], width)) for name in features]
    if spec.floats:
        dense = mlp(ops.log1p(ops.maximum(inputs["floats"], 0.0)), bottom, "bottom")
    else:
        dense = ops.mean(ops.concatenate(vectors, axis=1), axis=1)

    pairs = densedemo.PairwiseDots()([dense, *vectors])
    hidden = mlp(ops.concatenate([dense, pairs], axis=1), flags.top_mlp[:-1], "top")
    logit = keras.layers.Dense(1, dtype="float32", name="logit")(hidden)
    return keras.Model(inputs, logit, name="dlrm")
