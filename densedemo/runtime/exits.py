"""Ends a failed or interrupted job with one message, and leaves no worker waiting.

A process that leaves by `sys.exit` while its peers wait in a collective sticks in the shutdown
of TensorFlow or MPI. `os._exit` lets the launcher see the failure and end the others.
"""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from densedemo import console
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.launch import Launch
from densedemo.runtime.process import current_launch, this_process

_SECONDS_FOR_THE_FIRST_TO_REPORT = 6
_SECONDS_FOR_A_VERDICT = 3


def on_leave(callback: Callable[[int], None]) -> None:
    """Has `leave` call this function with the exit status. Python's `atexit` does not run then."""
    this_process().exit_callbacks.append(callback)


def leave(status: int, all_workers: bool = False) -> NoReturn:
    """Ends this process at once. `all_workers` says that the others are leaving by themselves too."""
    try:
        for callback in this_process().exit_callbacks:
            callback(status)
        watchdog.stop(failed=not all_workers)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def fail(error: DenseDemoError) -> NoReturn:
    """Ends the job with this error's message, which is printed once in each log."""
    launch = _launch()
    reports = launch.leads or not launch.shares_output
    if isinstance(error, SharedError) and (group := _joined_group()):
        group.gather(lambda: console.report_error(error) if reports else None)
        leave(error.exit_status, all_workers=True)
    if reports:
        console.report_error(error)
    else:
        # All workers meet most mistakes. The first then reports it, and ends the job meanwhile.
        time.sleep(min(_SECONDS_FOR_THE_FIRST_TO_REPORT, watchdog.timeout() / 3))
        console.report_error(f"on {launch.name}: {error}")
    leave(error.exit_status)


def crash(report: Callable[[], object]) -> NoReturn:
    """Ends the job after an unexpected exception, which `report` prints.

    If a lost peer has caused the exception, the sentinel names that peer instead.
    """
    if (group := _joined_group()) and group.process_count > 1:
        watchdog.await_verdict(_SECONDS_FOR_A_VERDICT)
    report()
    leave(1)


@contextmanager
def ending_the_job() -> Iterator[None]:
    """Wraps a whole command, so that any exception in it ends all workers with the right status."""
    try:
        yield
    except DenseDemoError as error:
        fail(error)
    except SystemExit as request:
        if not _joined_group() or not request.code:
            raise
        # Once the workers have joined, only a user's model function calls `sys.exit`.
        fail(DenseDemoError(f"the model's code called sys.exit({request.code!r})."))
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT)
    except BrokenPipeError:
        leave(128 + signal.SIGPIPE)
    except Exception:
        crash(traceback.print_exc)


def _launch() -> Launch:
    try:
        return current_launch()
    except DenseDemoError:  # A bad TF_CONFIG may be the very error that ends the job.
        return Launch()


def _joined_group() -> ProcessGroup | None:
    """Returns the processes that leave together with this one. Without collectives, only a leader has any."""
    launch = _launch()
    return this_process().group if launch.leads or launch.size > 1 else None
