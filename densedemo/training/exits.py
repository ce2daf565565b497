"""Ends a failed job: one message, and no worker left waiting.

A process that leaves by `sys.exit` while its peers wait in a collective sticks in the shutdown
of TensorFlow or MPI. `os._exit` lets the launcher see the failure and end the others.
"""

import os
import sys
import time
from typing import TYPE_CHECKING, NoReturn

from densedemo import console
from densedemo.cluster.launch import Launch
from densedemo.errors import DenseDemoError, SharedError

if TYPE_CHECKING:
    from densedemo.cluster.base import Cluster

_PATIENCE_SECONDS = 6


def leave(status: int) -> NoReturn:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


def fail(error: DenseDemoError, cluster: "Cluster | None") -> NoReturn:
    rank = Launch.detect().rank
    if cluster and isinstance(error, SharedError):
        cluster.gather(lambda: console.report_error(error) if cluster.is_first else None)
    elif rank == 0:
        console.report_error(error)
    else:
        # Most mistakes are met by all. Then the first worker reports it and ends the job meanwhile.
        time.sleep(_PATIENCE_SECONDS)
        console.report_error(f"on worker {rank}: {error}")
    leave(1)
