"""Reports what this process is doing, so that a job ends if a worker dies, freezes or hangs.

The reports go to the sentinel, a small process beside this one. Until `start` has run, they do nothing.
"""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from densedemo.runtime.process import current_launch, this_process
from densedemo.runtime.sentinel import Pace as Pace
from densedemo.runtime.sentinel_client import SentinelClient
from densedemo.runtime.settings import DEFAULT_TIMEOUT


def start(timeout: float, phase: str, pace: Pace) -> None:
    """Watches this process from now on. Outside any `phase` block, it is in the phase given here."""
    process = this_process()
    if not process.sentinel:
        process.sentinel = SentinelClient(current_launch(), timeout, phase, pace)
        atexit.register(stop)


def stop(failed: bool = False) -> None:
    """Ends the watch, because this process is about to leave on purpose. A forked child cannot end it."""
    process = this_process()
    if (sentinel := process.sentinel) and sentinel.pid == os.getpid():
        process.sentinel = None
        sentinel.close(failed)


def timeout() -> float:
    """Returns the seconds within which the job must end after it has lost a worker."""
    sentinel = this_process().sentinel
    return sentinel.timeout if sentinel else DEFAULT_TIMEOUT


def extend_long_phases(seconds: int) -> None:
    """Lets the long phases of the whole job take so many seconds more, from now on."""
    if sentinel := this_process().sentinel:
        sentinel.allowance = seconds
        progressed()


def at_step(step: int) -> None:
    """Notes the number of the training step, which the sentinel's messages name."""
    if sentinel := this_process().sentinel:
        sentinel.step = step


def progressed() -> None:
    """Reports progress from within a phase, so that its time limit starts again."""
    if sentinel := this_process().sentinel:
        sentinel.report(sentinel.phase, sentinel.pace)


@contextmanager
def phase(name: str, pace: Pace = Pace.LONG) -> Iterator[None]:
    """Names what the block does and sets its time limit. Entering and leaving it count as progress."""
    if not (sentinel := this_process().sentinel):
        yield
        return
    outer = sentinel.phase, sentinel.pace
    sentinel.report(name, pace)
    try:
        yield
    finally:
        sentinel.report(*outer)


def waiting_for_peers() -> AbstractContextManager[None]:
    """Puts a time limit on a collective that the user's own code calls, which otherwise has none."""
    sentinel = this_process().sentinel
    if sentinel and sentinel.pace == Pace.FREE:
        return phase("waiting for the other workers", Pace.BRIEF)
    return nullcontext()


def await_verdict(seconds: float) -> None:
    """Waits after an error that a lost peer may have caused.

    If a peer is lost, the sentinels name it and end this process meanwhile.
    """
    sentinel = this_process().sentinel
    with phase(sentinel.phase if sentinel else "", Pace.SUSPECTS_PEER):
        time.sleep(seconds)
