"""What SASRec and HSTU share: their flags, their defaults, and all that surrounds their blocks."""

from collections.abc import Callable
from dataclasses import dataclass

import densedemo
from densedemo import limits
from densedemo.arrays import Tensor
from densedemo.console import fraction, positive_float, positive_int, up_to
from densedemo.data.schema import HISTORY, TIMES
from densedemo.flags import flag
from densedemo.models.catalog import Model, ModelConfig, SyntheticData

SYNTHETIC_DATA = SyntheticData(sequences=200)
# With the flags below, these make the protocol of Zhai et al. (2024) for MovieLens 1M.
DEFAULTS = {"global_batch_size": 128, "epochs": 101, "optimizer": "adam", "beta2": 0.98}
_WIDTH = 50
_INIT_SCALE = 0.0176 * 3**0.5  # the standard deviation of the protocol's truncated normal


@dataclass(frozen=True)
class Config(ModelConfig):
    sequence_blocks: int = flag(2, "sasrec, hstu: the blocks of attention", up_to(limits.BLOCKS))
    sequence_heads: int = flag(1, "sasrec, hstu: the heads, which divide the width", positive_int)
    sequence_dropout: float = flag(0.2, "sasrec, hstu: the rate of dropout", fraction)
    sequence_negatives: int = flag(
        128,
        "sasrec, hstu: the items that are drawn for each position, against which its next item is learnt",
        up_to(limits.NEGATIVES),
    )
    sequence_sampling: str = flag(
        "uniform",
        "sasrec, hstu: whether all items are as likely to be a negative, or as they are in the data",
        choices=["uniform", "frequency"],
    )
    sequence_temperature: float = flag(
        0.05, "sasrec, hstu: what a cosine is divided by before the softmax", positive_float
    )
    sequence_include_seen: bool = flag(
        False, "sasrec, hstu: also rank the items that a user has had, as for repeated purchases"
    )


def around(
    spec: densedemo.ModelSpec,
    name: str,
    block: Callable[[list[Tensor], int, str], Tensor],
    reads_times: bool,
) -> Model:
    """Returns the model. `block` takes the sequences and any times, the longest length, and a name."""
    import keras

    flags: Config = spec.flags
    if not (spec.schema and spec.schema.holds_sequences):
        raise densedemo.DenseDemoError(
            f"{name} learns from each user's sequence of items. Make such a file with "
            "`densedemo convert sequences`."
        )
    longest = spec.schema.max_length
    items = spec.table("item", flags.embedding_vec_size or _WIDTH, init_scale=_INIT_SCALE)
    columns = [HISTORY, TIMES] if reads_times and spec.schema.item_times else [HISTORY]
    inputs = {column: spec.input(column) for column in columns}

    past, following, *times = densedemo.ShiftedHistory(longest, name="shift")(list(inputs.values()))
    states = densedemo.Embedding(items, ragged=True, name="embedding")(past)
    states = densedemo.AddPositions(longest, name="positions")([states])
    states = densedemo.Dropout(flags.sequence_dropout, name="dropout")(states)
    for i in range(flags.sequence_blocks):
        states = block([states, *times], longest, f"block_{i}")
    softmax = densedemo.SampledSoftmax(
        items,
        flags.sequence_negatives,
        flags.sequence_temperature,
        sampling=flags.sequence_sampling,
        seen=None if flags.sequence_include_seen else HISTORY,
        counters=spec.key_ranges[0][1] if spec.key_ranges else None,
        name="softmax",
    )
    return keras.Model(inputs, softmax([states, following]), name=name)
