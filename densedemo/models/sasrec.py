"""SASRec (Kang and McAuley, 2018): a causal Transformer that predicts each next item of a history."""

import densedemo
from densedemo.arrays import Tensor
from densedemo.models import next_item
from densedemo.models.catalog import Model

Config = next_item.Config
DEFAULTS = next_item.DEFAULTS
SYNTHETIC_DATA = next_item.SYNTHETIC_DATA


def build(spec: densedemo.ModelSpec) -> Model:
    def block(inputs: list[Tensor], _: int, name: str) -> Tensor:
        return densedemo.SASRecBlock(
            spec.flags.sequence_heads, spec.flags.sequence_dropout, name=name
        )(inputs)

    return next_item.around(spec, "sasrec", block, reads_times=False)
