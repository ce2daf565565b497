"""Ends a failed or interrupted job: one message, and no worker left waiting.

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
from densedemo.errors import DenseDemoError, SharedError, UnreachableError
from densedemo.runtime import watchdog
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.launch import Launch

_PATIENCE_SECONDS = 6
_SECONDS_FOR_A_VERDICT = 3
_group: list[ProcessGroup] = []  # once this process has joined the others
farewells: list[
    Callable[[int], None]
] = []  # each is told the status with which this process leaves
LOST = 75  # the status of a job that has lost a server or its chief, and should be started again


def leave_with(group: ProcessGroup) -> None:
    _group[:] = [group]


def leave(status: int, all_workers: bool = False) -> NoReturn:
    """`all_workers` says that the others are leaving too, so that none has to be ended."""
    try:
        for farewell in farewells:
            farewell(status)
        watchdog.stop(failed=not all_workers)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def fail(error: DenseDemoError) -> NoReturn:
    try:
        launch = Launch.detect()
    except DenseDemoError:
        launch = Launch()
    speaks = launch.leads or not launch.shares_output
    if _group and isinstance(error, SharedError):
        _group[0].gather(lambda: console.report_error(error) if speaks else None)
        leave(1, all_workers=True)
    if speaks:
        console.report_error(error)
    else:
        # Most mistakes are met by all. Then the first worker reports it and ends the job meanwhile.
        time.sleep(min(_PATIENCE_SECONDS, watchdog.timeout() / 3))
        console.report_error(f"on {launch.name}: {error}")
    leave(LOST if isinstance(error, UnreachableError) else 1)


def crash(report: Callable[[], object]) -> NoReturn:
    """For any other exception. If a lost peer caused it, the sentinel names the peer first."""
    if _group and _group[0].process_count > 1:
        watchdog.await_verdict(_SECONDS_FOR_A_VERDICT)
    report()
    leave(1)


@contextmanager
def ending_the_job() -> Iterator[None]:
    """Around a whole command."""
    try:
        yield
    except DenseDemoError as error:
        fail(error)
    except SystemExit as request:  # once the workers have joined, it is a user's model function
        if not _group or not request.code:
            raise
        fail(DenseDemoError(f"the model's code called sys.exit({request.code!r})."))
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT)
    except BrokenPipeError:
        leave(128 + signal.SIGPIPE)
    except Exception:
        crash(traceback.print_exc)
