"""Each fused op against its twin. tests/models/papers.py holds whole models to their papers' formulas."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo
from densedemo.kernels.compiled.layers import FusedLayers
from densedemo.layers.fusion import stock_ops_only
from densedemo.runtime.settings import Settings
from densedemo.startup import start
from tests.layers.fused_cases import CASES, assert_close, case_named, results_of
from tests.support import internals
from tests.support.tiers import case

SMALL = [
    *("dense_layer-101-64-128-tanh", "attention-few-True", "gru-few-True-True", "log_loss-40"),
    *("next_item_loss-few", "sum_items-few", "join_items-600-600", "moments-9-4"),
    *("pool_moments-3-2", "factorization-600-7-19", "normalize-(700, 21)-True"),
    *("drop-9-5", "silu-9-5", "normalize_rows-(9, 5)-True", "sampled_losses-30-19-7-19"),
    "softmax_attention-few-2-0.3",
]


@pytest.fixture(autouse=True)
def fused(cluster):
    """The names of the ops that have run or been traced."""
    keras.config.set_dtype_policy("float32")
    internals.use_engine("native")
    names, run = [], FusedLayers._run

    def noting(self, name, *arguments, **options):
        names.append(name)
        return run(self, name, *arguments, **options)

    with mock.patch.object(FusedLayers, "_run", noting):
        yield names


@pytest.mark.parametrize("name", CASES)
def test_an_op_and_its_gradients_equal_the_twins(fused, name):
    with stock_ops_only():
        expected = results_of(*case_named(name))
    assert not fused
    assert_close(results_of(*case_named(name)), expected, name)
    assert len(fused) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        case(name, release="many" in name or "long-2" in name)
        for name in CASES
        if name.startswith(("softmax_attention", "hstu_attention"))
    ],
)
def test_attentions_cuda_kernels_equal_the_twins(fused, name):
    with stock_ops_only():
        expected = results_of(*case_named(name))
    start(Settings(device="cpu", kernels="cuda"))
    assert_close(results_of(*case_named(name)), expected, name)
    assert len(fused) == 1


@pytest.mark.parametrize("name", SMALL)
def test_a_nan_in_any_operand_reaches_the_output(name):
    function, operands, settings = case_named(name)
    for i, operand in enumerate(operands):
        spoiled = [*operands[:i], np.full_like(operand, np.nan), *operands[i + 1 :]]
        assert np.isnan(function(*spoiled, **settings)).any(), i


@pytest.mark.parametrize(
    "name", [name for name in SMALL if len(case_named(name)[1]) > 1 and "join" not in name]
)
def test_operands_that_do_not_fit_are_refused(name):
    function, operands, settings = case_named(name)
    for i, operand in enumerate(operands):
        with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit each other"):
            function(*operands[:i], operand[..., :-1], *operands[i + 1 :], **settings)


@pytest.mark.parametrize("splits", [[0, 5], [1, 4], [0, 3, 2, 4], [0, 9, 4]])
def test_splits_that_do_not_fit_the_items_are_refused(splits):
    layout = tf.RaggedTensor.from_row_splits(tf.ones([4, 3]), splits, validate=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="do not fit each other"):
        densedemo.SequenceSum()([layout])


def test_activations_keep_their_digits_from_tiny_inputs_to_infinite_ones(fused):
    x = np.float32([0, np.inf, *np.logspace(-30, 3, 3000)])
    x = np.concatenate([x, -x])[:, None]
    layer = densedemo.Dense(1, "tanh", kernel_initializer="ones")
    np.testing.assert_allclose(
        layer(np.pad(x, [(0, 0), (0, 7)])), np.tanh(x.astype(float)), rtol=6e-7
    )
    x = np.repeat(x[np.abs(x) < 80][:, None], 3, axis=1)
    gated = densedemo.Dice(epsilon=0)(x)  # With untrained weights, that is x * sigmoid(x).
    np.testing.assert_allclose(gated, x / (1 + np.exp(-x.astype(float))), rtol=6e-6)
    assert fused == ["dense", "normalize"]


@pytest.mark.parametrize(
    ("name", "is_traced"),
    [*((name, False) for name in SMALL), (SMALL[0], True), (SMALL[1], True)],
)
def test_a_penalty_on_gradients_has_the_twins_gradients(fused, name, is_traced):
    function, operands, settings = case_named(name)

    embedding = densedemo.Embedding(densedemo.Table("t", 1))

    def slope_of(*tensors, **settings):
        if is_traced:  # It is then one of our graphs.
            embedding(tf.constant([1]))
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            loss = tf.sin(function(*tensors, **settings))
        return tf.convert_to_tensor(tape.gradient(loss, tensors[0]))

    def traced(*tensors, **settings):
        return tf.function(lambda *given: slope_of(*given, **settings), autograph=False)(*tensors)

    with stock_ops_only():
        expected = results_of(slope_of, operands, settings)
    assert not fused
    assert_close(results_of(traced if is_traced else slope_of, operands, settings), expected)
    assert fused


def test_the_grus_second_gradient_is_that_of_finite_differences():
    """The twin's first gradient is written by hand, so the test above does not vouch for its second."""
    function, operands, settings = case_named("gru-few-True-True")

    def penalty(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            loss = tf.sin(function(*tensors, **settings))
        return tf.reduce_sum(tape.gradient(loss, tensors[0]) ** 2)

    tensors = list(map(tf.constant, operands))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        value = penalty(*tensors)
    for i, gradient in enumerate(tape.gradient(value, tensors)):
        change = 0.003 * tf.sign(tf.convert_to_tensor(gradient))
        before, after = tensors[:i], tensors[i + 1 :]
        low, high = (penalty(*before, tensors[i] + each, *after) for each in (-change, change))
        assert float(high - low) == pytest.approx(
            2 * float(tf.reduce_sum(change * gradient)), rel=5e-3
        )


def test_forward_mode_fails_on_a_fused_op_and_works_on_its_twin():
    layer, x = densedemo.Dense(1, kernel_initializer="ones"), tf.ones([1, 8])
    with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
        with pytest.raises(LookupError, match="DenseDemoDense"):
            layer(x)
        with stock_ops_only():
            output = layer(x)
    assert accumulator.jvp(output).numpy().tolist() == [[8]]


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 3, 8)])
@pytest.mark.parametrize("activation", [None, "relu", "sigmoid", "gelu"])
def test_dense_is_kerass_layer(fused, shape, activation):
    x = np.random.default_rng(0).normal(size=(6, *shape)).astype(np.float32)
    layers = [
        kind(3, activation, bias_initializer="ones")
        for kind in (densedemo.Dense, keras.layers.Dense)
    ]
    for layer in layers:
        layer.build(x.shape)
    layers[1].set_weights(layers[0].get_weights())
    assert_close(*(results_of(layer, [x], {}) for layer in layers))
    assert fused == ["dense"]


