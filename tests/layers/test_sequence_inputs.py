"""What the sequence layers and the normalisations make of unusual inputs."""

import numpy as np
import pytest
import tensorflow as tf

import densedemo


def sequences(lengths, width=4):
    values = tf.random.stateless_normal([sum(lengths), width], [width, 0])
    return tf.RaggedTensor.from_row_lengths(values, lengths)


@pytest.mark.parametrize("other", [[1, 3], [3, 2], [2, 1]])
def test_inputs_that_go_item_by_item_must_have_the_same_lengths(engine, other):
    first = sequences([3, 1])
    with pytest.raises(densedemo.DenseDemoError, match="different lengths"):
        densedemo.SequenceGRU(3)([first, sequences(other, 1)])
    with pytest.raises(densedemo.DenseDemoError, match="different lengths"):
        densedemo.NextItemLoss((3,))([first, first, sequences(other)], training=True)


def test_padded_attention_takes_the_mask_of_its_sequences(engine):
    items, attention = sequences([1, 3]), sequences([1, 3], 1)
    layer, mask = densedemo.SequenceGRU(3, return_sequences=False), tf.sequence_mask([1, 3])
    padded = layer([items.to_tensor(), attention.to_tensor(9.0)], mask=[mask, None])
    np.testing.assert_array_equal(padded, layer([items, attention]))


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda: densedemo.TargetAttention(()), "at least one unit"),
        (lambda: densedemo.TargetAttention((4, 0)), "at least one unit"),
        (lambda: densedemo.NextItemLoss((0,)), "at least one unit"),
        (lambda: densedemo.SequenceGRU(0), "at least one unit"),
        (lambda: densedemo.SequenceGRU(4)([sequences([2])] * 2), "one weight for each"),
        (lambda: densedemo.FactorizationMachine()([tf.ones([2, 3])] * 3), "one tensor"),
    ],
)
def test_mistakes_are_named(cluster, call, phrase):
    with pytest.raises(densedemo.DenseDemoError, match=phrase):
        call()


@pytest.mark.parametrize("dtype", ["float16", "float64", "mixed_bfloat16"])
def test_dice_takes_any_dtype_policy(engine, dtype):
    rows = sequences([9]).values
    expected, layer = densedemo.Dice()(rows, training=True), densedemo.Dice(dtype=dtype)
    np.testing.assert_allclose(tf.cast(layer(rows, training=True), "float32"), expected, atol=0.02)
    np.testing.assert_allclose(layer.moving_mean.numpy(), np.mean(rows, axis=0), atol=0.01)
