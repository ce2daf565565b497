"""DIN (Zhou et al., 2018): the candidate item attends to the user's history.

A history is a list that shares its table with a single key, which is the candidate. Several such lists, as
of items and of their categories, are read side by side.
"""

from dataclasses import dataclass
from typing import Any

import densedemo
from densedemo.flags import flag
from densedemo.models.catalog import ModelConfig, SyntheticData, layer_sizes, names

SYNTHETIC_DATA = SyntheticData(history=50)


@dataclass(frozen=True)
class Config(ModelConfig):
    history: tuple[str, ...] | None = flag(
        None,
        "din, dien: the lists to attend to (default: all that share a table with one key)",
        names,
    )
    din_attention: tuple[int, ...] = flag(
        (80, 40), "din, dien: the attention's layers", layer_sizes
    )
    din_top: tuple[int, ...] = flag((200, 80), "din, dien: the layers on top", layer_sizes)


def build(spec: densedemo.ModelSpec) -> Any:
    flags: Config = spec.flags
    inputs, candidates = spec.inputs(), candidates_by_history(spec)
    vectors = spec.embed(inputs, flags.embedding_vec_size or 18, sequences=list(candidates))
    item, history = item_and_history(vectors, candidates)
    interest = densedemo.TargetAttention(flags.din_attention, name="attention")(
        [query(item), history]
    )
    return on_top(spec, inputs, vectors.joined(), item, history, interest)


def candidates_by_history(spec: densedemo.ModelSpec) -> dict[str, str]:
    """Where several single keys share a table, the one that it is named after is the candidate."""
    singles = sorted((f for f in spec.features if not f.is_list), key=lambda f: f.name == f.table)
    by_table = {feature.table: feature.name for feature in singles}
    found = {f.name: by_table[f.table] for f in spec.features if f.is_list and f.table in by_table}
    wanted = spec.flags.history or list(found)
    if not wanted or not set(wanted) <= set(found):
        raise densedemo.DenseDemoError(
            f"{spec.flags.model} needs a list that shares its table with the candidate item"
            f"{''.join(f', and {name!r} is none' for name in wanted if name not in found)}. Convert the "
            "data with --share ITEM,HISTORY, or with `convert din`."
        )
    if len({found[name] for name in wanted}) < len(wanted):
        raise densedemo.DenseDemoError(
            f"of {', '.join(wanted)}, several are histories of one feature. Pick one with --history; "
            "the others are averaged."
        )
    return {name: candidate for name, candidate in found.items() if name in wanted}


def item_and_history(vectors: Any, candidates: dict[str, str]) -> tuple[Any, Any]:
    history = densedemo.JoinSequences(list(candidates))([vectors[name] for name in candidates])
    return vectors.joined(candidates.values()), history


def query(item: Any) -> Any:
    import keras

    slope = keras.layers.PReLU(keras.initializers.Constant(0.1), name="query_activation")
    return slope(keras.layers.Dense(item.shape[1], name="query")(item))


def on_top(spec: Any, inputs: Any, features: Any, item: Any, history: Any, interest: Any) -> Any:
    import keras

    total = densedemo.SequenceSum()([history])
    joined = keras.layers.Concatenate()([features, total, item * total, interest])
    normal = densedemo.SyncBatchNormalization(name="normalization")(joined)
    hidden = densedemo.mlp(normal, spec.flags.din_top, "top", densedemo.Dice)
    return keras.Model(inputs, spec.outputs(hidden))
