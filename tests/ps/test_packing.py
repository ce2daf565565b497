"""Batches on their way from the chief to a worker."""

import msgspec
import numpy as np


def test_a_batch_of_any_structure_arrives_as_it_left(cluster):
    import tensorflow as tf

    from densedemo.ps import packing
    from densedemo.ps.cluster.encoding import decode, encode

    x = {
        "nested": tf.ragged.constant([[[1, 2], []], [[3]]], tf.int64),
        "sparse": tf.SparseTensor([[0, 1]], [2.5], [2, 3]),
        "others": [tf.constant([b"a", b""]), tf.constant([1.5, 3], tf.bfloat16), tf.constant(True)],
    }
    batch = (x, tf.zeros([0, 2]), None)
    message = decode(encode(packing.pack(batch)))
    arrived = packing.unpack(msgspec.convert(message, packing.PackedBatch))
    tf.nest.assert_same_structure(arrived, batch, expand_composites=True)
    parts = (tf.nest.flatten(each, expand_composites=True)[:-1] for each in (arrived, batch))
    for got, sent in zip(*parts, strict=True):
        assert got.dtype == sent.dtype
        np.testing.assert_array_equal(got.numpy(), sent.numpy())
    assert arrived[2] is None
