"""A check for run_checks.py that holds overlapped steps to plain ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo

BAD_KEY = 99


class Shifted(keras.layers.Layer):
    """Its keys depend on a variable that each step changes, so they cannot be sent early."""

    def build(self, shape):
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calls")

    def call(self, keys):
        self.calls.assign_add(1.0)
        return keys + tf.cast(self.calls.value, tf.int64)


class Model(keras.Model):
    def __init__(self):
        super().__init__()
        fixed, growing = densedemo.Table("fixed", 3, rows=20), densedemo.Table("growing", 4)
        self.packed = densedemo.Embedding(densedemo.Packed([fixed, growing], [2, 1]), "sum")
        self.bags, self.late = densedemo.Embedding(growing, "mean"), densedemo.Embedding(growing)
        self.shifted, self.out = Shifted(name="shifted"), keras.layers.Dense(1, name="out")

    def call(self, x):
        bags = self.bags(x["bags"] * 3, weights=tf.cast(x["bags"] + 1, tf.float32))
        late = self.late(self.shifted(x["keys"][:, 0]))
        return self.out(tf.concat([self.packed(x["keys"]), bags, late], axis=1))


def batches(process, spoil=None):
    """The processes have different numbers of them, of different sizes."""
    random = np.random.default_rng(process)
    for step in range(6 - process):
        size = int(random.integers(0 if step else 1, 6)) + (step == 3)
        keys, lengths = random.integers(0, 20, (size, 3)), random.integers(0, 4, size)
        bags = tf.RaggedTensor.from_row_lengths(random.integers(0, 30, lengths.sum()), lengths)
        labels = random.random(size).astype(np.float32)
        if spoil and (step, process) == (3, 1):
            spoil(keys, labels)
        yield {"keys": keys, "bags": bags}, labels


def _broken_input(keys, labels):
    raise densedemo.DenseDemoError("the file ends early")


FAULTS = {
    "is outside table 'fixed'": lambda keys, labels: keys.fill(BAD_KEY),
    "not finite": lambda keys, labels: labels.fill(np.nan),
    "the file ends early": _broken_input,
}


def overlap(run, clipped=False):
    """Losses and weights are equal bit for bit: after errors, after a break, and at the end."""
    comm = run.comm
    clipnorm = 0.05 if clipped else None

    def history(overlapping):
        run.new_engine()
        model, optimizer = Model(), densedemo.Optimizer("adagrad", 0.1, global_clipnorm=clipnorm)
        trainer, seen = densedemo.Trainer(model, optimizer, "mse", overlap=overlapping), []

        def note():
            seen.append({name: array.tobytes() for name, array in run.weights_of(model).items()})

        for message, spoil in FAULTS.items():
            losses = []
            with pytest.raises(densedemo.DenseDemoError, match=message):
                losses.extend(trainer.train(batches(comm.process_index, spoil)))
            assert len(losses) == 3
            seen.append(losses)
            note()
        seen.append(next(trainer.train(batches(comm.process_index))))  # which is left there
        for loss in trainer.train(batches(comm.process_index)):
            seen += [loss, *(p.tobytes() for p, _, _ in trainer.predict(batches(4)))]
        note()
        return seen, trainer

    (plain, _), (overlapped, trainer) = history(False), history(True)
    np.testing.assert_equal(overlapped, plain)
    assert len(trainer.driver.lookahead_step.lookahead._lookups) == 2
