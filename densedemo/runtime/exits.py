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
from typing import TYPE_CHECKING, NoReturn

from densedemo import console
from densedemo.errors import DenseDemoError, SharedError
from densedemo.runtime import watchdog
from densedemo.runtime.launch import Launch

if TYPE_CHECKING:
    from densedemo.comm.base import Communicator

_PATIENCE_SECONDS = 6
_SECONDS_FOR_A_VERDICT = 3


def leave(status: int, together: bool = False) -> NoReturn:
    """`together` says that every worker is leaving by itself."""
    try:
        watchdog.stop(failed=not together)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def fail(error: DenseDemoError, cluster: "Communicator | None") -> NoReturn:
    try:
        launch = Launch.detect()
    except DenseDemoError:
        launch = Launch()
    speaks = launch.rank == 0 or not launch.shares_output
    if cluster and isinstance(error, SharedError):
        cluster.gather(lambda: console.report_error(error) if speaks else None)
        leave(1, together=True)
    if speaks:
        console.report_error(error)
    else:
        # Most mistakes are met by all. Then the first worker reports it and ends the job meanwhile.
        time.sleep(min(_PATIENCE_SECONDS, watchdog.timeout() / 3))
        console.report_error(f"on worker {launch.rank}: {error}")
    leave(1)


def crash(cluster: "Communicator | None", report: Callable[[], object]) -> NoReturn:
    """For any other exception. If a lost peer caused it, the sentinel names the peer first."""
    if cluster and cluster.process_count > 1:
        watchdog.await_verdict(_SECONDS_FOR_A_VERDICT)
    report()
    leave(1)


@contextmanager
def ending_the_job() -> Iterator[list["Communicator"]]:
    """Around a whole command. Put the cluster into the list once it is joined."""
    joined: list[Communicator] = []
    try:
        yield joined
    except DenseDemoError as error:
        fail(error, next(iter(joined), None))
    except SystemExit as request:  # from a user's model function, once there is a cluster
        if not joined or not request.code:
            raise
        fail(DenseDemoError(f"the model's code called sys.exit({request.code!r})."), joined[0])
    except KeyboardInterrupt:
        leave(128 + signal.SIGINT)
    except BrokenPipeError:
        leave(128 + signal.SIGPIPE)
    except Exception:
        crash(next(iter(joined), None), traceback.print_exc)
