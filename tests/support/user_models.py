"""Models as a user would give them to `--model`."""

import keras

import densedemo


class Subclassed(keras.Model):
    def __init__(self, table):
        super().__init__()
        self.lookup = densedemo.Embedding({"keys": table, "list_0": table}, combiner="sqrtn")
        self.hidden, self.logit = keras.layers.Dense(5, "tanh"), keras.layers.Dense(1)

    def call(self, x):
        vectors = self.lookup({"keys": x["keys"], "list_0": x["list_0"]})
        joined = keras.ops.concatenate([keras.ops.sum(vectors["keys"], 1), vectors["list_0"]], 1)
        return self.logit(self.hidden(joined))[:, 0]


def subclassed(spec):
    return Subclassed(spec.table("shared", 3, init_scale=0.5))


def two_outputs(spec):
    keys = spec.input("keys")
    vectors = densedemo.Embedding(spec.table("table", 2))(keys)
    return keras.Model(keys, keras.layers.Dense(2)(keras.layers.Flatten()(vectors)))
