"""DLRM (Naumov et al., 2019): a table for each slot, and dot products between all vectors."""

from typing import Any

import keras
from keras import ops

import densedemo


def build(spec: densedemo.ModelSpec) -> keras.Model:
    flags = spec.flags
    width = flags.embedding_vec_size or (flags.bottom_mlp[-1] if flags.bottom_mlp else 16)
    bottom = flags.bottom_mlp or (512, 256, 64, width)
    if bottom[-1] != width or flags.top_mlp[-1] != 1:
        raise densedemo.DenseDemoError(
            f"--bottom_mlp must end in the width of the vectors ({width}), and --top_mlp in 1."
        )
    if not spec.slots + spec.lists:
        raise densedemo.DenseDemoError("dlrm needs keys, and this data has only floats.")

    columns = ["keys"] * bool(spec.slots) + [f"list_{i}" for i in range(spec.lists)]
    inputs = {name: spec.input(name) for name in columns + ["floats"] * bool(spec.floats)}
    vectors = _look_up(spec, inputs, width)
    if spec.floats:
        dense = _mlp(ops.log1p(ops.maximum(inputs["floats"], 0.0)), bottom, "bottom")
    else:
        dense = ops.mean(ops.stack(vectors, axis=1), axis=1)

    pairs = densedemo.PairwiseDots()([dense, *vectors])
    hidden = _mlp(ops.concatenate([dense, pairs], axis=1), flags.top_mlp[:-1], "top")
    return keras.Model(
        inputs, keras.layers.Dense(1, dtype="float32", name="logit")(hidden), name="dlrm"
    )


def _look_up(spec: densedemo.ModelSpec, inputs: dict[str, Any], width: int) -> list[Any]:
    """One vector for each slot and list, all in one exchange."""
    slots = ops.unstack(inputs["keys"], axis=1) if spec.slots else []
    features = {f"slot_{i}": keys for i, keys in enumerate(slots)}
    features |= {name: keys for name, keys in inputs.items() if name.startswith("list_")}
    tables = {name: spec.table(name, width, slots=[i]) for i, name in enumerate(features)}
    pooled = [name for name in features if spec.nnz > 1 or name.startswith("list_")]
    layer = densedemo.Embedding(
        tables, dict.fromkeys(pooled, spec.flags.combiner), name="embedding"
    )
    vectors = layer(features)
    return [keras.layers.Flatten()(vectors[name]) for name in features]


def _mlp(hidden: Any, sizes: tuple[int, ...], name: str) -> Any:
    for i, units in enumerate(sizes):
        hidden = keras.layers.Dense(units, "relu", name=f"{name}_{i}")(hidden)
    return hidden
