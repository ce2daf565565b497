"""`PairwiseDots`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import densedemo


@pytest.mark.parametrize(("count", "width"), [(2, 1), (5, 16), (27, 64), (4, 83), (7, 141), (6, 4)])
def test_pairwise_dots_and_their_gradient(engine, count, width):
    random = np.random.default_rng(0)
    x = random.normal(size=(count, 300, width)).astype(np.float32)
    pairs = [(i, j) for i in range(count) for j in range(i)]
    slopes, vectors = (
        random.normal(size=(300, len(pairs))).astype(np.float32),
        list(map(tf.constant, x)),
    )
    with tf.GradientTape() as tape:
        tape.watch(vectors)
        dots = densedemo.PairwiseDots()(vectors)
    expected = np.zeros(x.shape)
    for column, (i, j) in enumerate(pairs):
        np.testing.assert_allclose(dots.numpy()[:, column], (x[i] * x[j]).sum(axis=1), atol=1e-4)
        expected[[i, j]] += slopes[:, column, None] * x[[j, i]]
    np.testing.assert_allclose(
        tape.gradient(dots, vectors, tf.constant(slopes)), expected, atol=1e-4
    )


def test_a_lone_tensor_is_not_taken_for_a_list_of_its_samples(engine):
    x, (i, j) = (
        np.random.default_rng(0).normal(size=(8, 5, 4)).astype("float32"),
        np.tril_indices(5, -1),
    )
    model = keras.Sequential([keras.Input((5, 4)), densedemo.PairwiseDots()])
    for dots in (densedemo.PairwiseDots()(x), model(x)):
        np.testing.assert_allclose(dots, np.einsum("spw,spw->sp", x[:, i], x[:, j]), atol=1e-5)
    with pytest.raises(densedemo.DenseDemoError, match="as many samples"):
        densedemo.PairwiseDots()([x, x[:3]])
