"""Starts all pods of a job with parameter servers on this host, and does for them what an operator would."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from densedemo import console
from densedemo.comm.ports import reserved_port
from densedemo.errors import DenseDemoError
from densedemo.runtime.exits import LOST
from densedemo.runtime.launch import JOB_SECRET, LOCAL_CLUSTER

_MOST_RESTARTS = 5  # of the job, and of each worker in it
_SECONDS_TO_LEAVE = 5


def run(command: Sequence[str], counts: Mapping[str, int], can_resume: bool) -> int:
    """Returns the chief's status. With `can_resume`, a job that loses a server or its chief starts again."""
    for attempt in range(1 + _MOST_RESTARTS * can_resume):
        if attempt:
            console.warn("Starting the job again, from its last checkpoint.")
        with ExitStack() as stack:
            job = _Job([*command, *["--resume"] * bool(attempt)], counts, stack)
            if (status := job.watch()) != LOST or job.is_interrupted:
                return status
    raise DenseDemoError(
        "the job has lost a server or its chief"
        + (
            f" {attempt + 1} times."
            if can_resume
            else ". With --checkpoint_dir it would have gone on."
        )
    )


def end_with_the_launcher() -> None:
    """In a pod: its input is a pipe that closes when the launcher dies."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if LOCAL_CLUSTER in os.environ:
        threading.Thread(target=wait, name="densedemo-launcher", daemon=True).start()


class _Job:
    def __init__(self, command: Sequence[str], counts: Mapping[str, int], stack: ExitStack) -> None:
        self._command, self.is_interrupted = command, False
        self._secret = secrets.token_hex(32)
        self._cluster = {
            role: [f"127.0.0.1:{stack.enter_context(reserved_port())}" for _ in range(count)]
            for role, count in counts.items()
        }
        self._pods: dict[tuple[str, int], subprocess.Popen[bytes]] = {}
        stack.callback(self._kill_all)
        for role, count in counts.items():
            for index in range(count):
                self._start(role, index)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            stack.callback(signal.signal, number, signal.signal(number, self._tell_the_chief))

    def watch(self) -> int:
        restarts, chief = dict.fromkeys(self._pods, 0), self._pods["chief", 0]
        while (status := chief.poll()) is None:
            for (role, index), pod in list(self._pods.items()):
                own = pod.poll()
                if role == "worker" and own and _was_ended(own) and not self.is_interrupted:
                    restarts[role, index] += 1
                    if restarts[role, index] <= _MOST_RESTARTS:
                        console.warn(f"Worker {index} was lost, and is started again.")
                        self._start(role, index)
                elif (
                    role != "chief"
                    and own
                    and not _has_ended(chief, 1 if own < 0 else _SECONDS_TO_LEAVE)
                ):
                    console.warn(f"The pod {role} {index} has ended with status {own}.")
                    return LOST if _was_ended(own) or own == LOST else own
            time.sleep(0.05)
        for pod in self._pods.values():
            _has_ended(pod, 0 if status else _SECONDS_TO_LEAVE)
        return status if status >= 0 else 128 - status if self.is_interrupted else LOST

    def _start(self, role: str, index: int) -> None:
        config = json.dumps({"cluster": self._cluster, "task": {"type": role, "index": index}})
        env = os.environ | {"TF_CONFIG": config, LOCAL_CLUSTER: "1", JOB_SECRET: self._secret}
        command = [sys.executable, *self._command]
        # In a session of its own, so that Ctrl-C reaches the chief alone.
        self._pods[role, index] = subprocess.Popen(
            command, env=env, stdin=subprocess.PIPE, start_new_session=True
        )

    def _tell_the_chief(self, number: int, frame: object) -> None:
        self.is_interrupted = True
        self._pods["chief", 0].send_signal(number)

    def _kill_all(self) -> None:
        for pod in self._pods.values():
            with pod, suppress(ProcessLookupError):
                os.killpg(
                    pod.pid, signal.SIGKILL
                )  # with its sentinel, which would report the death


def _was_ended(status: int) -> bool:
    return status < 0 or status == 128 + signal.SIGTERM


def _has_ended(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
