"""`Trainer` and Keras's `fit`, in this process as one worker."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from densedemo import DenseDemoError, Embedding, Optimizer, Table, Trainer, plugins
from tests.support.layers import one_weight_model, rows_of, sequence
from tests.support.tiers import on_native_kernels
from tests.training.kernels import repeated_for_release


def test_loss_scaling_skips_steps_that_overflow_and_then_trains(engine):
    layer = Embedding(Table("t", 2, rows=4), dtype="mixed_float16")
    model = sequence([layer, keras.layers.Dense(1, dtype="mixed_float16")])
    optimizer, before = Optimizer("sgd", 1e-6), model(np.arange(4)).numpy()
    trainer = Trainer(model, optimizer, "mse")
    # The bias's gradient is 4 × 2 × 3000 times the scale, which float16 holds once that is 2.
    trainer.train_step(np.arange(4), np.full(4, 3000.0))
    assert optimizer.skipped_steps == 1
    np.testing.assert_array_equal(model(np.arange(4)), before)
    trainer.train_step(np.arange(4), np.full(4, 3000.0))
    assert (optimizer.skipped_steps, int(optimizer.iterations)) == (1, 1)
    assert model.layers[1].bias.numpy() == pytest.approx([1e-6 * 2 * 3000], rel=1e-2)


@repeated_for_release
def test_a_frozen_layer_keeps_its_rows_and_a_dense_optimizer_is_obeyed(engine):
    layer = Embedding(Table("t", 2, rows=4), trainable=False)
    model = sequence([layer, keras.layers.Dense(1, kernel_initializer="zeros")])
    optimizer = Optimizer("sgd", 5.0, dense=keras.optimizers.SGD(0.5, clipvalue=0.01))
    for _ in Trainer(model, optimizer, "mse").train([(np.arange(4), np.ones(4))] * 2):
        pass
    np.testing.assert_array_equal(layer(np.arange(4)), rows_of(engine, layer.tables[0], range(4)))
    assert model.layers[1].bias.numpy() == pytest.approx([2 * 0.5 * 0.01])


@repeated_for_release
def test_sample_weights_regularisers_and_changing_lengths(engine):
    table = Table("t", 1, rows=4, init_scale=1.0)
    dense = keras.layers.Dense(
        1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.25)
    )
    trainer = Trainer(
        sequence([Embedding(table, "sum"), dense], (None,)), Optimizer("sgd", 0.0), "mse"
    )
    rows, weights = rows_of(engine, table, range(4))[:, 0], np.array([3.0, 0.5])
    for keys in ([[0], [1]], [[0, 3], [2, 2]], [[1, 2, 3], [0, 0, 1]]):
        expected = np.mean(weights * (rows[np.array(keys)].sum(axis=1) - 1) ** 2) + 0.25
        assert trainer.train_step(np.array(keys), np.ones(2), weights) == pytest.approx(
            expected, rel=1e-5
        )


@pytest.mark.parametrize("loss", ["mse", lambda y, prediction: (y - prediction) ** 2])
@repeated_for_release
def test_labels_and_predictions_may_differ_in_a_last_axis_of_one(engine, loss):
    table, keys, y = Table("t", 1, init_scale=1.0), keras.Input((), dtype="int64"), np.arange(4.0)
    trainer = Trainer(keras.Model(keys, Embedding(table)(keys)[:, 0]), Optimizer("sgd", 0.0), loss)
    expected = np.mean((rows_of(engine, table, range(4))[:, 0] - y) ** 2)
    for labels in (y, y[:, None]):
        assert trainer.train_step(np.arange(4), labels) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(8,), (8, 1), (8, 1, 1)])
@pytest.mark.parametrize("kind", [keras.losses.MeanSquaredError, keras.losses.BinaryCrossentropy])
@on_native_kernels
def test_the_usual_losses_are_keras_own_for_any_shape_of_labels(engine, kind, shape):
    model = sequence([Embedding(Table("t", 2, init_scale=2.0)), keras.layers.Dense(1, "sigmoid")])
    keys, y = np.arange(8), np.float32([0, 1, 1, 0, 1, 0, 0, 0])
    expected = float(kind()(y[:, None], model(keys)))
    loss = Trainer(model, Optimizer(), kind()).train_step(keys, y.reshape(shape))
    assert loss == pytest.approx(expected, rel=1e-5)


@repeated_for_release
def test_a_callback_can_set_the_rate_of_tables_and_dense_weights(engine):
    layer = Embedding(Table("t", 2))
    model = sequence([layer, keras.layers.Dense(1)])
    model.compile(Optimizer("adam", 0.1), "mse")
    before = model(np.arange(4)).numpy()
    stop = keras.callbacks.LearningRateScheduler(lambda *_: 0.0)
    model.fit(np.arange(4), np.ones(4), callbacks=[stop], verbose=0)
    np.testing.assert_array_equal(model(np.arange(4)), before)
    assert engine.store.row_counts(layer.tables[0]) == [4]


def test_fit_reports_a_bad_key_and_a_full_table(engine):
    for table, phrase in [
        (Table("t", 2, rows=3), "key 3 is outside"),
        (Table("t", 16, rows=3), "key 3 is outside"),
        (Table("t", 2, max_rows_per_worker=3), "is full"),
    ]:
        model = sequence([Embedding(table), keras.layers.Dense(1)])
        model.compile(Optimizer("sgd", 0.1), "mse")
        with pytest.raises(tf.errors.InvalidArgumentError, match=phrase):
            model.fit(np.arange(4), np.ones(4), verbose=0)
        assert not model.layers[1].bias.numpy().any()


@pytest.mark.parametrize(
    ("reduction", "expected"), [("mean", 0.5), ("sum", 2.0), ("mean_with_sample_weight", 1.0)]
)
@repeated_for_release
def test_a_losss_reduction_is_followed(engine, reduction, expected):
    model, loss = one_weight_model(engine), keras.losses.MeanSquaredError(reduction)
    trainer = Trainer(model, Optimizer("sgd", 0.01), loss, run_eagerly=True)
    batch = np.full(4, 3), np.zeros(4), np.full(4, 0.5)
    assert trainer.train_step(*batch) == pytest.approx(expected)
    assert model.layers[-1].kernel.numpy().item() == pytest.approx(1 - 0.01 * 2 * expected)


@repeated_for_release
def test_freezing_a_layer_under_a_traced_step_is_refused(engine):
    model = one_weight_model(engine)
    trainer, batch = Trainer(model, Optimizer("sgd", 0.01), "mse"), (np.full(4, 3), np.zeros(4))
    trainer.train_step(*batch)
    model.layers[-1].trainable = False
    with pytest.raises(DenseDemoError, match="Make a new Trainer"):
        trainer.train_step(*batch)


@on_native_kernels
def test_a_plug_in_can_supply_the_driver(engine, monkeypatch):
    class CountingSamples:
        def __init__(self, options):
            self.options = options

        def train_step(self, batch):
            return float(len(batch[0]))

        def train(self, data):
            return map(self.train_step, data)

    plugin = plugins.Plugin()
    plugin.new_driver = lambda learner, options: CountingSamples(options)
    monkeypatch.setattr(plugins, "installed", lambda: (plugin,))
    trainer = Trainer(one_weight_model(engine), Optimizer(), "mse", sync=False, max_staleness=3)
    batch = np.full(4, 3), np.zeros(4)
    assert (trainer.driver.options.sync, trainer.driver.options.max_staleness) == (False, 3)
    assert [trainer.train_step(*batch), *trainer.train([batch])] == [4, 4]
    assert trainer.evaluate([batch]) == {"rmse": 1}
