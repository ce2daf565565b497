"""Telling means and sums over the samples from terms that depend on how a batch is divided."""

import warnings

import keras
import pytest
import tensorflow as tf

from densedemo.embedding.step import probe


def probed(reduce):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Identity()])
    return probe.are_sums(model, tf.zeros([5, 3]), lambda x, _: [reduce(model(x))], ["it"])


def test_a_mean_and_a_sum_are_told_apart_without_a_word(cluster):
    with warnings.catch_warnings(action="error"):
        assert probed(tf.reduce_mean) + probed(tf.reduce_sum) == [False, True]


@pytest.mark.parametrize(
    "reduce",
    [tf.reduce_max, tf.norm, lambda x: tf.math.reduce_variance(x, axis=0), tf.zeros_like],
)
def test_any_other_term_is_warned_of(cluster, reduce):
    with pytest.warns(UserWarning, match="may depend on the number of workers"):
        probed(reduce)
