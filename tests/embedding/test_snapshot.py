"""Every way that Keras and TensorFlow have to save, load, copy, roll back or export a model."""

import copy
import io
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo import DenseDemoError, Embedding, Optimizer, Table
from tests.embedding.tiers import native_first_with
from tests.support import internals
from tests.support.layers import contents, one_weight_model, sequence, weight_and_row
from tests.support.tiers import on_native_kernels

PROBED = np.array([1, 2, 5, 6, 999])  # trained early, trained late, and never seen


def build(name="t", **options):
    layers = [Embedding(Table(name, 2, **options)), keras.layers.Dense(1, name="out")]
    model = sequence(layers)
    model.compile(Optimizer("adagrad", 0.5), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_weights)
    return model


def train(model, keys):
    model.train_on_batch(np.array(keys), np.ones(len(keys)))


def through_keras_file(name):
    def keep(model):
        model.save(name) if name.endswith(".keras") else model.save_weights(name)
        return lambda target: target.load_weights(name)

    return keep


def through_tensorflow(model):
    path = tf.train.Checkpoint(model).save("tf/ckpt")
    return lambda target: tf.train.Checkpoint(target).restore(path).assert_consumed()


def through_weights(change):
    def keep(model):
        weights = change(model.get_weights())
        return lambda target: target.set_weights(weights)

    return keep


def through_npz(model):
    densedemo.save_weights(model, "w.npz")
    return lambda target: densedemo.load_weights(target, "w.npz")


def through_checkpoint(model):
    path = densedemo.save("ckpt", model, model.optimizer)
    return lambda target: densedemo.restore(path, target, target.optimizer)


WITH_STATE = {
    "keras": through_keras_file("m.keras"),
    "weights.h5": through_keras_file("m.weights.h5"),
    "tf.train.Checkpoint": through_tensorflow,
    "densedemo.save": through_checkpoint,
}
WAYS = WITH_STATE | {
    "get_weights": through_weights(list),
    "copied": through_weights(lambda weights: [w.copy() for w in copy.deepcopy(weights)]),
    "pickled": through_weights(lambda weights: pickle.loads(pickle.dumps(weights))),
    "npz": through_npz,
}


@native_first_with("way", WAYS)
def test_going_back_restores_the_rows_and_drops_those_made_since(engine, here, way):
    model = build()
    train(model, [1, 2])
    then, predictions, restore = contents(engine, model), model(PROBED), WAYS[way](model)
    train(model, [5, 2, 6])
    assert not np.allclose(model(PROBED)[1:4], predictions[1:4])
    restore(model)
    np.testing.assert_array_equal(model(PROBED), predictions)
    assert contents(engine, model)[:2] == then[:2]
    assert (contents(engine, model) == then) == (way in WITH_STATE)


@native_first_with("way", WAYS)
def test_unseen_keys_read_the_same_under_another_seed_and_scale(engine, here, way):
    model = build()
    train(model, [1, 2])
    predictions, restore = model(PROBED), WAYS[way](model)
    for seed in (5, 6):  # the second time, what is saved did not get its rows from its own seed
        internals.use_engine(engine.kernels.removesuffix("-emulated"), seed)
        model = build(init_scale=0.5)
        predict = tf.function(model, autograph=False)
        assert not np.allclose(predict(PROBED), predictions)
        restore(model)
        np.testing.assert_allclose(predict(PROBED), predictions, atol=1e-7)
        restore = WAYS[way](model)


@native_first_with("way", WITH_STATE)
def test_training_goes_on_as_if_never_stopped(engine, here, way):
    def build_with_options():
        model, dense = build(), keras.optimizers.Adam(0.1, gradient_accumulation_steps=2)
        model.compile(Optimizer("lazy_adam", 0.2, dense=dense), "mse", run_eagerly=True)
        model.optimizer.build(model.trainable_weights)
        return model

    model, resumed = build_with_options(), build_with_options()
    for keys in ([1, 2], [2], [5, 1, 1]):  # it stops between two micro-batches
        train(model, keys)
    WAYS[way](model)(resumed)
    for each in (model, resumed):
        train(each, [6, 1])
    assert contents(engine, resumed) == contents(engine, model)


