"""NeuMF (He et al., 2017): matrix factorisation beside an MLP, on a user and an item."""

from dataclasses import dataclass
from itertools import accumulate

import densedemo
from densedemo import limits
from densedemo.console import up_to
from densedemo.flags import flag
from densedemo.models.catalog import Model, ModelConfig, SyntheticData, layers_flag

SYNTHETIC_DATA = SyntheticData(slots=2, nnz=1, table_per_slot=True)
_INIT_SCALE = 0.01 * 3**0.5  # a standard deviation of 0.01, as in the paper


@dataclass(frozen=True)
class Config(ModelConfig):
    num_factors: int = flag(
        8,
        "ncf: the width of a user's and an item's vector in the matrix factorisation",
        up_to(limits.WIDTH),
    )
    layers: tuple[int, ...] = layers_flag(
        (64, 32, 16, 8),
        "ncf: the width of the MLP's input, of which the user's and the item's vector fill "
        "half each, and then the units of each of its layers",
    )


def build(spec: densedemo.ModelSpec) -> Model:
    import keras
    from keras import ops

    flags: Config = spec.flags
    first, *layers = flags.layers
    if (spec.slots, spec.nnz, spec.lists) != (2, 1, 0):
        raise densedemo.DenseDemoError(
            "ncf needs two slots of one key, a user and an item. Make such a file with "
            "`densedemo convert movielens`."
        )
    if first % 2 or flags.embedding_vec_size:
        raise densedemo.DenseDemoError(
            "ncf takes its widths from --num_factors and from the first of --layers, which a user "
            "and an item share and so must be even. Leave out --embedding_vec_size."
        )
    keys = spec.input("keys")
    widths = {"mf": flags.num_factors, "mlp": first // 2}
    tables = [
        spec.table(f"{side}_{part}", width, slots=[slot], init_scale=_INIT_SCALE)
        for slot, side in enumerate(("user", "item"))
        for part, width in widths.items()
    ]
    embedding = densedemo.Embedding(densedemo.Packed(tables), name="embedding")
    vectors = embedding(ops.reshape(ops.concatenate([keys, keys], axis=2), (-1, 4)))
    ends = list(accumulate(table.width for table in tables))
    user_mf, user_mlp, item_mf, item_mlp = ops.split(vectors, ends[:-1], axis=1)
    hidden = densedemo.mlp(ops.concatenate([user_mlp, item_mlp], axis=1), layers, "mlp")
    both = ops.concatenate([user_mf * item_mf, hidden], axis=1)
    return keras.Model({"keys": keys}, spec.outputs(both), name="ncf")
