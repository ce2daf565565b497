"""A GPU that TensorFlow has no binaries for is announced, and its first run is given time."""

import json
import os
import socket

import pytest
import tensorflow as tf

from densedemo import console
from densedemo.comm import backends, mirrored
from densedemo.comm.base import Communicator
from densedemo.runtime import devices, ptx, sentinel, watchdog
from densedemo.runtime.process import this_process
from densedemo.runtime.sentinel import Pace
from densedemo.runtime.settings import Settings
from tests.support.cuda import pretend_gpus


@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="needs a TensorFlow built for CUDA")
def test_the_installed_tensorflow_says_which_binaries_it_has():
    assert {70, 80, 90} <= set(ptx.tensorflows_capabilities())


def test_a_binary_serves_the_later_gpus_of_its_generation_alone(monkeypatch):
    built = {"cuda_compute_capabilities": ["sm_70", "sm_86", "compute_90"]}
    monkeypatch.setattr(tf.sysconfig, "get_build_info", lambda: built)
    pretend_gpus(monkeypatch, 120, 70, 75, 80, 89, 90, 100, 120)
    assert ptx.without_binaries(range(8)) == [80, 100, 120]
    assert ptx.without_binaries([1, 2]) == []


@pytest.fixture
def watch(monkeypatch):
    """The real watchdog of a worker with a timeout of 100 seconds, and a sentinel that we run."""
    monkeypatch.setattr(this_process(), "sentinel", None)
    watchdog.start(100, "set-up", Pace.LONG)
    settings = sentinel.Settings(os.getpid(), 0, 2, 100, False, None, [], "worker 0")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        judge = sentinel.Sentinel(settings, this_process().sentinel.memory, ours)
        judge.verdicts = []
        monkeypatch.setattr(judge, "end_job", judge.verdicts.append)
        yield judge
    watchdog.stop()


def is_ended_after(judge, seconds):
    judge.verdicts.clear()
    watchdog.progressed()
    judge.check_progress()
    judge.now += seconds
    judge.check_progress()
    return bool(judge.verdicts)


@pytest.mark.parametrize("capability", [90, 120])
def test_joining_on_such_a_gpu_warns_and_lengthens_only_long_phases(
    cluster, watch, monkeypatch, capability
):
    warned, ended_while_joining = [], []

    def join(launch, chosen, settings):
        ended_while_joining.append(is_ended_after(watch, 1800))
        return Communicator(chosen)

    pretend_gpus(monkeypatch, capability)
    monkeypatch.setattr(ptx, "tensorflows_capabilities", lambda: [80, 90])
    monkeypatch.setattr(devices, "configure", lambda *_, **__: devices.Devices((0,), 1, 1))
    monkeypatch.setattr(mirrored, "join", join)
    monkeypatch.setattr(this_process(), "group", None)
    monkeypatch.setattr(console, "warn", warned.append)
    backends.join(Settings("mirrored", verbose=True))
    if capability == 90:
        assert not warned and ended_while_joining == [True] and is_ended_after(watch, 1001)
        return
    (warning,) = warned
    assert all(words in warning for words in ("12.0", "CUDA_CACHE_MAXSIZE", "CUDA_CACHE_PATH"))
    assert ended_while_joining == [False]
    assert not is_ended_after(watch, 4500) and is_ended_after(watch, 4700)
    with watchdog.phase("training step", Pace.BRIEF):
        assert is_ended_after(watch, 100)


def test_the_first_worker_waits_for_a_peer_that_has_such_a_gpu(watch):
    status = sentinel.Status(1, 0, Pace.LONG, "training step", ptx.COMPILE_SECONDS)
    ours, theirs = socket.socketpair()
    with ours, theirs, watchdog.phase("waiting for the other workers", Pace.BRIEF):
        watch.peers[1] = sentinel.Peer(1, ours, 0)
        theirs.sendall(json.dumps({"status": status}).encode() + b"\n")
        watch.read_peer(watch.peers[1])
        assert not is_ended_after(watch, 4500) and is_ended_after(watch, 4700)
