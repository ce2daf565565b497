"""Starts pods by forking a process that has imported TensorFlow, which is most of what a pod costs.

A forked pod is a real process with its own environment, sentinel, ports, signals and exit status. Only the
start of Python and the imports are shared. Tests of how processes start use `background.Job` instead.
"""

import atexit
import contextlib
import functools
import multiprocessing
import os
import runpy
import secrets
import signal
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from types import SimpleNamespace
from unittest import mock

import psutil

from tests.support.background import Job
from tests.support.processes import environment


class ForkedJob(Job):
    """A `Job` whose command is Python with a script or `-m`. Pods that it launches are forked too."""

    def __init__(self, command, **env):
        self.token = env.setdefault("DENSEDEMO_TEST_JOB", secrets.token_hex(8))
        self._log = tempfile.NamedTemporaryFile("a+b")  # noqa: SIM115
        arguments = list(map(str, command)), environment(**env), os.getcwd(), self._log.name
        self.process = _Process(_fork_server(), _run_job, *arguments)

    def processes(self):
        """A forked process shows the environment of its ancestor, so it is found through its family."""
        found = set(super().processes())
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process.poll() is None:
                root = psutil.Process(self.process.pid)
                found |= {root, *root.children(recursive=True)}
        return list(found)


def run_forked(command, check=True):
    """Does what `processes.run` does."""
    with ForkedJob(command) as job:
        status = job.wait(240)
        assert not check or status == 0, job.output
        return subprocess.CompletedProcess(command, status, job.output)


@functools.cache
def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preloaded", __name__])
    with mock.patch.dict(os.environ, environment()):
        forkserver.ensure_running()
    atexit.register(forkserver._forkserver._stop)  # Reaping it adds the pods' time to this run's.
    return context


class _Process:
    """The part of `subprocess.Popen` that the tests and the launcher use."""

    def __init__(self, context, function, *arguments):
        self._process = context.Process(target=function, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.pid, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)


def _run_job(command, env, folder, log):
    from densedemo.ps.cluster import local

    os.chdir(folder)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    pods_input, held_open = os.pipe()

    def run_pod(command, env):
        os.close(held_open)
        os.dup2(pods_input, 0)
        _run_python(command, env)

    def popen(command, env, stdin, start_new_session):
        return _Process(multiprocessing.get_context("fork"), run_pod, command, env)

    local.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": popen})
    _run_python(command, env)


def _run_python(command, env):
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    os.environ.update(env)
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    is_module = command[1] == "-m"
    sys.argv = command[2:] if is_module else command[1:]
    try:
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    atexit._run_exitfuncs()
