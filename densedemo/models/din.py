"""DIN (Zhou et al., 2018): the candidate item attends to the user's history.

A history is a list that shares its table with a single key, which is the candidate. Several such lists, as
of items and of their categories, are read side by side.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import densedemo
from densedemo.arrays import Tensor
from densedemo.flags import flag
from densedemo.models.catalog import Model, ModelConfig, SyntheticData, layers_flag, names
from densedemo.models.vectors import Vectors

SYNTHETIC_DATA = SyntheticData(history=50)


@dataclass(frozen=True)
class Config(ModelConfig):
    history: tuple[str, ...] | None = flag(
        None,
        "din, dien: the list features that the candidate item attends to, separated by "
        "commas (default: every list that shares its table with a feature of one id)",
        names,
    )
    din_attention: tuple[int, ...] = layers_flag(
        (80, 40),
        "din, dien: the units of each hidden layer of the network that scores a history's "
        "items against the candidate",
    )
    din_top: tuple[int, ...] = layers_flag(
        (200, 80),
        "din, dien: the units of each hidden layer between the joined features and the output",
    )


def build(spec: densedemo.ModelSpec) -> Model:
    flags: Config = spec.flags
    inputs = spec.inputs()
    candidates = candidates_by_history(spec)
    vectors = spec.embed(inputs, flags.embedding_vec_size or 18, sequences=list(candidates))
    item, history = item_and_history(vectors, candidates)
    attention = densedemo.TargetAttention(flags.din_attention, name="attention")
    interest = attention([query(item), history])
    return on_top(spec, inputs, vectors.joined(), item, history, interest)


def candidates_by_history(spec: densedemo.ModelSpec) -> dict[str, str]:
    """Returns the name of each history's candidate.

    Where several single keys share a table, the one that the table is named after is the candidate.
    """
    singles = sorted((f for f in spec.features if not f.is_list), key=lambda f: f.name == f.table)
    by_table = {feature.table: feature.name for feature in singles}
    candidates = {
        f.name: by_table[f.table] for f in spec.features if f.is_list and f.table in by_table
    }
    wanted = spec.flags.history or list(candidates)
    if not wanted or not set(wanted) <= set(candidates):
        others = "".join(f", and {name!r} is none" for name in wanted if name not in candidates)
        raise densedemo.DenseDemoError(
            f"{spec.flags.model} needs a list that shares its table with the candidate item{others}. "
            "Convert the data with --share ITEM,HISTORY, or with `convert din`."
        )
    if len({candidates[name] for name in wanted}) < len(wanted):
        raise densedemo.DenseDemoError(
            f"of {', '.join(wanted)}, several are histories of one feature. Pick one with --history; "
            "the others are averaged."
        )
    return {name: candidate for name, candidate in candidates.items() if name in wanted}


def item_and_history(vectors: Vectors, candidates: dict[str, str]) -> tuple[Tensor, Tensor]:
    """Returns the candidates' vectors side by side, and the histories' likewise."""
    history = densedemo.JoinSequences(list(candidates))([vectors[name] for name in candidates])
    return vectors.joined(candidates.values()), history


def query(item: Tensor) -> Tensor:
    """Returns what the history is scored against: a PReLU layer of the candidate."""
    import keras

    slope = keras.layers.PReLU(keras.initializers.Constant(0.1), name="query_activation")
    return slope(densedemo.Dense(item.shape[1], name="query")(item))


def on_top(
    spec: densedemo.ModelSpec,
    inputs: Mapping[str, Tensor],
    features: Tensor,
    item: Tensor,
    history: Tensor,
    interest: Tensor,
) -> Model:
    """Returns the model, with the layers that DIN and DIEN both put on the user's `interest`."""
    import keras

    total = densedemo.SequenceSum()([history])
    joined = keras.layers.Concatenate()([features, total, item * total, interest])
    normal = densedemo.SyncBatchNormalization(name="normalization")(joined)
    hidden = densedemo.mlp(normal, spec.flags.din_top, "top", densedemo.Dice)
    return keras.Model(inputs, spec.outputs(hidden))
