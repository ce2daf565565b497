"""FarmHash's Fingerprint64 of many short texts at once, in NumPy.

The library hashes one Python object at a call, which costs ten times the hash itself and holds the lock
of the interpreter. It still serves the lengths that ids seldom have, and is the reference in the tests.
"""

from collections.abc import Callable

import farmhash
import numpy as np
import pyarrow as pa

from densedemo.arrays import Array

_K1, _K2 = map(np.uint64, (0xB492B66FBE98F273, 0x9AE16A3B2F90404F))
_AT_ONCE = 1 << 14  # so that the intermediate arrays stay in the cache

# It takes an offset from each text's start, or from its end if that is negative, and gives the word there.
_Word = Callable[[int], Array]


def of_texts(texts: pa.Array) -> Array:
    """Returns the int64 fingerprint of each string."""
    if not len(texts):
        return np.zeros(0, np.int64)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    return _of_ranges(np.frombuffer(data or b"", np.uint8), bounds.astype(np.intp))


def of_rows(rows: Array) -> Array:
    """Returns the fingerprint of the little-endian bytes of each row of int64, as `tf.fingerprint` does."""
    data = np.ascontiguousarray(rows, "<i8").view(np.uint8).ravel()
    return _of_ranges(data, np.arange(len(rows) + 1) * (8 * rows.shape[1]))


def _of_ranges(data: Array, bounds: Array) -> Array:
    hashes = np.empty(len(bounds) - 1, np.uint64)
    for first in range(0, len(hashes), _AT_ONCE):
        some = bounds[first : first + _AT_ONCE + 1]
        out, starts, ends = hashes[first : first + _AT_ONCE], some[:-1], some[1:]
        cases = np.searchsorted(_SHORTEST, ends - starts, "right") - 1
        for case in np.flatnonzero(np.bincount(cases)):
            rows = np.flatnonzero(cases == case)
            out[rows] = _hash(data, starts[rows], ends[rows], *_CASES[case][1:])
    return hashes.view(np.int64)


def _hash(
    data: Array, starts: Array, ends: Array, size: int, mix: Callable[..., Array] | None
) -> Array:
    if not mix:
        texts = (data[start:end].tobytes() for start, end in zip(starts, ends, strict=True))
        return np.fromiter(map(farmhash.Fingerprint64, texts), np.uint64)
    # A word begins at each byte.
    words: Array = np.ndarray(len(data) - size + 1, f"<u{size}", data, strides=(1,))

    def word(offset: int) -> Array:
        return words[(starts if offset >= 0 else ends) + offset].astype(np.uint64, copy=False)

    lengths = (ends - starts).astype(np.uint64)
    return mix(word, lengths, _K2 + lengths + lengths)


def _from_4(word: _Word, lengths: Array, factor: Array) -> Array:
    return _fold(lengths + (word(0) << np.uint64(3)), word(-4), factor)


def _from_8(word: _Word, _: Array, factor: Array) -> Array:
    head, tail = word(0) + _K2, word(-8)
    return _fold(_rotate(tail, 37) * factor + head, (_rotate(head, 25) + tail) * factor, factor)


def _from_17(word: _Word, _: Array, factor: Array) -> Array:
    halves = _round(word(0) * _K1, word(8), word(-8) * factor, word(-16) * _K2, _K2)
    return _fold(*halves, factor)


def _from_33(word: _Word, _: Array, factor: Array) -> Array:
    head = word(0) * _K2
    low, high = _round(head, word(8), word(-8) * factor, word(-16) * _K2, _K2)
    tails = (low + word(-32)) * factor, (_fold(low, high, factor) + word(-24)) * factor
    return _fold(*_round(word(16) * factor, word(24), *tails, head), factor)


def _round(a: Array, b: Array, c: Array, d: Array, added: Array | np.uint64) -> tuple[Array, Array]:
    """Mixes four words into two."""
    return _rotate(a + b, 43) + _rotate(c, 30) + d, a + _rotate(b + added, 18) + c


def _fold(low: Array, high: Array, factor: Array) -> Array:
    """Mixes two words into one."""
    for _ in range(2):
        low = (high ^ low) * factor
        low ^= low >> np.uint64(47)
    return low * factor


def _rotate(words: Array, bits: int) -> Array:
    return (words >> np.uint64(bits)) | (words << np.uint64(64 - bits))


# From each length on: the bytes of a word, and the function that mixes the words.
_CASES = (
    (0, 1, None),
    (4, 4, _from_4),
    (8, 8, _from_8),
    (17, 8, _from_17),
    (33, 8, _from_33),
    (65, 1, None),
)
_SHORTEST = tuple(case[0] for case in _CASES)
