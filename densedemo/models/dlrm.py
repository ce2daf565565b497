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
    slots = ops.unstack(inputs["keys"], axis=1) if spec.slots else []
    features = {f"slot_{i}": keys for i, keys in enumerate(slots)} | {n: inputs[n] for n in lists}
    tables = {name: spec.table(name, width, slots=[i]) for i, name in enumerate(features)}
    combiners = dict.fromkeys(features if spec.nnz > 1 else lists, flags.combiner)
    looked_up = densedemo.Embedding(tables, combiners, name="embedding")(features)
    vectors = [keras.layers.Flatten()(looked_up[name]) for name in features]
    if spec.floats:
        dense = mlp(ops.log1p(ops.maximum(inputs["floats"], 0.0)), bottom, "bottom")
    else:
        dense = ops.mean(ops.stack(vectors, axis=1), axis=1)

    pairs = densedemo.PairwiseDots()([dense, *vectors])
    hidden = mlp(ops.concatenate([dense, pairs], axis=1), flags.top_mlp[:-1], "top")
    logit = keras.layers.Dense(1, dtype="float32", name="logit")(hidden)
    return keras.Model(inputs, logit, name="dlrm")
