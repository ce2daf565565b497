"""What a check of run_checks.py is handed: its cluster, a new engine, and small models and data."""

import keras
import numpy as np
import tensorflow as tf

import densedemo
from tests.support import internals


def layer_of(prefix, tables):
    return densedemo.Embedding([densedemo.Table(f"{prefix}{i}", 2 + i) for i in range(tables)])


class CheckRun:
    """One check's run on this process. All processes share `folder`."""

    def __init__(self, comm, folder, kernels):
        self.comm, self.folder, self.kernels = comm, folder, kernels
        self.new_engine()

    def new_engine(self):
        self.engine = internals.use_engine(self.kernels, seed=3)
        keras.utils.set_random_seed(self.comm.process_index)  # The trainer must even this out.
        return self.engine

    def weights_of(self, model):
        densedemo.save_weights(model, self.folder / "weights.npz")
        return self.comm.collectively(lambda: dict(np.load(self.folder / "weights.npz")))

    def tiny_model(self, *layers):
        with self.comm.scope():
            keys = keras.Input((), dtype="int64")
            vectors = [vector for layer in layers for vector in layer([keys] * len(layer.tables))]
            joined = keras.ops.concatenate(vectors, axis=1)
            return keras.Model(keys, keras.layers.Dense(1, name="out")(joined))

    def uneven_dataset(self, counts=(10, 5, 0)):
        """Returns this process's batches of four out of `counts[process]` samples, and the global ones."""
        counts = counts[: self.comm.process_count]
        parts = [np.random.default_rng(p).integers(0, 9, count) for p, count in enumerate(counts)]
        whole = [np.concatenate([part[i : i + 4] for part in parts]) for i in (0, 4, 8)]
        keys = parts[self.comm.process_index]
        dataset = tf.data.Dataset.from_tensor_slices((keys, np.sin(keys).astype(np.float32)))
        return dataset.filter(lambda *_: True).batch(4), whole
