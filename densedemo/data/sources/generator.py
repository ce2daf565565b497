"""Generates synthetic samples whose labels a model can learn.

`make gpu-check` imports this module where only NumPy is installed.
"""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType

import numpy as np

from densedemo.arrays import Array
from densedemo.data.samples import Bags, Samples, slices
from densedemo.data.schema import Provenance, Schema, history_schema
from densedemo.errors import DenseDemoError
from densedemo.hashing import random_bits, salt

_ZIPF_EXPONENT = 1.1
_ZIPF_EXACT_RANKS = 4096  # beyond these, ranks within 1% of each other are equally likely
_LOGIT_SPREAD = 3.0  # standard deviation of the true logits: the best possible AUC is about 0.92
_CALIBRATION_SAMPLES = 2048
_NOISE_BITS = 12
_CHUNK_KEYS = {"cpu": 1 << 15, "gpu": 1 << 23}  # what stays in a CPU's cache; what fills a GPU


def array_module(device: str) -> ModuleType:
    """Returns NumPy for the CPU, or CuPy once it is known to have a GPU that works."""
    if device == "cpu":
        return np
    try:
        import cupy

        cupy.arange(2).sum()
    except Exception as error:  # CuPy has several kinds for a missing driver, GPU or compiler
        raise DenseDemoError(
            f"--device gpu needs CuPy and an NVIDIA GPU ({error}). Install the extra "
            "densedemo[cupy], or use --device cpu, which writes the same bytes."
        ) from error
    return cupy


def synthetic_histories(sizes: Sequence[int], longest: int, source: Provenance) -> Schema:
    """Returns the schema of generated samples for DIN, with so many users, items and categories."""
    size_of = dict(zip(("user", "item", "category"), sizes, strict=True))
    schema = history_schema(longest, source={**source, "bag_sizes": [longest, longest]})
    return schema.with_ranges([(0, size_of[feature.table]) for feature in schema.features])


