"""DIEN (Zhou et al., 2019): DIN with a GRU for the user's interests, and a second for how they evolve."""

from dataclasses import dataclass

import densedemo
from densedemo.console import not_negative
from densedemo.flags import flag
from densedemo.models import din
from densedemo.models.catalog import Model, layers_flag

SYNTHETIC_DATA = din.SYNTHETIC_DATA


@dataclass(frozen=True)
class Config(din.Config):
    dien_auxiliary: tuple[int, ...] = layers_flag(
        (100, 50),
        "dien: the units of each hidden layer of the auxiliary network, which predicts a "
        "history's next item",
    )
    dien_auxiliary_weight: float = flag(
        1.0,
        "dien: what the auxiliary network's loss is multiplied by before it is added to the "
        "main loss",
        not_negative,
    )


def build(spec: densedemo.ModelSpec) -> Model:
    flags: Config = spec.flags
    inputs = spec.inputs()
    candidates = din.candidates_by_history(spec)
    lists = list(candidates)
    sampled_keys = densedemo.SampledItems()([inputs[name] for name in lists])
    drawn = dict(zip(lists, sampled_keys, strict=True))
    vectors = spec.embed(inputs, flags.embedding_vec_size or 18, sequences=lists, sampled=drawn)
    item, history = din.item_and_history(vectors, candidates)
    negatives = densedemo.JoinSequences(lists)(list(vectors.sampled.values()))
    units = item.shape[1]

    states = densedemo.SequenceGRU(units, name="extractor")([history])
    auxiliary = densedemo.NextItemLoss(
        flags.dien_auxiliary, flags.dien_auxiliary_weight, name="auxiliary"
    )
    states = auxiliary([states, history, negatives])
    attention = densedemo.TargetAttention(
        flags.din_attention, return_weights=True, name="attention"
    )
    evolver = densedemo.SequenceGRU(units, return_sequences=False, name="evolver")
    interest = evolver([states, attention([din.query(item), states])])
    return din.on_top(spec, inputs, vectors.joined(), item, history, interest)
