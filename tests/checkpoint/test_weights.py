"""`save_weights` and `load_weights`."""

import keras
import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError, Embedding, Table
from densedemo.kernels.shard import ShardRows
from tests.support.layers import one_weight_model, sequence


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


@pytest.mark.parametrize("name", ["out/kernel", "t/values"])
def test_weights_that_are_not_finite_are_not_written(engine, here, name):
    model = one_weight_model(engine)
    densedemo.save_weights(model, "w.npz")
    good = (here / "w.npz").read_bytes()
    if name == "out/kernel":
        model.layers[1].kernel.assign([[np.nan]])
    else:
        engine.store.insert(
            model.layers[0].tables[0], ShardRows(np.array([4]), [np.float32([[np.inf]])])
        )
    with pytest.raises(DenseDemoError, match=f"{name} has values that are not finite"):
        densedemo.save_weights(model, "w.npz")
    assert [path.read_bytes() for path in here.iterdir()] == [good]


def test_a_file_of_the_users_own_leaves_other_rows_and_says_so(engine, here):
    model = one_weight_model(engine)
    np.savez("w.npz", **{"out/kernel": [[2.0]], "t/keys": [3], "t/values": [[5.0]]})
    with pytest.warns(UserWarning, match="keeps 9 rows that w.npz lacks"):
        densedemo.load_weights(model, "w.npz")
    assert model(np.array([3, 4])).numpy().tolist() == [[10], [2]]


def test_a_normalization_layer_computes_with_what_was_loaded(engine, here):
    def build():
        inner = keras.layers.TimeDistributed(norm := keras.layers.Normalization(name="norm"))
        return sequence([Embedding(Table("t", 2)), inner], (1,)), norm

    (model, norm), keys = build(), np.array([[1], [2]])
    norm.adapt(np.array([[1.0, 5.0], [3.0, 9.0]]))
    densedemo.save_weights(model, "w.npz")
    densedemo.save("ckpt", model, None)
    (loaded, _), (restored, _) = build(), build()
    densedemo.load_weights(loaded, "w.npz")
    densedemo.restore("ckpt", restored, None)
    for each in (loaded, restored):
        np.testing.assert_array_equal(each(keys), model(keys))
