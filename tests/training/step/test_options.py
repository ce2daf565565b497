"""The options of an optimizer, and the callbacks that set them, hold for the whole model."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo import DenseDemoError, Embedding, Optimizer, Table, Trainer
from tests.support import reference
from tests.support.layers import one_weight_model, rows_of, sequence, weight_and_row
from tests.support.tiers import case, on_native_kernels
from tests.support.whole_batch import Penalty
from tests.training.kernels import repeated_for_release

X, Y = np.array([3]), np.zeros((1, 1), np.float32)
SGD = keras.optimizers.SGD
RULES_AND_WIDTHS = [("adam", 2), ("lazy_adam", 16), ("rowwise_adagrad", 2)]


def fit(model, optimizer, *callbacks, epochs=1, **options):
    model.compile(optimizer, "mse", **options)
    return model.fit(X, Y, epochs=epochs, verbose=0, callbacks=list(callbacks)).history


@pytest.mark.parametrize(
    ("engine", "rule", "width"),
    [
        *(("native", *options) for options in RULES_AND_WIDTHS),
        ("portable", *RULES_AND_WIDTHS[0]),
        pytest.param("cuda", *RULES_AND_WIDTHS[1], marks=pytest.mark.slow),
        *(case("portable", *options, release=True) for options in RULES_AND_WIDTHS[1:]),
        *(case("cuda", *options, release=True) for options in RULES_AND_WIDTHS[::2]),
    ],
    indirect=["engine"],
)
def test_micro_batches_and_clipping_equal_the_reference_on_one_large_batch(engine, rule, width):
    """The rate follows the steps, and a key's gradients are summed before the norm is taken."""
    table, rate = (
        Table("t", width, init_scale=1.0),
        keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5),
    )
    model = sequence([Embedding(table, "sum"), keras.layers.Dense(1, use_bias=False)], (2,))
    dense = SGD(rate, gradient_accumulation_steps=3)
    optimizer = Optimizer(rule, rate, dense=dense, global_clipnorm=0.7)
    start, kernel = rows_of(engine, table, range(6)), model.layers[1].kernel.numpy().astype(float)
    rows, stepper = start.astype(float), reference.Stepper(rule, start.shape, True)
    trainer, random = Trainer(model, optimizer, "mse"), np.random.default_rng(0)
    for step in range(2):
        parts = [random.integers(0, 6 - 2 * step, (n, 2)) for n in (1, 4, 2)]
        list(trainer.train((part, np.full(len(part), 3.0)) for part in parts))
        keys, gradient = np.concatenate(parts), np.zeros_like(rows)
        sums = rows[keys].sum(axis=1)
        slopes = 2 * (sums @ kernel - 3) / len(keys)
        np.add.at(gradient, keys, (slopes @ kernel.T)[:, None])
        norm = np.hypot(np.linalg.norm(gradient), np.linalg.norm(sums.T @ slopes))
        assert norm > 0.7
        stepper.step(rows, gradient * 0.7 / norm, 0.1 * 0.5**step, np.unique(keys))
        kernel -= 0.1 * 0.5**step * sums.T @ slopes * 0.7 / norm
    assert (int(optimizer.iterations), optimizer.batches_taken()) == (2, 6)
    reference.assert_same_change("t", start, Embedding(table)(np.arange(6)).numpy(), rows)
    np.testing.assert_allclose(model.layers[1].kernel, kernel, atol=1e-6)


@pytest.mark.parametrize(("reduction", "expected"), [("mean", 0.8), ("sum", 0.4)])
@on_native_kernels
def test_fit_accumulates_by_the_losss_reduction(engine, reduction, expected):
    model, optimizer = (
        one_weight_model(engine),
        Optimizer("sgd", 0.1, dense=SGD(0.1, gradient_accumulation_steps=2)),
    )
    model.compile(optimizer, keras.losses.MeanSquaredError(reduction), run_eagerly=True)
    model.train_on_batch(X, Y)
    assert weight_and_row(model) == (1, 1)
    model.train_on_batch(np.tile(X, 2), np.tile(Y, (2, 1)))
    assert weight_and_row(model) == pytest.approx((expected, expected))


