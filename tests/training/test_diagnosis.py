"""A step that is not finite says where that began."""

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from tests.support.tiers import on_native_kernels

pytestmark = on_native_kernels


@pytest.fixture
def trainer(engine):
    import keras
    import tensorflow as tf

    x = {
        "ids": keras.Input((), dtype="int64"),
        "price": keras.Input((1,)),
        "picture": keras.Input((3,)),
    }
    vectors = densedemo.Embedding(densedemo.Table("items", 2))(x["ids"])
    joined = keras.layers.Concatenate()([vectors, x["price"], x["picture"]])
    hidden = keras.layers.BatchNormalization(name="dense")(
        keras.layers.Dense(2, name="dense_1")(joined)
    )
    # Its infinity does no harm, and must not be blamed.
    masked = keras.layers.Lambda(lambda h: tf.nn.softmax(h + tf.constant([0, -np.inf])) + h, (2,))(
        hidden
    )
    length = keras.layers.Lambda(
        lambda v: tf.sqrt(tf.reduce_sum(v[0] ** 2 * v[1], 1, True)), (1,), name="length"
    )
    time = keras.layers.Dense(1, name="time")(masked) + length([vectors, x["price"]])
    model = keras.Model(x, {"click": densedemo.Dense(1, name="click")(masked), "time": time})
    losses = {"click": keras.losses.BinaryCrossentropy(from_logits=True), "time": "mse"}
    return densedemo.Trainer(model, densedemo.Optimizer("sgd"), losses)


def batch(**changes):
    random = np.random.default_rng(0)
    x = {"ids": np.arange(4), "price": np.ones((4, 1), "f"), "picture": random.random((4, 3), "f")}
    y, weights = {"click": np.ones(4, "f"), "time": np.ones(4, "f")}, np.ones(4, "f")
    for name, value in changes.items():
        (x | y | {"weights": weights})[name].reshape(4, -1)[2, -1] = value
    return x, y, weights


def test_each_origin_is_named_and_nothing_changes(trainer):
    trainer.train_step(*batch())
    before, names = (
        [w.numpy() for w in trainer.model.weights[1:]],
        [layer.name for layer in trainer.model.layers],
    )

    def origin(*arguments):
        with pytest.raises(DenseDemoError, match="not finite at step 1") as error:
            trainer.train_step(*arguments)
        return str(error.value).partition("It began in ")[2]

    assert origin(*batch(ids=99, click=np.nan)) == "label 'click', with nan."
    assert sum(trainer.learner.context.engine.store.row_counts(*trainer.learner.tables)) == 4
    assert (
        origin(*batch(picture=np.nan)) == "feature 'picture' (column 2, counted from 0), with nan."
    )
    assert origin(*batch(click=np.inf)) == "label 'click', with inf."
    assert origin(*batch(weights=np.nan)) == "the sample weights, with nan."
    assert origin(*batch(price=-1)) == "layer 'length'."
    assert origin(*batch(price=0)) == "the gradient of layer 'length'."
    assert (
        origin(*batch(time=1e30))
        == "the loss of label 'time', after a value of size 1e+30 in label 'time'."
    )
    assert [layer.name for layer in trainer.model.layers] == names
    np.testing.assert_equal([w.numpy() for w in trainer.model.weights[1:]], before)
    kernel = trainer.model.get_layer("dense_1").kernel
    kernel.assign(np.full(kernel.shape, 3e38, "f"))
    assert (
        origin(*batch())
        == "layer 'dense_1', after a value of size 3e+38 in the weights of layer 'dense_1'."
    )
    kernel.assign(np.full(kernel.shape, np.nan, "f"))
    assert origin(*batch()) == "the weights of layer 'dense_1', with nan."


def test_a_subclassed_model_under_a_runners_kind_of_loop(engine):
    import keras

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = densedemo.Embedding(densedemo.Table("items", 2))
            self.tower = keras.Sequential(
                [keras.layers.Dense(2), keras.layers.Activation("exponential", name="grow")]
            )

        def call(self, x):
            return keras.ops.sum(self.tower(self.embedding(x[0]) + x[1]) + self.tower(-x[1]), 1)

    trainer = densedemo.Trainer(Model(), densedemo.Optimizer("sgd"), "mse")
    data = [((np.arange(2), np.full((2, 2), size, "f")), np.ones(2, "f")) for size in (0, 1e9)]
    with pytest.raises(
        DenseDemoError, match=r"step 1.* in layer 'grow', after .* 1e\+09 in feature number 2"
    ):
        list(trainer.train(data))
