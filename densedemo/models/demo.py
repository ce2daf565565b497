"""The tutorial's model: a vector for every key, flattened, through ReLU layers to one logit."""

import keras

import densedemo


def build(spec: densedemo.ModelSpec) -> keras.Model:
    if spec.lists or not spec.slots:
        raise densedemo.DenseDemoError(
            "the densedemo model needs slots of fixed length, and this data has lists or no keys. "
            "Use --model=dlrm, which pools lists."
        )
    keys = spec.input("keys")
    table = spec.table("embedding", spec.flags.embedding_vec_size or 4)
    hidden = keras.layers.Flatten()(densedemo.Embedding(table, name="embedding")(keys))
    for i in range(spec.flags.num_dense_layers):
        hidden = keras.layers.Dense(spec.flags.dense_units, "relu", name=f"dense_{i}")(hidden)
    logit = keras.layers.Dense(1, dtype="float32", name="logit")(hidden)
    return keras.Model({"keys": keys}, logit, name="densedemo")