@on_native_kernels
def test_accumulating_terms_of_several_kinds_is_refused(engine):
    model = one_weight_model(engine)
    model.layers[1].activity_regularizer = keras.regularizers.L2()
    optimizer = Optimizer(dense=SGD(gradient_accumulation_steps=2))
    model.compile(optimizer, keras.losses.MeanSquaredError("mean_with_sample_weight"))
    with pytest.raises(DenseDemoError, match="reduced differently"):
        model.train_on_batch(X, Y, np.ones(1))


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (lambda: {"dense": SGD(0.2)}, (0.9, 0.95)),
        (lambda: {"dense": SGD(keras.optimizers.schedules.CosineDecay(0.2, 9))}, (0.9, 0.95)),
        (lambda: {"embedding_learning_rate": 0.4}, (0.95, 0.8)),
    ],
)
@on_native_kernels
def test_a_callback_scales_every_rate_and_a_keras_file_keeps_that(engine, here, others, expected):
    model = one_weight_model(engine)
    fit(
        model,
        Optimizer("sgd", 0.1, **others()),
        keras.callbacks.LearningRateScheduler(lambda _: 0.025),
    )
    assert weight_and_row(model) == pytest.approx(expected)
    model.save("m.keras")
    loaded = keras.saving.load_model("m.keras")
    for each in (model, loaded):
        each.train_on_batch(X, Y)
    assert weight_and_row(loaded) == pytest.approx(weight_and_row(model))


@on_native_kernels
def test_rates_that_are_set_one_by_one_reach_a_traced_step(engine):
    model, dense = one_weight_model(engine), SGD(0.0)
    fit(model, Optimizer("sgd", 0.0, dense=dense))
    dense.learning_rate, model.optimizer.embedding_learning_rate = 0.1, 0.2
    model.train_on_batch(X, Y)
    assert weight_and_row(model) == pytest.approx((0.8, 0.6))
    with pytest.warns(UserWarning, match="learning_rate of 0"):
        model.optimizer.learning_rate = 0.1


@on_native_kernels
def test_the_moving_average_is_left_in_the_dense_weights(engine):
    model, dense = one_weight_model(engine), SGD(0.1, use_ema=True, ema_momentum=0.5)
    fit(model, Optimizer("sgd", 0.1, dense=dense), epochs=2)
    assert weight_and_row(model) == pytest.approx(((0.8 + 0.6976) / 2, 0.6976))


@on_native_kernels
def test_the_moving_average_can_be_swapped_in(engine):
    pytest.importorskip(
        "keras", "3.16"
    )  # that of 3.9 pairs averages with the model's weights by place
    model, dense = one_weight_model(engine), SGD(0.1, use_ema=True, ema_momentum=0.5)
    fit(model, Optimizer("sgd", 0.1, dense=dense), epochs=2, run_eagerly=True)
    model.layers[1].kernel.assign([[9.0]])
    predicted = model.predict(X, verbose=0, callbacks=[keras.callbacks.SwapEMAWeights()])
    assert predicted[0, 0] == pytest.approx(0.7488 * 0.6976, rel=1e-5)


@pytest.mark.parametrize("told", ["dense", "ours"])
@on_native_kernels
def test_weight_decay_keeps_its_exclusions(engine, told):
    model = sequence([Embedding(Table("t", 1)), keras.layers.Dense(1, None, True, "ones", "ones")])
    dense = SGD(1.0, weight_decay=0.5)
    if told == "dense":
        dense.exclude_from_weight_decay(var_names=["bias"])
    optimizer = Optimizer("sgd", dense=dense)
    if told == "ours":
        optimizer.exclude_from_weight_decay([model.layers[1].bias])
    Trainer(model, optimizer, "mse", run_eagerly=True).train_step(X, Y, np.zeros(1))
    assert [weight.numpy().item() for weight in model.layers[1].weights] == [0.5, 1]


@on_native_kernels
def test_a_fixed_loss_scale_changes_nothing(engine):
    fitted, trained = one_weight_model(engine), one_weight_model(engine)
    fit(fitted, Optimizer("sgd", 0.1, dense=SGD(0.1, loss_scale_factor=64.0)), run_eagerly=True)
    optimizer = Optimizer("sgd", 0.1, dense=SGD(0.1, loss_scale_factor=64.0))
    Trainer(trained, optimizer, "mse", run_eagerly=True).train_step(X, Y)
    assert [*weight_and_row(fitted), *weight_and_row(trained)] == pytest.approx([0.8] * 4)


