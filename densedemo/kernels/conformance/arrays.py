"""The cases of `cases.py` that need no table."""

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.job import Subject


def probe(subject: Subject, draw: Draw) -> None:
    """One bad number shows wherever it lies."""

    def is_finite(*arrays: np.ndarray) -> bool:
        found = subject.kernels.probe(list(map(subject.to_device, arrays)))
        return bool(np.isfinite(subject.to_host(found)))

    empty, short, long = (draw.normal((size,)) for size in (0, 3, 5003))
    assert is_finite(empty) and is_finite(short, empty, long * 1e20)
    for place, number in ((0, np.nan), (2500, np.inf), (5002, -np.inf)):
        spoilt = long.copy()
        spoilt[place] = number
        assert not is_finite(short, spoilt) and not is_finite(spoilt, empty)


def sixteen_bit_casts(subject: Subject, draw: Draw) -> None:
    small, large = [0, 2**-24, 2**-25, 1.5 * 2**-24, 2**-14], [65504, 65519.99, 65520, 3.4e38]
    ties = 1 + np.arange(16) * np.array([[2.0**-11], [2.0**-8]])
    spread = draw.normal((2000,)) * 2.0 ** draw.random.integers(-30, 20, 2000)
    values = np.concatenate([small, large, [np.inf, np.nan], ties.ravel(), spread]).astype(
        np.float32
    )
    values = np.concatenate([values, -values])
    for wire in ("float16", "bfloat16"):
        bits = subject.kernels.narrow(subject.to_device(values), wire)
        expected = reference.round_to(values, wire)
        assert_array_equal(subject.to_host(subject.kernels.widen(bits, wire)), expected, wire)
        upper = (expected.view(np.uint32) >> 16).astype(np.uint16)
        wanted = expected.astype(np.float16).view(np.uint16) if wire == "float16" else upper
        numbers = ~np.isnan(values)
        assert_array_equal(subject.to_host(bits).view(np.uint16)[numbers], wanted[numbers], wire)


def _check_dots(subject: Subject, draw: Draw, count: int, samples: int, width: int) -> None:
    x, (i, j) = draw.quarters((count, samples, width)), np.tril_indices(count, -1)
    slopes, expected = draw.quarters((samples, len(i))), np.zeros(x.shape)
    dots, backward = subject.kernels.pairwise_dots(list(map(subject.to_device, x)))
    assert_array_equal(subject.to_host(dots), np.einsum("psw,psw->sp", x[i], x[j]))
    for own, partner in ((i, j), (j, i)):
        np.add.at(expected, own, slopes.T[:, :, np.newaxis] * x[partner])
    assert_array_equal(list(map(subject.to_host, backward(subject.to_device(slopes)))), expected)

    stacked = np.ascontiguousarray(x[1:].swapaxes(0, 1))
    dots, backward = subject.kernels.pairwise_dots(list(map(subject.to_device, (x[0], stacked))))
    assert_array_equal(subject.to_host(dots), np.einsum("psw,psw->sp", x[i], x[j]))
    first, others = map(subject.to_host, backward(subject.to_device(slopes)))
    assert_array_equal([first, *others.swapaxes(0, 1)], expected)


def pairwise_dots(subject: Subject, draw: Draw) -> None:
    for shape in [(2, 3, 1), (27, 2, 16), (4, 0, 8), (4, 2, 83), (40, 1, 333)]:
        _check_dots(subject, draw, *shape)


def many_samples_of_pairwise_dots(subject: Subject, draw: Draw) -> None:
    _check_dots(subject, draw, 3, 2100, 6)