class Generator:
    """Makes the samples of a schema. Sample i is a function of the seed and i alone.

    The arrays of `xp` (NumPy or CuPy) see integer arithmetic only, so both give the same bytes.
    What needs floats is worked out beforehand, by NumPy, as tables of integers.
    """

    def __init__(
        self, schema: Schema, seed: int, distribution: str, labels: str, xp: ModuleType
    ) -> None:
        assert schema.key_ranges
        self._schema, self._seed, self._xp = schema, seed, xp
        # The keys of a bag are drawn as if each had a slot of its own.
        self._bag_sizes = schema.source.get("bag_sizes", [])
        self._has_histories = any(feature.max_length for feature in schema.features)
        self._step = schema.source.get("key_step", 1)
        repeats = [1] * schema.slots + self._bag_sizes
        ranges = np.repeat(np.array(schema.key_ranges, np.uint64), repeats, axis=0)
        ranges //= np.uint64(self._step)
        sizes = ranges[:, 1] - ranges[:, 0]
        self._lows, self._sizes = xp.asarray(ranges[:, :1]), xp.asarray(sizes[:, None])
        self._zipf = [
            (xp.asarray(np.flatnonzero(sizes == size)), *map(xp.asarray, _zipf_table(int(size))))
            for size in (np.unique(sizes) if distribution != "uniform" else [])
        ]
        strides = [_stride(int(size)) if distribution == "scattered_zipf" else 1 for size in sizes]
        self._strides = xp.asarray(np.array(strides, np.uint64)[:, None])
        self._thresholds = xp.asarray(self._noise_table()) if labels == "learnable" else None

    def samples(self, start: int, stop: int) -> Samples:
        keys = self._keys(start, stop)
        noise = self._bits("noise", start, stop) >> np.uint64(64 - _NOISE_BITS)
        if self._thresholds is None:
            labels = noise & np.uint64(1)
        else:
            labels = self._scores(keys) > self._thresholds[noise.astype(np.int64)]
        keys = keys * np.uint64(self._step) if self._step > 1 else keys
        columns = {"keys": keys.astype(self._schema.key_type), "labels": labels.astype(np.uint8)}
        if self._schema.floats:  # counts with a long tail, like Criteo's
            bits = self._bits("floats", start, stop, self._schema.floats)
            counts = (bits >> np.uint64(48)) >> (bits & np.uint64(15))
            columns["floats"] = counts.astype(np.float32)
        samples = {name: self._to_host(column) for name, column in columns.items()}
        samples |= self._as_lists(samples["keys"]) if self._bag_sizes else {}
        return self._as_histories(samples, start, stop) if self._has_histories else samples

    def chunks(self, start: int, stop: int) -> Iterator[Samples]:
        """Yields samples `start` to `stop`, in chunks of the size that suits the device."""
        values = len(self._lows) * self._schema.nnz + self._schema.floats
        size = max(1, _CHUNK_KEYS["cpu" if self._xp is np else "gpu"] // values)
        return (self.samples(rows.start, rows.stop) for rows in slices(start, stop, size))

    def _as_lists(self, keys: Array) -> Samples:
        singles, *parts = np.split(
            keys, np.cumsum([self._schema.slots, *self._bag_sizes])[:-1], axis=1
        )
        lists = [Bags(part.ravel(), np.full(len(part), part.shape[1])) for part in parts]
        return {"keys": singles, **dict(zip(self._schema.list_names, lists, strict=True))}

    def _as_histories(self, samples: Samples, start: int, stop: int) -> Samples:
        """Cuts each sample's lists to one length, from 1 up. Its last single key is its user."""
        longest = self._bag_sizes[0]
        drawn = self._bits("lengths", start, stop) % np.uint64(longest)
        lengths = 1 + self._to_host(drawn).astype(int)
        kept = (np.arange(longest) < lengths[:, None]).ravel()
        lists = {name: Bags(samples[name].keys[kept], lengths) for name in self._schema.list_names}
        labels, users = samples["labels"][:, None].astype(np.float32), samples["keys"][:, -1, 0]
        return samples | lists | {"labels": labels, "groups": users.astype(np.int64)}

    def _to_host(self, array: Array) -> Array:
        return array if self._xp is np else self._xp.asnumpy(array)

    def _bits(self, stream: str, start: int, stop: int, *shape: int) -> Array:
        """Returns random uint64 values of this shape for each sample."""
        size = math.prod(shape)
        counters = self._xp.arange(start * size, stop * size, dtype=np.uint64)
        return random_bits(counters, salt(self._seed, stream)).reshape(stop - start, *shape)

    def _keys(self, start: int, stop: int) -> Array:
        bits = self._bits("keys", start, stop, len(self._lows), self._schema.nnz)
        if not self._zipf:
            return self._lows + bits % self._sizes
        for slots, cumulative, firsts, widths in self._zipf:
            drawn = bits[:, slots]
            bucket = self._xp.searchsorted(cumulative, drawn >> np.uint64(11), side="right")
            bits[:, slots] = firsts[bucket] + random_bits(drawn, 0) % widths[bucket]
        return self._lows + bits * self._strides % self._sizes

    def _scores(self, keys: Array) -> Array:
        """Returns the sum of a hidden weight for each of a sample's keys. All seeds share the weights."""
        if self._has_histories:  # their keys do not count, since they are cut later
            keys = keys[:, : self._schema.slots]
        weights = random_bits(keys, salt("weights")) >> np.uint64(52)
        return weights.sum(axis=(1, 2)).astype(np.int64)

    def _noise_table(self) -> Array:
        """Returns quantiles of logistic noise, centred and scaled to the scores of the first samples."""
        first = [self._scores(self._keys(i, i + 16)) for i in range(0, _CALIBRATION_SAMPLES, 16)]
        scores = self._to_host(self._xp.concatenate(first))
        quantiles = (np.arange(2**_NOISE_BITS) + 0.5) / 2**_NOISE_BITS
        logistic = np.log(quantiles / (1 - quantiles))
        spread = max(scores.std(), _LOGIT_SPREAD)
        return np.floor(scores.mean() + logistic * spread / _LOGIT_SPREAD).astype(np.int64)


def _stride(size: int) -> int:
    """Returns a number whose multiples visit every key once, far apart, and stay within 64 bits."""
    start = max(1, min(size * 5 // 8, 2**64 // size))
    return next(stride for stride in range(start, 0, -1) if math.gcd(stride, size) == 1)


def _zipf_table(size: int) -> tuple[Array, Array, Array]:
    """Returns the cumulative chance (in units of 2^-53), first rank and width of each bucket of ranks."""
    edges = list(range(min(size, _ZIPF_EXACT_RANKS) + 1))
    while edges[-1] < size:
        edges.append(min(size, edges[-1] + edges[-1] // 100))
    firsts, widths = np.array(edges[:-1], np.uint64), np.diff(np.array(edges, np.uint64))
    middles = firsts.astype(np.float64) + (widths.astype(np.float64) + 1) / 2
    cumulative = np.cumsum(widths * middles**-_ZIPF_EXPONENT)
    return (cumulative / cumulative[-1] * 2**53).astype(np.uint64), firsts, widths
