"""NeuMF (He et al., 2017): matrix factorisation beside an MLP, on a user and an item."""

import keras
from keras import ops

import densedemo

_INIT_SCALE = 0.01 * 3**0.5  # a standard deviation of 0.01, as in the paper


def build(spec: densedemo.ModelSpec) -> keras.Model:
    factors, (first, *layers) = spec.flags.num_factors, spec.flags.layers
    if (spec.slots, spec.nnz, spec.lists) != (2, 1, 0):
        raise densedemo.DenseDemoError(
            "ncf needs two slots of one key, a user and an item. Make such a file with "
            "`densedemo convert movielens`."
        )
    if first % 2 or spec.flags.embedding_vec_size:
        raise densedemo.DenseDemoError(
            "ncf takes its widths from --num_factors and from the first of --layers, which a user "
            "and an item share and so must be even. Leave out --embedding_vec_size."
        )
    keys = spec.input("keys")
    tables, features = {}, {}
    for slot, side in enumerate(("user", "item")):
        for part, width in (("mf", factors), ("mlp", first // 2)):
            name = f"{side}_{part}"
            tables[name] = spec.table(name, width, slots=[slot], init_scale=_INIT_SCALE)
            features[name] = keys[:, slot, 0]
    vectors = densedemo.Embedding(tables, name="embedding")(features)
    hidden = ops.concatenate([vectors["user_mlp"], vectors["item_mlp"]], axis=1)
    for i, units in enumerate(layers):
        hidden = keras.layers.Dense(units, "relu", name=f"mlp_{i}")(hidden)
    both = ops.concatenate([vectors["user_mf"] * vectors["item_mf"], hidden], axis=1)
    return keras.Model(
        {"keys": keys}, keras.layers.Dense(1, dtype="float32", name="logit")(both), name="ncf"
    )
