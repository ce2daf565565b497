"""Counter-based randomness: every value is a function of its inputs, never of a generator's state.

That is what makes data, shuffles and first rows the same on any worker count. The array functions
use only operators, so they take NumPy and CuPy `uint64` arrays alike.
"""

import hashlib
from typing import Any

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_FEISTEL_ROUNDS = 6


def salt(*parts: object) -> int:
    """An unsigned 64-bit number that names a stream of random values."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def signed(value: int) -> int:
    """The int64 with the same bits as an unsigned 64-bit number."""
    return value - (1 << 64) if value >> 63 else value


def mix(x: Any) -> Any:
    """SplitMix64's finaliser: a bijection on uint64 in which every bit affects every other."""
    x = x ^ (x >> np.uint64(30))
    x *= np.uint64(MIX_1)
    x ^= x >> np.uint64(27)
    x *= np.uint64(MIX_2)
    x ^= x >> np.uint64(31)
    return x


def random_bits(counters: Any, stream: int) -> Any:
    """The values at these positions (uint64) of a stream."""
    return mix(counters * np.uint64(GOLDEN) + np.uint64(stream))


def initial_unit(scale: float, normal: bool) -> float:
    """The step between the values that a row can start with."""
    return scale * 3**0.5 / 2**16 if normal else scale / 2**23


def initial_values(
    keys: np.ndarray, width: int, stream: int, scale: float, normal: bool = False
) -> np.ndarray:
    """The float32 rows that keys start with: uniform in ±scale, or with that standard deviation.

    The bell is a sum of four uniform numbers, which all kernels can match bit for bit.
    """
    rows = random_bits(keys.astype(np.int64).view(np.uint64), stream)
    columns = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(GOLDEN)
    bits = mix(rows[:, None] + columns).view(np.int64)
    units = sum(bits >> i & 0xFFFF for i in range(0, 64, 16)) - 2 * 0xFFFF if normal else bits >> 40
    return np.asarray(units, np.float32) * np.float32(initial_unit(scale, normal))


def permute(indices: np.ndarray, sizes: np.ndarray | int, streams: np.ndarray | int) -> np.ndarray:
    """Where each index goes under its stream's permutation of `range(size)`, in O(1) memory.

    A Feistel network permutes the next power of four; values that land outside go round again.
    """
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
            noise = mix(key + (right * np.uint64(8) + np.uint64(round_)) * np.uint64(GOLDEN))
            left, right = right, left ^ (noise & mask)
        values[todo] = (left << bits) | right
        todo = todo[values[todo] >= limits[todo]]
    return values.astype(np.int64)
