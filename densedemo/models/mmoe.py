"""MMoE (Ma et al., 2018): each label mixes shared experts by a gate of its own, and has its own tower."""

from dataclasses import dataclass

import densedemo
from densedemo import limits
from densedemo.console import up_to
from densedemo.data.names import identifier
from densedemo.flags import flag
from densedemo.models.catalog import LIKE_CRITEO, Model, ModelConfig, layers_flag

SYNTHETIC_DATA = LIKE_CRITEO


@dataclass(frozen=True)
class Config(ModelConfig):
    mmoe_experts: int = flag(
        4, "mmoe: the number of experts, which all labels share", up_to(limits.EXPERTS)
    )
    mmoe_expert: tuple[int, ...] = layers_flag(
        (128, 64), "mmoe: the units of each layer of an expert"
    )
    mmoe_tower: tuple[int, ...] = layers_flag(
        (32,), "mmoe: the units of each hidden layer of the tower that every label has"
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import ops

    flags: Config = spec.flags
    inputs = spec.inputs()
    count = flags.mmoe_experts
    features = spec.embed(inputs, flags.embedding_vec_size or 16).joined()
    experts = [densedemo.mlp(features, flags.mmoe_expert, f"expert_{i}") for i in range(count)]
    stacked = ops.stack(experts, axis=1)
    towers = []
    for label in (identifier(label.name) for label in spec.labels):
        gate = ops.softmax(densedemo.Dense(count, use_bias=False, name=f"gate_{label}")(features))
        mixed = ops.sum(stacked * ops.expand_dims(gate, 2), axis=1)
        towers.append(densedemo.mlp(mixed, flags.mmoe_tower, f"tower_{label}"))
    return keras.Model(inputs, spec.outputs(towers), name="mmoe")
