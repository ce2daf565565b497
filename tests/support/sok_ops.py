"""Stock TensorFlow in the place of the two CUDA ops that SOK's dense lookup calls."""

import tensorflow as tf


def dist_select(indices, num_splits):
    """The indices grouped by owner, where each came from, and how many each owner gets."""
    owners = tf.cast(indices % num_splits, tf.int32)
    order = tf.argsort(owners, stable=True)
    return tf.gather(indices, order), order, tf.math.bincount(owners, minlength=num_splits)


def reorder(vectors, order):
    return tf.scatter_nd(order[:, tf.newaxis], vectors, tf.shape(vectors))
