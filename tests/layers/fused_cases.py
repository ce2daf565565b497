"""Seeded calls of every fusable function: each gives its operands as arrays, and its settings."""

from itertools import pairwise

import numpy as np
import tensorflow as tf

from densedemo.layers import (
    auxiliary,
    dense,
    dropout,
    interaction,
    normalization,
    pointwise,
    recurrent,
    sampled_softmax,
    self_attention,
    sequences,
)
from densedemo.training import objective

# Lengths of a batch's samples: no sample, no item, some empty, one past a block, and enough
# for several threads.
LENGTHS = {
    "none": [],
    "empty": [0, 0],
    "few": [0, 1, 7, 0, 2, 13, 1, 0],
    "long": [3, 230, 0],
    "many": np.random.default_rng(0).integers(0, 14, 1200).tolist(),
}
# The items' width, and the units of each layer. Some fill their registers, and some end inside one.
SIZES = {"few": (5, 3), "long": (16, 32, 16), "many": (37, 21, 9, 4)}


class Draws:
    def __init__(self, batch="few"):
        self.random = np.random.default_rng(1)
        lengths = np.array(LENGTHS[batch], np.int64)
        self.samples, self.items = len(lengths), int(lengths.sum())
        self.layout = tf.RaggedTensor.from_row_lengths(tf.zeros([self.items]), lengths)
        self.width, *self.units = SIZES.get(batch, SIZES["few"])

    def __call__(self, *shape):
        return self.random.normal(size=shape).astype(np.float32)

    def kernel(self, inputs, units):
        return self(inputs, units) / np.float32(inputs**0.5)

    def integers(self, high, *shape):
        return tf.constant(self.random.integers(-high, high, shape), tf.int64)

    def scorer(self):
        layers = [(self.kernel(*pair), self(pair[1])) for pair in pairwise(self.units)]
        return [*(weight for layer in layers for weight in layer), self(self.units[-1])]


def dense_layer(rows, inputs, units, activation, has_bias=True):
    draw = Draws()
    operands = [draw(rows, inputs), draw.kernel(inputs, units), draw(units)]
    return dense.dense, operands[: 2 + has_bias], {"activation": activation}


def attention(batch, pools):
    draw = Draws(batch)
    width, units = draw.width, draw.units[0]
    operands = [draw(draw.items, width), draw(draw.samples, width), draw(draw.samples, units)]
    operands += [draw.kernel(width, units), draw.kernel(width, units), *draw.scorer()]
    return sequences._attend, operands, {"layout": draw.layout, "pools": pools}


def gru(batch, returns_all, attends):
    draw = Draws(batch)
    width, units = draw.width, draw.units[0]
    operands = [draw(draw.items, width), draw.kernel(width, 3 * units), draw(3 * units)]
    operands += [draw.kernel(units, 3 * units), *[np.sin(draw(draw.items, 1)) ** 2] * attends]
    return recurrent._gru, operands, {"layout": draw.layout, "returns_all": returns_all}


def next_item_loss(batch):
    draw = Draws(batch)
    states, width, units = draw.width + 3, draw.width, draw.units[0]
    operands = [draw(draw.items, columns) for columns in (states, width, width)]
    operands += [draw(1), draw.kernel(states, units), draw.kernel(width, units), draw(units)]
    return auxiliary._next_item_losses, [*operands, *draw.scorer()], {"layout": draw.layout}


def sum_items(batch):
    draw = Draws(batch)
    return sequences.sum_by_sample, [draw(draw.items, draw.width)], {"layout": draw.layout}


def join_items(*rows):
    draw = Draws()
    return sequences._side_by_side, [draw(count, 3 + 7 * i) for i, count in enumerate(rows)], {}


def moments(rows, width, mean=0):
    return normalization._moments, [mean + Draws()(rows, width)], {}


def pool_moments(*counts):
    by_worker = Draws()(len(counts), 3, 11) ** 2 * np.float32(counts)[:, None, None]
    by_worker[:, 0] = np.float32(counts)[:, None]
    return normalization._pooled, [by_worker], {}


def normalize(shape, is_dice):
    draw, width = Draws(), shape[-1]
    weights = [draw(width) for _ in range(2 + is_dice)]
    operands = [3 * draw(*shape), draw(2, width) ** 2, *weights]
    return normalization._normalized, operands, {"epsilon": 1e-2}


def factorization(*shape):
    return interaction._sum_of_pairs, [Draws()(*shape)], {}


def log_loss(rows):
    logits = np.append(5 * Draws()(rows), np.float32([-200, 200, 30]))[:, None]
    return objective._log_loss, [logits, np.resize(np.float32([1, 0, 0.3]), logits.shape)], {}


def drop(*shape):
    draw = Draws()
    settings = {"seeds": draw.integers(2**62, *shape[:-1]), "rate": 0.3}
    return dropout.dropped, [draw(*shape)], settings


def silu(*shape):
    return pointwise.silu, [9 * Draws()(*shape)], {}


