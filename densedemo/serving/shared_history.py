"""DIN's attention and DIEN's second GRU, for many candidates against one history.

They give what the layers would on a history that is repeated for each candidate. But they make no such copy,
and whatever depends on the history alone becomes a part of a matrix. Several users are taken in turn.
"""

from collections.abc import Callable
from itertools import chain

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.layers.recurrent import SequenceGRU
from densedemo.layers.sequences import TargetAttention, score
from densedemo.serving.preprocessing import requiring


def attend(layer: TargetAttention, queries: Tensor, history: tf.RaggedTensor) -> Tensor:
    """Takes a query for each candidate, and a history for each user."""
    (kernel, bias), *further = layer.hidden
    of_q, of_h, of_difference, of_product = tf.split(kernel, 4)
    width, units = of_q.shape
    each = tf.shape(queries, tf.int64)[0] // history.nrows()
    queries = tf.reshape(
        tf.pad(queries, [[0, 0], [0, 1]], constant_values=1), [-1, each, width + 1]
    )

    def for_user(user: Tensor, items: Tensor) -> Tensor:
        # For one item, the first layer is an affine function of the query. Their matrices go side by side.
        slopes = tf.transpose(items)[..., tf.newaxis] * of_product[:, tf.newaxis]
        slopes += (of_q + of_difference)[:, tf.newaxis]
        offsets = tf.matmul(items, of_h - of_difference) + bias
        matrix = tf.reshape(tf.concat([slopes, offsets[tf.newaxis]], 0), [width + 1, -1])
        sums = tf.reshape(tf.matmul(tf.gather(queries, user), matrix), [-1, units])
        scores = score(sums, *chain(*further), tf.reshape(layer.score, [-1]))
        weights = tf.nn.softmax(tf.reshape(scores, [each, tf.shape(items, tf.int64)[0]]))
        return tf.reshape(weights, [-1, 1]) if layer.return_weights else tf.matmul(weights, items)

    outputs = _user_by_user(for_user, history, 1 if layer.return_weights else width)
    if not layer.return_weights:
        return outputs
    return tf.RaggedTensor.from_row_lengths(
        outputs, tf.repeat(history.row_lengths(), each), validate=False
    )


def evolve(layer: SequenceGRU, history: tf.RaggedTensor, attention: tf.RaggedTensor) -> Tensor:
    """Takes a history for each user, and weights for each candidate. Returns each candidate's last state."""
    units, each = layer.units, attention.nrows() // history.nrows()
    fits = tf.equal(
        tf.reshape(attention.row_lengths(), [-1, each]), history.row_lengths()[:, tf.newaxis]
    )
    with requiring(fits, f"layer {layer.name!r} needs a weight for each item of its sequences"):
        bounds = tf.identity(history.row_splits) * each
    # A step's matrix takes the states, as columns above a row of ones. It gives the sums of the update and
    # the reset gate, and then the state's term and the item's in the candidate state.
    recurrent = tf.pad(tf.transpose(layer.recurrent_kernel), [[0, units], [0, 0]])
    ones = tf.ones([1, each])

    def for_user(user: Tensor, items: Tensor) -> Tensor:
        length = tf.shape(items, tf.int64)[0]
        weights = attention.values[bounds[user] : bounds[user + 1]]
        weights = tf.transpose(tf.reshape(weights, [each, length]))
        gates, new = tf.split(tf.matmul(items, layer.kernel) + layer.bias, [2 * units, units], 1)
        terms = tf.concat([gates, tf.zeros_like(new), new], 1)[..., tf.newaxis]

        def step(i: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            matrix = tf.concat([recurrent, tf.gather(terms, i)], 1)
            update, reset, of_state, of_item = tf.split(
                tf.matmul(matrix, tf.concat([states, ones], 0)), 4
            )
            change = tf.tanh(of_item + tf.sigmoid(reset) * of_state) - states
            return i + 1, states + tf.gather(weights, i) * tf.sigmoid(update) * change

        start = tf.constant(0, tf.int64), tf.zeros([units, each])
        shapes = tf.TensorShape([]), tf.TensorShape([units, None])
        return tf.transpose(tf.while_loop(lambda i, _: i < length, step, start, shapes, 1)[1])

    return _user_by_user(for_user, history, units)


def _user_by_user(
    function: Callable[[Tensor, Tensor], Tensor], history: tf.RaggedTensor, width: int
) -> Tensor:
    """Returns the rows that the function gives for each user's number and items, one after another."""
    users, splits = tf.cast(history.nrows(), tf.int32), history.row_splits
    results = tf.TensorArray(tf.float32, users, element_shape=[None, width], infer_shape=False)

    def take(user: Tensor, results: tf.TensorArray) -> tuple[Tensor, tf.TensorArray]:
        return user + 1, results.write(
            user, function(user, history.values[splits[user] : splits[user + 1]])
        )

    _, results = tf.while_loop(
        lambda user, _: user < users, take, (0, results), parallel_iterations=1
    )
    return tf.ensure_shape(results.concat(), [None, width])
