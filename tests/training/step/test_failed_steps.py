"""A step that fails leaves no trace: no weight, row, statistic, seed or count."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from densedemo import DenseDemoError, Embedding, Optimizer, Table, Trainer
from tests.support.layers import contents, one_weight_model, weight_and_row
from tests.support.tiers import case, on_native_kernels


def build(width):
    """Batch normalisation and dropout come before any lookup, and each table has its own layer."""
    floats, keys = keras.Input((2,)), keras.Input((3,), dtype="int64")
    parts = [keras.layers.Dropout(0.3)(keras.layers.BatchNormalization()(floats))]
    tables = (
        Table("grows", width),
        Table("capped", width, max_rows_per_worker=4),
        Table("fixed", width, rows=9),
    )
    parts += [Embedding(table)(keys[:, i]) for i, table in enumerate(tables)]
    return keras.Model([floats, keys], keras.layers.Dense(1)(keras.ops.concatenate(parts, 1)))


def batch(first_key, capped=(0, 1, 1), fixed=(0, 1, 2), number=1.0):
    keys = np.stack([first_key + np.arange(3), capped, fixed], axis=1)
    return [np.float32([[number, 2], [3, 5], [0, 1]]), keys], np.ones((3, 1), np.float32)


@pytest.mark.parametrize(
    ("engine", "loop", "width"),
    [
        ("native", "Trainer", 2),
        ("native", "fit", 16),
        ("portable", "Trainer", 2),
        case("portable", "fit", 16, release=True),
        case("cuda", "Trainer", 2, release=True),
        pytest.param("cuda", "fit", 16, marks=pytest.mark.slow),
    ],
    indirect=["engine"],
)
def test_nothing_is_left_and_training_goes_on(engine, loop, width):
    def start():
        keras.utils.set_random_seed(0)
        model, optimizer = build(width), Optimizer("adagrad", 0.1)
        model.compile(optimizer, "mse")
        step = (
            model.train_on_batch if loop == "fit" else Trainer(model, optimizer, "mse").train_step
        )
        step(*batch(0))
        return model, step

    (model, step), (undisturbed, good_step) = start(), start()
    before = contents(engine, model)
    for bad, phrase in [
        (batch(2, capped=(5, 6, 7)), "capped.* is full"),
        (batch(2, capped=(1, 5, 6), fixed=(0, 9, 1)), "key 9 is outside"),
        (batch(2, capped=(1, 5, 6), number=np.nan), "not finite"),
    ]:
        with pytest.raises((DenseDemoError, tf.errors.InvalidArgumentError), match=phrase):
            step(*bad)
        assert contents(engine, model) == before
    step(*batch(1, capped=(8, 9, 0)))
    good_step(*batch(1, capped=(8, 9, 0)))
    assert contents(engine, model) == contents(engine, undisturbed)
    assert int(model.optimizer.iterations) == 2


@on_native_kernels
def test_a_step_that_loss_scaling_skips_creates_no_row(engine):
    keys, layer = keras.Input((), dtype="int64"), Embedding(Table("t", 2), dtype="mixed_float16")
    model = keras.Model(keys, keras.layers.Dense(1, dtype="mixed_float16")(layer(keys)))
    optimizer = Optimizer("sgd", 1e-6)
    Trainer(model, optimizer, "mse").train_step(np.arange(4), np.full(4, 3000.0))
    assert (optimizer.skipped_steps, engine.store.row_counts(layer.tables[0])) == (1, [0])


def test_rows_that_another_step_made_since_the_lookup_stay(engine):
    model, optimizer, keys = one_weight_model(engine), Optimizer("sgd", 0.1), np.array([50])
    with tf.GradientTape() as early:
        broken = model(keys) * np.nan
    with tf.GradientTape() as late:
        sound = model(keys)
    weights = model.trainable_weights
    optimizer.apply(late.gradient(sound, weights), weights)
    trained = weight_and_row(model, 50)
    with pytest.raises(DenseDemoError, match="not finite"):
        optimizer.apply(early.gradient(broken, weights), weights)
    assert weight_and_row(model, 50) == trained