def normalize_rows(shape, centres):
    return pointwise._normalized, [2 + Draws()(*shape)], {"centres": centres}


def softmax_attention(batch, heads, rate):
    draw = Draws(batch)
    operands = [draw(draw.items, heads * draw.width) for _ in range(3)]
    seeds = draw.integers(2**62, draw.items, heads) if rate else None
    settings = {"layout": draw.layout, "heads": heads, "rate": rate, "seeds": seeds}
    return self_attention.softmax_attention, operands, settings


def hstu_attention(batch, heads, has_times):
    """Some distances are past the 9 that have a bias. The times are of all sizes, and in no order."""
    draw = Draws(batch)
    operands = [draw(draw.items, heads * draw.width) for _ in range(3)]
    operands += [draw(9), *[draw(self_attention.TIME_BUCKETS)] * has_times]
    shifts = draw.random.integers(0, 62, draw.items)
    times = draw.integers(2**61, draw.items) // 2**shifts if has_times else None
    settings = {"layout": draw.layout, "heads": heads, "times": times}
    return self_attention.hstu_attention, operands, settings


def sampled_losses(positions, width, pool, count):
    """So few keys make many negatives copies of the positive."""
    draw = Draws()
    operands = [draw(positions, columns) for columns in (width, width, 1)]
    settings = {"seeds": draw.integers(2**62, positions), "count": count}
    settings |= {"keys": draw.integers(2, positions), "pool": draw.integers(2, pool)}
    return sampled_softmax._picked, [*operands, draw(pool, width), draw(pool, 1)], settings


CALLS = [
    *((dense_layer, *size, "relu") for size in [(0, 8, 2), (1, 8, 1), (70, 9, 1), (7, 13, 5)]),
    (dense_layer, 530, 300, 530, "relu"),
    (dense_layer, 101, 64, 128, "tanh"),
    # With these, some numbers of threads leave one row to a tile, and others do not.
    *(
        (dense_layer, *size, "linear", False)
        for size in [(2017, 256, 1), (2017, 256, 2), (481, 1024, 8), (4096, 193, 4)]
    ),
    *((attention, batch, pools) for batch in LENGTHS for pools in (True, False)),
    *((gru, batch, is_first, not is_first) for batch in LENGTHS for is_first in (True, False)),
    (gru, "few", True, True),
    (gru, "few", False, False),
    *((function, batch) for function in (next_item_loss, sum_items) for batch in LENGTHS),
    *(
        (join_items, *rows)
        for rows in [(0, 0), (0, 4), (600, 600), (9000, 9000, 9000), (70, 3, 90)]
    ),
    *((moments, *shape) for shape in [(0, 3), (1, 16), (9, 4), (2700, 101, 100)]),
    *((pool_moments, *counts) for counts in [(0, 0), (9,), (3, 2), (3, 0, 500)]),
    *(
        (normalize, s, is_dice)
        for s in [(0, 3), (5, 4, 16), (700, 21), (1400, 101)]
        for is_dice in (False, True)
    ),
    *((factorization, *shape) for shape in [(0, 2, 3), (3, 1, 4), (600, 7, 19), (2100, 7, 19)]),
    (log_loss, 40),
    *(
        (each, *shape)
        for each in (drop, silu)
        for shape in [(0, 3), (5, 4, 16), (9, 5), (2700, 50)]
    ),
    *(
        (normalize_rows, shape, centres)
        for shape in [(0, 3), (9, 5), (2700, 50)]
        for centres in (False, True)
    ),
    *((softmax_attention, batch, *form) for batch in LENGTHS for form in [(1, 0), (2, 0.3)]),
    *((hstu_attention, batch, *form) for batch in LENGTHS for form in [(1, True), (2, False)]),
    *(
        (sampled_losses, *size)
        for size in [(0, 3, 1, 2), (9, 5, 1, 1), (30, 19, 7, 19), (2700, 50, 99, 32)]
    ),
    (sampled_losses, 40, 77, 300, 5),
]
CASES = {"-".join([call[0].__name__, *map(str, call[1:])]): call for call in CALLS}


def case_named(name):
    """Returns the function, its operands and its settings."""
    make, *arguments = CASES[name]
    return make(*arguments)


def results_of(function, operands, settings):
    """Returns the output, and each operand's gradient under a seeded upstream one."""
    tensors = list(map(tf.constant, operands))
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        output = function(*tensors, **settings)
    upstream = tf.constant(Draws()(*output.shape))
    gradients = tape.gradient(output, tensors, upstream, tf.UnconnectedGradients.ZERO)
    return [tf.convert_to_tensor(each).numpy() for each in (output, *gradients)]


def assert_close(ours, theirs, what=""):
    """Sums are rounded in another order, so the slack follows the largest of an array's numbers."""
    for i, (got, expected) in enumerate(zip(ours, theirs, strict=True)):
        assert got.shape == expected.shape, (what, i)
        slack = 3e-5 * np.abs(expected).max(initial=0.1)
        np.testing.assert_allclose(got, expected, 0, slack, err_msg=f"result {i} of {what}")
