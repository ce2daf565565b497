"""The cases of `cases.py` on the dense half of a step."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.testing import assert_array_equal

from densedemo.embedding.table import Table
from densedemo.kernels.conformance import reference
from densedemo.kernels.conformance.inputs import Draw
from densedemo.kernels.conformance.job import RATE, SCALE, Subject, assert_close
from densedemo.kernels.interface import Evidence
from densedemo.kernels.rules import RULES, RowStep, rule_named

_SHAPES = [(3, 700), (0, 4), (), (5,)]


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays])


def _arrays(draw: Draw) -> list[np.ndarray]:
    return [np.array(draw.random.standard_normal(shape), np.float32) for shape in _SHAPES]


def concatenation(subject: Subject, draw: Draw) -> None:
    """The host's floats are more than one parcel of an upload holds."""
    kernels, arrays, from_host = subject.kernels, _arrays(draw), draw.normal((4099,))
    joined = kernels.concatenate(list(map(subject.to_device, arrays)))
    assert_array_equal(subject.to_host(joined), _joined(arrays))
    if kernels.is_core:
        variables = [subject.to_variable(np.zeros(shape, np.float32)) for shape in _SHAPES]
        kernels.assign(variables, joined)
        assert_array_equal(_joined(list(map(subject.to_host, variables))), _joined(arrays))
    spoilt = [np.full_like(arrays[0], np.nan), *arrays[1:]]
    joined = kernels.concatenate(list(map(subject.to_device, spoilt)), from_host, 2)
    expected = _joined([np.zeros_like(arrays[0]), *arrays[1:], from_host])
    assert_array_equal(subject.to_host(joined), expected)


def verdicts(subject: Subject, draw: Draw) -> None:
    """Each cause alone stops the step, and what follows the count of samples does not."""
    summary = np.array([-3e30, 7, *np.zeros(300), 8, np.inf, 5], np.float32)
    gradients, passed = _arrays(draw), np.zeros(300, bool)
    sound = Evidence(gradients, [passed[:2], passed], summary, 2, 300, False, 2.0)

    def check(fields: list[float], **changes: Any) -> None:
        given = replace(sound, **changes)
        on_device = replace(
            given,
            gradients=list(map(subject.to_device, given.gradients)),
            failed=list(map(subject.to_device, given.failed)),
            summary=subject.to_device(given.summary),
        )
        scale, verdict = map(subject.to_host, subject.kernels.judge(on_device))
        assert_array_equal([scale, *verdict], [fields[0], *fields, *given.summary], str(changes))

    def changed(array: np.ndarray, place: int, value: Any) -> np.ndarray:
        copy = array.copy()
        copy.flat[place] = value
        return copy

    check([1 / 16, 0, 0])
    check([1 / 16, 0, 0], gradients=[], failed=[])
    check([0, 1, 0], gradients=[gradients[3], changed(gradients[0], -1, -np.inf)])
    check([0, 1, 0], summary=changed(summary, 1, np.nan))
    for place in (2, 301):
        check([0, 0, 1], summary=changed(summary, place, 1))
    check([0, 0, 1], failed=[passed, changed(passed, -1, True)])
    check([0, 0, 1], halted=True)
    check([0, 0, 0], summary=changed(summary, 302, 0))


def dense_steps(subject: Subject, draw: Draw) -> None:
    """The reference steps the weights as the one row of a table."""
    size = len(_joined(_arrays(draw)))
    names = {rule.dense_rule for rule in RULES.values() if subject.kernels.is_core} - {""}
    for name in sorted(names):
        rule, arrays = replace(rule_named(name), weight_decay=0.1), _arrays(draw)
        whole = reference.WholeTable(Table("t", size, rows=1), 0, rule)
        whole.matrices[0][0] = _joined(arrays)
        weights = list(map(subject.to_variable, arrays))
        states = [
            [subject.to_variable(np.full_like(array, rule.state_fill)) for _ in rule.state(1)]
            for array in arrays
        ]
        for scale in (SCALE, 0, SCALE):
            gradients = [array if scale else np.full_like(array, np.nan) for array in _arrays(draw)]
            subject.kernels.step_dense(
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
