"""Random numbers that follow a layer's seed, its count of draws, and a place in the global batch."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.hashing import GOLDEN, signed
from densedemo.kernels.portable.shard import mix
from densedemo.layers.collectives import first_row


def next_bits(generator: keras.random.SeedGenerator) -> Tensor:
    """Counts a draw, and returns its random int64."""
    seed, draw = tf.unstack(tf.cast(generator.next(), tf.int64))
    return mix(seed * 2**32 + draw)


def along_axis(bits: Tensor, size: Tensor | int, start: Tensor | int = 0) -> Tensor:
    """Returns `size` random int64s for each of `bits`, along a new last axis that counts from `start`."""
    places = tf.cast(tf.range(size), tf.int64) + (start + 1)
    return mix(bits[..., tf.newaxis] + places * signed(GOLDEN))


def for_batch(bits: Tensor, shape: Sequence[Tensor | int]) -> Tensor:
    """Returns random int64s for this worker's rows of the global batch. It is a collective.

    Each axis is hashed by itself, so padding a sequence further changes no earlier position's numbers.
    """
    bits = along_axis(bits, shape[0], first_row(shape[0]))
    for size in shape[1:]:
        bits = along_axis(bits, size)
    return bits


def column_bits(seeds: Tensor, columns: Tensor | int) -> Tensor:
    """Returns so many random uint32s for each seed, along a new last axis.

    The hash is MurmurHash3's finaliser, which the fused ops can compute in whole registers.
    """

    def word(number: int) -> Tensor:
        return tf.constant(number, tf.uint32)

    bits = tf.cast(tf.range(columns), tf.uint32) * word(0x9E3779B9)
    bits += tf.cast(seeds, tf.uint32)[..., tf.newaxis]
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = tf.bitwise.bitwise_xor(bits, tf.bitwise.right_shift(bits, word(shift))) * word(
            factor
        )
    return bits


def below(bits: Tensor, count: Tensor | int) -> Tensor:
    """Turns random int64s into whole numbers from 0 to `count - 1`."""
    return tf.bitwise.bitwise_and(bits, 2**63 - 1) % count