@on_native_kernels
def test_copies_have_the_rows_and_share_none(engine):
    model = build()
    train(model, [1, 2])
    predictions, clone, assigned = model(PROBED), keras.models.clone_model(model), build("other")
    clone.set_weights(model.get_weights())
    for source, target in zip(model.weights, assigned.weights, strict=True):
        target.assign(source)
    tree = model.get_state_tree("numpy_array")
    copies = [clone, assigned, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    train(model, [1, 5])
    for each in copies:
        np.testing.assert_array_equal(each(PROBED), predictions)
    model.set_state_tree(tree)
    np.testing.assert_array_equal(model(PROBED), predictions)


@on_native_kernels
def test_early_stopping_restores_the_best_rows(engine):
    model, x, y = one_weight_model(engine), np.array([3]), np.zeros((1, 1))
    model.compile(Optimizer("sgd", 0.1), "mse")
    stop = keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True)
    model.fit(x, y, epochs=9, validation_data=(x, y + 1), verbose=0, callbacks=[stop])
    assert weight_and_row(model) == pytest.approx((0.8, 0.8))


@on_native_kernels
def test_weights_that_have_lost_their_rows_are_not_taken_in_silence(engine, here):
    model = build()
    train(model, [1, 2])
    np.savez("plain.npz", *model.get_weights())
    halved = model.get_weights()
    halved[0] /= 2
    averaged = [(a + b) / 2 for a, b in zip(model.get_weights(), model.get_weights(), strict=True)]
    foreign = [np.zeros(()), *model.get_weights()[1:]]
    for weights in (list(np.load("plain.npz").values()), halved, averaged, foreign):
        with pytest.raises(DenseDemoError, match=r"lost the rows of t.*save_weights"):
            model.set_weights(weights)
    with pytest.raises(DenseDemoError, match="with get_weights"):
        np.array(model.weights[0])
    assert engine.store.row_counts(model.layers[0].tables[0]) == [2]


@on_native_kernels
def test_rows_that_do_not_fit_change_nothing(engine):
    source = build()
    train(source, [1, 2, 7])
    for options, phrase in [
        ({"rows": 5}, "key 7 is outside"),
        ({"max_rows_per_worker": 2}, "full"),
    ]:
        model = build(**options)
        train(model, [0])
        before = contents(engine, model)
        with pytest.raises(DenseDemoError, match=phrase):
            model.set_weights(source.get_weights())
        assert contents(engine, model) == before


@on_native_kernels
def test_formats_that_cannot_hold_rows_are_refused(engine, here):
    model = build()
    with pytest.raises(DenseDemoError, match=r"Name the file \.keras"):
        model.save("m.h5")
    with pytest.raises(DenseDemoError, match="`densedemo export`"):
        model.export("exported", verbose=False)
    with pytest.raises(DenseDemoError, match="`densedemo export`"):
        tf.saved_model.save(model, "saved")
    assert not list(here.rglob("saved_model.pb"))


@on_native_kernels
def test_an_optimizer_that_cannot_take_its_state_yet_says_so(engine, here):
    model, fresh = build(), build()
    train(model, [1])
    fresh.compile(Optimizer("adagrad", 0.5), "mse")
    with pytest.warns(UserWarning, match=r"optimizer\.build"):
        tf.train.Checkpoint(fresh).restore(tf.train.Checkpoint(model).save("c")).expect_partial()


@on_native_kernels
def test_pickled_weights_name_the_classes_that_released_pickles_do(engine):
    names = []

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            names.append(f"{module}.{name}")
            return super().find_class(module, name)

    pickled = pickle.dumps(build().get_weights()[0])
    (snapshot,) = Spy(io.BytesIO(pickled)).load().snapshots
    assert {name.removeprefix("densedemo.embedding.") for name in names if "densedemo" in name} == {
        "snapshot.WeightWithRows",
        "snapshot.Snapshot",
        "table.Initializer",
    }
    assert {"keys", "values", "initializer", "state", "part", "placement"} <= set(vars(snapshot))
