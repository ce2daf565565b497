"""Runs a command under a time limit. The GPU check uses it too, so it needs only the standard library."""

import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import IO

_GRACE_SECONDS = 5


def run(command: list[str], env: Mapping[str, str], log: IO[str], seconds: float) -> int | None:
    """Returns the exit status, or None if the time ran out. Both streams go to `log`."""
    process = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        # SIGTERM comes first so that a launcher can end its ranks, which are outside its group.
        for how in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, how)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)
