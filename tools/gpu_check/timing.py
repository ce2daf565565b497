"""Times a workload on the core and in PyTorch, once their first steps have agreed."""

import gc
import itertools
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import torch

from densedemo.hashing import initial_values
from densedemo.kernels.rules import rule_named
from tools.gpu_check.ctypes_core import Core
from tools.gpu_check.report import Timing
from tools.gpu_check.steps import CoreStep, TorchStep
from tools.gpu_check.workloads import Workload

_ROUNDS, _STEPS_ON_A_GPU = 3, 20
_COMPARED_KEYS = 1000  # of each table


def milliseconds(core: Core, step: Callable[[int], object], batches: int = 1) -> list[float]:
    """Returns a step's time in each round.

    Steps are queued back to back, and the GPU is waited for after them. CuPy, PyTorch and the core
    all use the GPU's default stream.
    """
    steps, times = 1 if core.xp is np else _STEPS_ON_A_GPU, []
    # The first round is not counted: it warms up, and gives a growing table every key.
    numbers = itertools.count()
    for count in [batches, *[steps] * _ROUNDS]:
        core.synchronize()
        started = time.perf_counter()
        for _ in range(count):
            step(next(numbers))
        core.synchronize()
        times.append(1000 * (time.perf_counter() - started) / count)
    return times[1:]


def copy_bandwidth(core: Core) -> float:
    """Returns the bytes that a plain copy reads and writes in a second."""
    source = torch.ones(1 << (22 if core.xp is np else 28), device=_device(core))
    target = torch.empty_like(source)
    return 2000 * source.nbytes / median(milliseconds(core, lambda _: target.copy_(source)))


def measure(core: Core, work: Workload) -> Timing:
    """Checks that a workload's first step agrees with PyTorch's, and then times both."""
    gc.collect()  # the last workload's tables
    torch.cuda.empty_cache()
    keys, gradient = work.inputs()
    ours = CoreStep(core, work, keys, gradient)
    peer = TorchStep(_device(core), work, keys, gradient)
    if not work.optimizer:
        ours.create_all_rows()
    _compare_first_steps(work, ours, peer, keys[0][:, :_COMPARED_KEYS])
    ms, forward_ms = (milliseconds(core, step, work.batches) for step in (ours, ours.lookup))
    before = core.activity()
    ours(0)
    activity = [after - start for after, start in zip(core.activity(), before, strict=True)]
    assert not core.to_host(ours.refusals).any(), "a table refused rows"
    sizes = keys[0].size, _least_bytes(work, keys[0], gradient)
    pytorch_ms = milliseconds(core, peer, work.batches)
    return Timing(
        ms,
        forward_ms,
        pytorch_ms,
        activity,
        *sizes,
        work.target_ms,
        work.target_ratio,
        work.published,
    )


def _compare_first_steps(work: Workload, ours: CoreStep, peer: TorchStep, keys: np.ndarray) -> None:
    """No rule's step depends on the weights, so PyTorch's rows, from zero, must be our change."""
    start = ours.vectors(keys)
    initial = initial_values(keys.ravel(), work.width, 0, 0.05)
    np.testing.assert_array_equal(start.reshape(initial.shape), initial, "the initial values")
    ours(0)
    peer(0)
    moved, expected = ours.vectors(keys) - start, peer.vectors(keys)
    assert expected.any() == bool(work.optimizer), "PyTorch's rows did not move as they should"
    gap, size = np.linalg.norm(moved - expected), np.linalg.norm(expected)
    assert gap <= 0.02 * size, (
        f"the first step is {gap:.3g} from PyTorch's, which is {size:.3g} long"
    )


def _least_bytes(work: Workload, keys: np.ndarray, gradient: np.ndarray) -> int:
    """Returns the bytes that a step must move: in each pass the keys, the outputs and each distinct row."""
    rows = len(keys) + int(np.count_nonzero(np.diff(np.sort(keys))))
    forward = keys.nbytes + gradient.nbytes + 4 * rows * work.width
    if not work.optimizer:
        return forward
    stepped = sum(work.rows) if work.optimizer == "adam" else rows
    floats = work.width + sum(rule_named(work.optimizer).state_widths(work.width))
    return forward + keys.nbytes + gradient.nbytes + 2 * 4 * stepped * floats


def _device(core: Core) -> str:
    return "cpu" if core.xp is np else "cuda"
