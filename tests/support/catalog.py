"""A model whose checkpoints follow each other, for the tests of updates and of the server."""

import numpy as np

import densedemo

KEYS = np.array([*range(-3, 400), 2**63 - 1])


class Catalog:
    """A table that evicts, a fixed one and a dense layer. A key from 1,000 on is outside the fixed table."""

    def __init__(self):
        import keras

        given = keras.Input((), dtype="int64", name="key")
        tables = [
            densedemo.Table("ids", 6, capacity=300, cut_every=1, init_scale=0.5),
            densedemo.Table("few", 3, rows=1003, first_key=-3),
        ]
        small = keras.ops.where(keras.ops.equal(given, KEYS[-1:]), 0, given)
        vectors = densedemo.Embedding(tables)([given, small])
        self.model = keras.Model(given, keras.layers.Dense(1)(keras.layers.Concatenate()(vectors)))
        self._optimizer, self._random = (
            densedemo.Optimizer("adagrad", 0.3),
            np.random.default_rng(0),
        )
        self._trainer = densedemo.Trainer(self.model, self._optimizer, "mse", run_eagerly=True)

    def learn(self, count, folder="ck"):
        """Trains on so many keys, and returns the checkpoint."""
        keys = self._random.choice(KEYS, count, replace=False)
        self._trainer.train_step(keys, self._random.normal(size=(count, 1)).astype("f"))
        return densedemo.save(folder, self.model, self._optimizer, full_every=3)

    def scores(self):
        return self.model(KEYS).numpy().ravel()
