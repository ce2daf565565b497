"""Counter-based randomness: every value is a function of its inputs, never of a generator's state.

That is what makes data, shuffles and first rows the same on any worker count. The array functions
use only operators, so they take NumPy and CuPy `uint64` arrays alike.
"""

import functools
import hashlib

import numpy as np

from densedemo.arrays import Array

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_FEISTEL_ROUNDS = 6
_LARGEST_TABULATED_SIZE = 2**30  # the tables of its rounds take 1.5 MB


def salt(*parts: object) -> int:
    """Returns an unsigned 64-bit number that names a stream of random values."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def signed(value: int) -> int:
    """Returns the int64 with the same bits as an unsigned 64-bit number."""
    return value - (1 << 64) if value >> 63 else value


def mix(x: Array) -> Array:
    """Applies SplitMix64's finaliser: a bijection on uint64 in which every bit affects every other."""
    x = x ^ (x >> np.uint64(30))
    x *= np.uint64(MIX_1)
    x ^= x >> np.uint64(27)
    x *= np.uint64(MIX_2)
    x ^= x >> np.uint64(31)
    return x


def unmix(x: Array) -> Array:
    """Returns the numbers that `mix` has turned into these."""
    for shift, factor in ((31, MIX_2), (27, MIX_1), (30, 1)):
        x = (x ^ (x >> np.uint64(shift)) ^ (x >> np.uint64(2 * shift))) * np.uint64(
            pow(factor, -1, 2**64)
        )
    return x


def random_bits(counters: Array, stream: int) -> Array:
    """Returns the values at these positions (uint64) of a stream."""
    return mix(counters * np.uint64(GOLDEN) + np.uint64(stream))


def initial_unit(scale: float, normal: bool) -> float:
    """Returns the step between the values that a row can start with."""
    return scale * 3**0.5 / 2**16 if normal else scale / 2**23


def initial_values(
    keys: Array, width: int, stream: int, scale: float, normal: bool = False
) -> Array:
    """Returns the float32 rows that keys start with: uniform in ±scale, or with that standard
    deviation.

    A normal value is a sum of four uniform ones, which all kernels can match bit for bit.
    """
    rows = random_bits(keys.astype(np.int64).view(np.uint64), stream)
    columns = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    bits = mix(rows[:, None] + columns).view(np.int64)
    units = sum(bits >> i & 0xFFFF for i in range(0, 64, 16)) - 2 * 0xFFFF if normal else bits >> 40
    return np.asarray(units, np.float32) * np.float32(initial_unit(scale, normal))


def permute(indices: Array, sizes: Array | int, streams: Array | int) -> Array:
    """Returns where each index goes under its stream's permutation of `range(size)`, in O(1) memory.

    A Feistel network permutes the next power of four, and values that land outside go round again.
    """
    if isinstance(sizes, int) and isinstance(streams, int) and sizes <= _LARGEST_TABULATED_SIZE:
        return _permute_by_tables(indices, sizes, streams)
    values = indices.astype(np.uint64)
    limits = np.broadcast_to(np.asarray(sizes, np.uint64), values.shape)
    keys = np.broadcast_to(np.asarray(streams, np.uint64), values.shape)
    half_bits = ((np.frexp(np.maximum(limits, 2) - 1.0)[1] + 1) // 2).astype(np.uint64)
    todo = np.arange(len(values))
    while len(todo):
        bits, key = half_bits[todo], keys[todo]
        mask = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[todo] >> bits, values[todo] & mask
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (_round_noise(right, round_, key) & mask)
        values[todo] = (left << bits) | right
        todo = todo[values[todo] >= limits[todo]]
    return values.astype(np.int64)


def _round_noise(halves: Array, round_: int, key: Array | np.uint64) -> Array:
    return mix(key + (halves * np.uint64(8) + np.uint64(round_)) * np.uint64(GOLDEN))


def _permute_by_tables(indices: Array, size: int, stream: int) -> Array:
    """Returns the same as `permute` several times faster, by looking each round's noise up."""
    bits = ((max(size, 2) - 1).bit_length() + 1) // 2
    tables = _round_tables(bits, stream)
    values = indices.astype(np.int64)
    todo = np.arange(len(values))
    while len(todo):
        left, right = values[todo] >> bits, values[todo] & (2**bits - 1)
        for table in tables:
            left, right = right, left ^ table[right]
        values[todo] = (left << bits) | right
        todo = todo[values[todo] >= size]
    return values


@functools.lru_cache(maxsize=16)
def _round_tables(bits: int, stream: int) -> list[Array]:
    halves, mask = np.arange(2**bits, dtype=np.uint64), np.uint64(2**bits - 1)
    noises = (_round_noise(halves, round_, np.uint64(stream)) for round_ in range(_FEISTEL_ROUNDS))
    return [(noise & mask).astype(np.int64) for noise in noises]