@repeated_for_release
def test_a_table_that_is_unfrozen_later_gets_its_state(engine):
    model, optimizer = one_weight_model(engine, trainable=False), Optimizer("adagrad", 0.1)
    fit(model, optimizer, run_eagerly=True)
    model.layers[0].trainable, (weight, _) = True, weight_and_row(model)
    fit(model, optimizer, run_eagerly=True)
    slope = 2 * weight**2
    assert weight_and_row(model)[1] == pytest.approx(1 - 0.1 * slope / np.sqrt(0.1 + slope**2))


@on_native_kernels
def test_options_that_would_be_ignored_are_refused(engine):
    with pytest.raises(DenseDemoError, match=r"not a LossScaleOptimizer.*Trainer"):
        Optimizer(dense=keras.optimizers.LossScaleOptimizer(SGD()))
    with pytest.raises(DenseDemoError, match="above 0"):
        Optimizer(global_clipnorm=0)
    optimizer = Optimizer()
    optimizer.weight_decay = 0.1
    with pytest.raises(DenseDemoError, match=r"weight_decay.*`dense`"):
        fit(one_weight_model(engine), optimizer)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    ("combine", "expected"),
    [
        (lambda a, b, c: a + b + c, (0.3, 0.3)),
        (lambda a, b, c: b, (0.8, 0.8)),  # the others were only looked at
        (lambda a, b, c: a + c, (0.5, 0.5)),
        (lambda a, b, c: sum([a, b]), (0.7, 0.7)),
    ],
)
@on_native_kernels
def test_tables_take_the_gradients_that_are_applied(engine, traced, combine, expected):
    model, optimizer = one_weight_model(engine), Optimizer("sgd", 0.1)

    def step():
        with tf.GradientTape(persistent=True) as tape:
            total = tf.reduce_sum(model(X, training=True))
            losses = [total * factor for factor in (1, 2, 4)]
        weights = model.trainable_weights
        gradients = [tape.gradient(loss, weights) for loss in losses]
        optimizer.apply(list(map(combine, *gradients)), weights)

    (tf.function(step, autograph=False) if traced else step)()
    assert weight_and_row(model) == pytest.approx(expected)


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda gradients: [gradient / 7 for gradient in gradients],
        lambda gradients: tf.clip_by_global_norm(gradients, 0.01)[0],
        lambda gradients: [tf.clip_by_value(gradient, -0.01, 0.01) for gradient in gradients],
        lambda gradients: [tf.clip_by_norm(gradient, 0.01) for gradient in gradients],
    ],
    ids=["scaled", "global_norm", "value", "norm"],
)
@on_native_kernels
def test_changing_the_tapes_gradients_is_refused(engine, traced, change):
    model, optimizer = one_weight_model(engine), Optimizer("sgd", 0.1)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(X, training=True))
        weights = model.trainable_weights
        optimizer.apply(change(tape.gradient(loss, weights)), weights)

    with pytest.raises(DenseDemoError, match="global_clipnorm"):
        (tf.function(step, autograph=False) if traced else step)()
    assert weight_and_row(model) == (1, 1)


@on_native_kernels
def test_accumulating_a_loss_of_one_number_is_refused(engine):
    model, optimizer = one_weight_model(engine), Optimizer(dense=SGD(gradient_accumulation_steps=2))
    model.compile(optimizer, lambda y, output: tf.reduce_sum(tf.square(y - output)))
    for step in (model.train_on_batch, Trainer(model, optimizer, model.loss).train_step):
        with pytest.raises(DenseDemoError, match="a value for each sample"):
            step(X, Y)


@on_native_kernels
def test_accumulating_a_summed_penalty_is_refused(engine):
    model = sequence([Embedding(Table("t", 1)), Penalty(densedemo.global_sum)])
    model.compile(Optimizer(dense=SGD(gradient_accumulation_steps=2)), "mse")
    for step in (model.train_on_batch, Trainer(model, model.optimizer, "mse").train_step):
        with pytest.raises(DenseDemoError, match="global_sum would not be"):
            step(X, Y)