def test_dense_is_quantized_as_kerass_is():
    inputs, x = keras.Input((6,)), tf.random.normal([5, 6], seed=0)
    model = keras.Model(inputs, densedemo.mlp(inputs, (8, 4), "top"))
    before = model(x)
    model.quantize("int8")
    assert [layer.kernel.dtype for layer in model.layers[1:]] == ["int8"] * 2
    np.testing.assert_allclose(model(x), before, atol=0.1)


def test_shapes_on_which_an_op_is_slow_take_the_twin(fused):
    history = tf.ragged.constant([[[1.0] * 200]], ragged_rank=1)
    densedemo.TargetAttention((200,))([tf.ones([1, 200]), history])
    densedemo.SequenceGRU(200)([history])
    densedemo.Dice()(tf.ones([4, 1]), training=True)
    assert not {"attention", "gru", "moments", "normalize"} & set(fused)


def test_a_users_own_graphs_stay_free_of_our_ops(fused, here):
    """So they can be compiled and exported, as they could with Keras's layers."""
    inputs = keras.Input((8,))
    hidden = densedemo.mlp(inputs, (8, 2), "top")
    tower = keras.Model(inputs, densedemo.PairwiseDots()([hidden, hidden + 1]))
    x = tf.random.normal([5, 8])
    compiled = tf.function(tower, jit_compile=True)(x)
    tower.export("exported", verbose=False)
    assert not fused and b"DenseDemo" not in (here / "exported/saved_model.pb").read_bytes()
    np.testing.assert_allclose(tower(x), compiled, atol=1e-6)
    assert fused == ["dense"] * 2


@pytest.mark.parametrize("loop", ["Trainer", "fit"])
def test_a_users_model_is_fused_in_training(fused, loop):
    keys = keras.Input((), dtype="int64")
    hidden = densedemo.Embedding(densedemo.Table("t", 8))(keys)
    model = keras.Model(keys, densedemo.mlp(hidden, (8, 3), "top", densedemo.Dice))
    batch = np.arange(4), np.ones((4, 3))
    if loop == "fit":
        model.compile(densedemo.Optimizer(), "mse")
        model.fit(*batch, verbose=0)
    else:
        densedemo.Trainer(model, densedemo.Optimizer(), "mse").train_step(*batch)
    assert fused[-8:] == ["dense", "moments", "pool_moments", "normalize"] * 2
