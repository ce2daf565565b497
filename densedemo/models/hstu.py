"""HSTU (Zhai et al., 2024): gated attention without a softmax, which also sees the time between items."""

import densedemo
from densedemo.arrays import Tensor
from densedemo.models import next_item
from densedemo.models.catalog import Model

Config = next_item.Config
DEFAULTS = next_item.DEFAULTS
SYNTHETIC_DATA = next_item.SYNTHETIC_DATA


def build(spec: densedemo.ModelSpec) -> Model:
    def block(inputs: list[Tensor], longest: int, name: str) -> Tensor:
        flags = spec.flags
        return densedemo.HSTUBlock(
            longest, flags.sequence_heads, flags.sequence_dropout, name=name
        )(inputs)

    return next_item.around(spec, "hstu", block, reads_times=True)
