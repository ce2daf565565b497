"""Holds a core's self-attention to NumPy, and times it."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.testing import assert_allclose, assert_equal

from densedemo.arrays import Array
from tools.gpu_check.ctypes_core import Core
from tools.gpu_check.layers import Settings, both_passes

LAYERS = ("softmax_attention", "hstu_attention")
_DISTANCES, _TIME_BUCKETS = 50, 128


def _inputs(
    layer: str, lengths: Sequence[int], heads: int, width: int
) -> tuple[list[Array], Settings]:
    """Returns the operands, followed by a gradient for the output, and the settings."""
    random, items = np.random.default_rng(0), sum(lengths)
    shapes: list[tuple[int, ...]] = [(items, heads * width)] * 3
    times = np.zeros(0, np.int64)
    if layer == "hstu_attention":
        shapes += [(_DISTANCES,), (_TIME_BUCKETS,)]
        times = np.cumsum(random.integers(4, size=items) ** 15)
    arrays = [random.standard_normal(shape, np.float32) / 2 for shape in (*shapes, shapes[0])]
    return arrays, Settings(np.cumsum([0, *lengths]), times, heads)


def _expected(operands: Sequence[Array], settings: Settings) -> Array:
    queries, keys, values, *biases = operands
    output, width = np.zeros(queries.shape), queries.shape[1] // int(settings.option)
    for first, end in pairwise(settings.splits):
        for column in range(0, queries.shape[1], width):
            head, places = np.s_[first:end, column : column + width], np.arange(end - first)
            scores = queries[head].astype(float) @ keys[head].T
            if biases:
                elapsed = np.abs(np.subtract.outer(*[settings.integers[first:end]] * 2))
                mantissas, digits = np.frexp(elapsed)
                buckets = np.where(elapsed < 2, elapsed, 2 * (digits - 1) + (mantissas >= 0.75))
                distances = np.clip(np.subtract.outer(places, places), 0, _DISTANCES - 1)
                scores += biases[0][distances] + biases[1][buckets]
                weights = np.tril(scores / (1 + np.exp(-scores))) / _DISTANCES
            else:
                weights = np.tril(np.exp(scores / width**0.5))
                weights /= weights.sum(axis=1, keepdims=True)
            output[head] = weights @ values[head]
    return output


def check(core: Core, layer: str) -> None:
    """The lengths and the width lie on both sides of a warp's 32 lanes. Gradients go by differences."""
    (*operands, upstream), settings = _inputs(layer, [3, 0, 70, 32, 1], 2, 35)
    run = partial(both_passes, core, layer, operands, upstream, settings)
    output, *gradients = results = run()
    assert_allclose(output, _expected(operands, settings), atol=2e-5)
    for i, gradient in enumerate(gradients):
        step = 1e-5 * np.random.default_rng(i).standard_normal(gradient.shape)
        low, high = (
            _expected([*operands[:i], operands[i] + change, *operands[i + 1 :]], settings)
            for change in (-step, step)
        )
        slack = 1e-9 * np.linalg.norm(gradient)
        assert_allclose(np.sum(gradient * step), np.sum((high - low) * upstream) / 2, 0, slack)
    assert_equal(run(), results, "a rerun differs")


def milliseconds(core: Core, layer: str, lengths: Sequence[int], width: int) -> float:
    """Returns the least time of a forward and a backward pass, on arrays that are on the device."""
    arrays, settings = _inputs(layer, lengths, 1, width)
    *operands, upstream = map(core.xp.array, arrays)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        both_passes(core, layer, operands, upstream, settings, to_host=False)
        seconds.append(time.perf_counter() - started)
    return 1000 * min(seconds)
