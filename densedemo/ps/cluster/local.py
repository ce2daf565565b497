"""The launcher behind `--num_ps`. It starts all pods on this host, and restarts them as an operator would."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress

from densedemo import console
from densedemo.comm.ports import reserved_port
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.credentials import JOB_SECRET
from densedemo.ps.cluster.errors import LOST
from densedemo.ps.cluster.pod import LOCAL_CLUSTER

_MAX_RESTARTS = 5  # It limits those of the job, and those of each worker in it.
_SECONDS_TO_LEAVE = 5


def run(arguments: Sequence[str], counts: Mapping[str, int], can_resume: bool) -> int:
    """Runs Python with these arguments as each pod, and returns the chief's exit status.

    Args:
        counts: the number of pods of each role.
        can_resume: whether a job that loses a server or its chief is started again with --resume.
    """
    attempts = 1 + _MAX_RESTARTS if can_resume else 1
    for attempt in range(attempts):
        if attempt:
            console.warn("Starting the job again, from its last checkpoint.")
        with ExitStack() as stack:
            job = _LocalJob([*arguments, "--resume"] if attempt else arguments, counts, stack)
            status = job.wait()
            if status != LOST or job.is_interrupted:
                return status
    ending = (
        f" {attempts} times." if can_resume else ". With --checkpoint_dir it would have gone on."
    )
    raise DenseDemoError(f"the job has lost a server or its chief{ending}")


def end_with_the_launcher() -> None:
    """Makes a pod of `run` exit when its launcher dies, which closes the pipe that is the pod's input."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    if LOCAL_CLUSTER in os.environ:
        threading.Thread(target=wait, name="densedemo-launcher", daemon=True).start()


class _LocalJob:
    """One start of all pods, on loopback and with a new secret. Closing `stack` kills what is left."""

    def __init__(
        self, arguments: Sequence[str], counts: Mapping[str, int], stack: ExitStack
    ) -> None:
        self.is_interrupted = False
        self._command = [sys.executable, *arguments]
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
        self._chief = self._pods["chief", 0]
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            previous = signal.signal(number, self._forward_signal)
            stack.callback(signal.signal, number, previous)

    def wait(self) -> int:
        """Restarts lost workers until the job ends, and returns its exit status."""
        restarts = Counter[int]()
        while (status := self._chief.poll()) is None:
            for (role, index), pod in list(self._pods.items()):
                if role == "chief" or not (failure := pod.poll()):
                    continue
                if role == "worker" and _was_signalled(failure) and not self.is_interrupted:
                    restarts[index] += 1
                    if restarts[index] <= _MAX_RESTARTS:
                        console.warn(f"Worker {index} was lost, and is started again.")
                        self._start(role, index)
                elif not _ends_within(self._chief, 1 if failure < 0 else _SECONDS_TO_LEAVE):
                    console.warn(f"The pod {role} {index} has ended with status {failure}.")
                    return LOST if _was_signalled(failure) else failure
            time.sleep(0.05)
        for pod in self._pods.values():
            _ends_within(pod, 0 if status else _SECONDS_TO_LEAVE)
        if status >= 0:
            return status
        return 128 - status if self.is_interrupted else LOST

    def _start(self, role: str, index: int) -> None:
        config = json.dumps({"cluster": self._cluster, "task": {"type": role, "index": index}})
        env = os.environ | {"TF_CONFIG": config, LOCAL_CLUSTER: "1", JOB_SECRET: self._secret}
        # Each pod has a session of its own, so that Ctrl-C reaches the chief alone.
        self._pods[role, index] = subprocess.Popen(
            self._command, env=env, stdin=subprocess.PIPE, start_new_session=True
        )

    def _forward_signal(self, number: int, frame: object) -> None:
        self.is_interrupted = True
        self._chief.send_signal(number)

    def _kill_all(self) -> None:
        """Kills each pod together with its sentinel, which would otherwise report the death."""
        for pod in self._pods.values():
            with pod, suppress(ProcessLookupError):
                os.killpg(pod.pid, signal.SIGKILL)


def _was_signalled(status: int) -> bool:
    return status < 0 or status == 128 + signal.SIGTERM


def _ends_within(process: subprocess.Popen[bytes], seconds: float) -> bool:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return False
    return True
