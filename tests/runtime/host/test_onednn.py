"""Batches of ever new shapes must not fill the memory through oneDNN's cache."""

import numpy as np
import pytest

import densedemo
from densedemo.runtime.host import machine, onednn
from tests.support import internals


@pytest.fixture
def predict_sizes(cluster):
    """For a dense model, with attention if samples are sequences: its last output on these sizes."""
    import keras

    if not onednn._is_on():
        pytest.skip("oneDNN is not in use")
    internals.use_engine("native")
    keras.config.set_dtype_policy("float32")

    def for_inputs(*shape):
        hidden = inputs = keras.Input(shape)
        if len(shape) > 1:
            hidden = keras.layers.Attention()([hidden, hidden])
        for _ in range(4):
            hidden = keras.layers.Dense(128, "relu")(hidden)
        trainer = densedemo.Trainer(keras.Model(inputs, hidden))
        x = np.random.default_rng(0).random((400, *shape), np.float32)

        def predict(sizes):
            for output, _, _ in trainer.predict(x[:size] for size in sizes):
                last = output
            return last

        return predict

    return for_inputs


def test_memory_stays_flat_and_the_answer_stays(predict_sizes, capsys):
    import tensorflow as tf

    predict = predict_sizes(128)
    fused = predict([100])
    predict(range(100, 140))
    before = machine.rss_mb()
    predict(range(140, 300))
    assert machine.rss_mb() - before < 50  # a fused layer keeps half a megabyte for each size
    np.testing.assert_allclose(predict([100]), fused, rtol=1e-4, atol=1e-5)
    assert tf.config.optimizer.get_experimental_options().get("remapping") is None
    assert "WARNING" not in capsys.readouterr().err


def test_batched_products_get_one_warning_with_the_cure(predict_sizes, capsys):
    predict = predict_sizes(2, 4)
    predict([*range(1, 33), *range(1, 33)])
    assert "WARNING" not in capsys.readouterr().err
    predict(range(33, 37))
    assert capsys.readouterr().err.count("TF_ENABLE_ONEDNN_OPTS=0") == 1


@pytest.mark.parametrize(("users", "in_a_server"), [({}, "0"), ({onednn._VARIABLE: "1"}, "1")])
def test_a_server_that_training_has_started_follows_the_user_alone(monkeypatch, users, in_a_server):
    monkeypatch.setattr("os.environ", environment := dict(users))
    onednn.choose()
    onednn.keep_off()
    assert environment[onednn._VARIABLE] == in_a_server
