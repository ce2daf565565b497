"""`save_weights` and `load_weights`."""

import keras
import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError, Embedding, Table
from tests.support.layers import sequence


def test_weights_that_do_not_fit_are_refused(engine, here):
    layers = [Embedding(Table("t", 2, rows=3)), keras.layers.Dense(1, name="out")]
    model = sequence(layers)
    densedemo.save_weights(model, "good.npz")
    good = dict(np.load("good.npz"))
    assert sorted(good) == ["out/bias", "out/kernel", "t/keys", "t/values"]
    changes = [
        ({"out/kernel": np.zeros((3, 1))}, "has shape"),
        ({"extra": np.zeros(1)}, "also has extra"),
        ({"t/keys": np.array([0, 1, 3])}, "key 3 is outside"),
        ({"t/keys": np.array([0, 1, 1])}, "repeat a key"),
        ({"t/values": np.zeros((3, 5))}, r"shape \(n, 2\)"),
        ({"out/bias": np.array([np.inf])}, "not finite"),
        ({"out/bias": np.array([print])}, "plain arrays"),
    ]
    for change, phrase in changes:
        np.savez("bad.npz", **good | change)
        with pytest.raises(DenseDemoError, match=phrase):
            densedemo.load_weights(model, "bad.npz")
