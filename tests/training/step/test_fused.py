"""The dense weights are stepped in one op, and end where Keras's own optimizer would take them."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from densedemo import Embedding, Optimizer, Table, Trainer
from tests.support import graphs
from tests.support.tiers import case, on_native_kernels

KERAS = {
    "sgd": keras.optimizers.SGD,
    "adagrad": keras.optimizers.Adagrad,
    "rowwise_adagrad": keras.optimizers.Adagrad,
    "lazy_adam": keras.optimizers.Adam,
    "lazy_rmsprop": keras.optimizers.Adam,
}
KEYS, LABELS = np.arange(24).reshape(8, 3) % 7, np.linspace(-1, 1, 8)


def trainer_of(optimizer, layers=2, **options):
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(5, "tanh", **options) for _ in range(layers)]
    first = [keras.Input((3,), dtype="int64"), Embedding(Table("t", 4), "sum")]
    return Trainer(keras.Sequential([*first, *hidden, keras.layers.Dense(1)]), optimizer, "mse")


def dense_weights_after_steps(trainer):
    for _ in range(4):
        trainer.train_step(KEYS, LABELS)
    return np.concatenate([np.ravel(weight) for weight in trainer.model.weights[1:]])


def op_types(trainer):
    return [node.op for node in graphs.nodes(trainer.traced_step(KEYS, LABELS))]


@on_native_kernels
@pytest.mark.parametrize(
    ("rule", "clipnorm"),
    [
        *((rule, None) for rule in KERAS),
        *(case(rule, 0.05, release=rule != "lazy_adam") for rule in KERAS),
    ],
)
def test_the_weights_and_the_saved_state_are_those_of_keras(engine, rule, clipnorm):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.7)
    options = {"weight_decay": 0.3, "global_clipnorm": clipnorm}
    stock = KERAS[rule](rate, weight_decay=0.3)
    ours, theirs = (trainer_of(Optimizer(rule, rate, dense=d, **options)) for d in (None, stock))
    assert "DenseDemoStepDense" in set(op_types(ours)) - set(op_types(theirs))
    np.testing.assert_allclose(*map(dense_weights_after_steps, (ours, theirs)), atol=2e-6)
    state, expected = (trainer.optimizer.state_variables() for trainer in (ours, theirs))
    assert state.keys() == expected.keys()
    for name, variable in state.items():
        np.testing.assert_allclose(variable.numpy(), expected[name].numpy(), atol=2e-6)


@on_native_kernels
def test_the_update_has_no_branch_and_no_op_for_each_layer(engine):
    few, many = (op_types(trainer_of(Optimizer(), layers)) for layers in (1, 9))
    assert few.count("DenseDemoStepDense") == many.count("DenseDemoStepDense") == 1
    assert sum("Assign" in op for op in few) == sum("Assign" in op for op in many)
    assert not {"If", "StatelessIf"} & set(many)


@on_native_kernels
def test_constraints_and_weights_spared_from_decay_still_hold(engine):
    constrained = trainer_of(Optimizer("sgd", 0.1), kernel_constraint="non_neg")
    constrained.train_step(KEYS, LABELS)
    assert np.min(constrained.model.layers[1].kernel) == 0

    stock = keras.optimizers.SGD(0.1, weight_decay=2.0)
    optimizers = [Optimizer("sgd", 0.1, weight_decay=2.0, dense=d) for d in (None, stock)]
    for optimizer in optimizers:
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
    ours, theirs = (dense_weights_after_steps(trainer_of(each)) for each in optimizers)
    np.testing.assert_allclose(ours, theirs, atol=2e-6)


def test_a_tensor_that_was_read_from_a_weight_keeps_its_values(engine):
    trainer = trainer_of(Optimizer("lazy_adam", 0.1))
    kernel = trainer.model.layers[-1].kernel
    read, before = kernel.value.read_value(), kernel.numpy().copy()
    trainer.train_step(KEYS, LABELS)
    np.testing.assert_array_equal(read, before)
    assert (kernel.numpy() != before).all()


@on_native_kernels
@pytest.mark.parametrize(("kind", "listed"), [(tf.Variable, 1), (keras.Variable, 2)])
def test_keras_steps_tensorflows_variables_and_those_listed_twice(engine, kind, listed):
    layer, weight = Embedding(Table("t", 2)), kind(3.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer(np.arange(4))) + weight
    variables = [*layer.trainable_weights, *[weight] * listed]
    Optimizer("sgd", 0.5).apply(tape.gradient(loss, variables), variables)
    assert float(weight.numpy()) == 3 - 0.5 * listed
