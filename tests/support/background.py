"""A real job in the background, to be watched, signalled and killed."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
import time

import psutil

from tests.support.processes import environment

_RANKS = ("HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


class Job:
    """Its processes are known by a token in their environment, however they were detached."""

    def __init__(self, command, cwd=None, **env):
        self.token = env.setdefault("DENSEDEMO_TEST_JOB", secrets.token_hex(8))
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self.process = subprocess.Popen(
            # As from a terminal, even where the tests themselves run with SIGINT ignored.
            ["env", "--default-signal=INT", *map(str, command)],
            cwd=cwd,
            env=environment(**env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        self.process.wait()
        self._log.close()

    @property
    def output(self):
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    @property
    def errors(self):
        return " ".join(line for line in self.output.splitlines() if "[ERROR]" in line)

    def processes(self):
        """A forked worker shows its server's environment, so it is found through its sentinel."""
        return list({*self._with_token(), *self.workers()})

    def workers(self):
        """By rank: the processes that the sentinels watch."""
        ranks = {}
        for process in self._with_token():
            with contextlib.suppress(psutil.NoSuchProcess):  # launchers start short-lived helpers
                if "sentinel.py" in " ".join(command := process.cmdline()):
                    worker = psutil.Process(json.loads(command[4])["pid"])
                    ranks[worker] = [int(process.environ().get(name, 0)) for name in _RANKS]
        return sorted(ranks, key=ranks.get)

    def _with_token(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("DENSEDEMO_TEST_JOB") == self.token:
                    found.append(process)
        return found

    def until(self, condition, timeout=150, pause=0.02):
        """`condition` is a function, or text that the job is to print."""
        holds = condition if callable(condition) else lambda: condition in self.output
        deadline = time.monotonic() + timeout
        while True:
            ended = self.process.poll() is not None
            if holds():
                return
            assert not ended and time.monotonic() < deadline, (
                f"never saw {condition}:\n{self.output}"
            )
            time.sleep(pause)

    def wait(self, timeout=120):
        """The exit status, once no process of the job is left."""
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(
                f"still running after {timeout} s:\n{self.output[-5000:]}"
            ) from None
        deadline = time.monotonic() + 10
        while left := self.processes():
            assert time.monotonic() < deadline, f"left behind: {left}\n{self.output[-5000:]}"
            time.sleep(0.1)
        return self.process.returncode

    def kill_all(self):
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
