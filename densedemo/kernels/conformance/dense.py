"""Cases that need no table: casts, dot products, and the dense half of a step."""

from dataclasses import replace

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from densedemo.arrays import Array
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Draw, Table
from densedemo.kernels.conformance.job import RATE, SCALE
from densedemo.kernels.conformance.subject import Subject, assert_close
from densedemo.kernels.interface import StepChecks
from densedemo.kernels.rules import RULES, RowStep, rule_named

_SHAPES = [(3, 700), (0, 4), (), (5,)]


def _joined(arrays: list[Array]) -> Array:
    return np.concatenate([np.ravel(array) for array in arrays])


def _arrays(draw: Draw) -> list[Array]:
    return [np.array(draw.random.standard_normal(shape), np.float32) for shape in _SHAPES]


def all_finite(subject: Subject, draw: Draw) -> None:
    """One bad number shows wherever it lies."""

    def is_finite(*arrays: Array) -> bool:
        found = subject.kernels.all_finite(list(map(subject.to_device, arrays)))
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


def check_dots(subject: Subject, draw: Draw, count: int, samples: int, width: int) -> None:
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
        check_dots(subject, draw, *shape)


def concatenation(subject: Subject, draw: Draw) -> None:
    """The host's floats are more than one piece of an upload holds."""
    kernels, arrays, from_host = subject.kernels, _arrays(draw), draw.normal((4099,))
    joined = kernels.concatenate(list(map(subject.to_device, arrays)))
    assert_array_equal(subject.to_host(joined), _joined(arrays))
    spoilt = [np.full_like(arrays[0], np.nan), *arrays[1:]]
    joined = kernels.concatenate(list(map(subject.to_device, spoilt)), from_host, 2)
    expected = _joined([np.zeros_like(arrays[0]), *arrays[1:], from_host])
    assert_array_equal(subject.to_host(joined), expected)


def assignment(subject: Subject, draw: Draw) -> None:
    kernels = subject.core("`assign`, since Keras steps their dense weights")
    values = _joined(_arrays(draw))
    variables = [subject.to_variable(np.zeros(shape, np.float32)) for shape in _SHAPES]
    kernels.assign(variables, subject.to_device(values))
    assert_array_equal(_joined(list(map(subject.to_host, variables))), values)


def verdicts(subject: Subject, draw: Draw) -> None:
    """Each cause alone stops the step, and what follows the count of samples does not."""
    summary = np.array([-3e30, 7, *np.zeros(300), 8, np.inf, 5], np.float32)
    gradients, passed = _arrays(draw), np.zeros(300, bool)
    sound = StepChecks(gradients, [passed[:2], passed], summary, 2, 300, False, 2.0)

    def check(fields: list[float], given: StepChecks) -> None:
        on_device = replace(
            given,
            gradients=list(map(subject.to_device, given.gradients)),
            failed=list(map(subject.to_device, given.failed)),
            summary=subject.to_device(given.summary),
        )
        scale, verdict = map(subject.to_host, subject.kernels.check_step(on_device))
        squares, verdict = verdict[len(fields)], np.delete(verdict, len(fields))
        assert_array_equal([scale, *verdict], [fields[0], *fields, *given.summary], "the verdict")
        if given.gradients is gradients:
            assert_allclose(
                squares, np.square(_joined(gradients)).sum(), 1e-5, err_msg="the squares"
            )

    def changed(array: Array, place: int, value: float) -> Array:
        copy = array.copy()
        copy.flat[place] = value
        return copy

    check([1 / 16, 0, 0], sound)
    check([1 / 16, 0, 0], replace(sound, gradients=[], failed=[]))
    check([0, 1, 0], replace(sound, gradients=[gradients[3], changed(gradients[0], -1, -np.inf)]))
    check([0, 1, 0], replace(sound, summary=changed(summary, 1, np.nan)))
    for place in (2, 301):
        check([0, 0, 1], replace(sound, summary=changed(summary, place, 1)))
    check([0, 0, 1], replace(sound, failed=[passed, changed(passed, -1, True)]))
    check([0, 0, 1], replace(sound, halted=True))
    check([0, 0, 0], replace(sound, summary=changed(summary, 302, 0)))


def dense_steps(subject: Subject, draw: Draw) -> None:
    """The reference steps the weights as the one row of a table."""
    kernels = subject.core("`step_dense`, since Keras steps their dense weights")
    size = len(_joined(_arrays(draw)))
    names = {rule.dense_rule for rule in RULES.values()} - {""}
    for name in sorted(names):
        rule, arrays = replace(rule_named(name), weight_decay=0.1), _arrays(draw)
        whole = reference.WholeTable(Table("t", size, rows=1), rule)
        whole.matrices[0][0] = _joined(arrays)
        weights = list(map(subject.to_variable, arrays))
        states = [
            [subject.to_variable(np.full_like(array, rule.state_fill)) for _ in rule.state(1)]
            for array in arrays
        ]
        for scale in (SCALE, 0, SCALE):
            gradients = [array if scale else np.full_like(array, np.nan) for array in _arrays(draw)]
            kernels.step_dense(
                weights,
                states,
                list(map(subject.to_device, (gradients[0], _joined(gradients[1:])))),
                RowStep(rule, RATE, RATE * rule.weight_decay),
                subject.to_device(np.array(scale, np.float32)),
            )
            if scale:
                whole.step(whole.keys, scale * _joined(gradients)[np.newaxis], RATE)
        matrices = [weights, *zip(*states, strict=True)]
        for variables, expected in zip(matrices, whole.matrices, strict=True):
            assert_close(_joined(list(map(subject.to_host, variables))), expected[0], name)
