"""Starts a test's Python programs by forking a process that has imported TensorFlow already.

Under `env=forked()`, each `python -m MODULE` or `python SCRIPT` hands its arguments, environment and
streams to a server, passes signals on, and exits as the forked program does. That also holds for the
ranks under `mpiexec` and for the pods under `run_ps`. The program is a real process with its own ports,
sentinel and exit. Only the start of Python and the imports are shared, so tests of how a program starts,
of its memory, of namespaces or of variables that are read at the start must do without. A forked
program also sleeps where it would yield the processor, which changes its timing.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import DEVICE, environment, run

PRELOADED = ("ps.runner", "ps.pod_programs", "runner.loop", "embedding.sharded")
# A waiting rank calls sched_yield in a loop, and so uses processor time that the other tests need.
# This makes it sleep instead.
SLEEPING_YIELD = "#include <unistd.h>\nint sched_yield(void) { return usleep(50); }"


@functools.cache
def forked():
    """Returns the variables under which programs are forked.

    There are two servers, so that the ranks of a job differ in their hash seeds and addresses.
    """
    if DEVICE == "gpu":
        return {}
    scratch = tempfile.TemporaryDirectory(prefix="forked")
    atexit.register(scratch.cleanup)
    folder = Path(scratch.name)
    (folder / "yield.c").write_text(SLEEPING_YIELD)
    run(["cc", "-shared", "-fPIC", "yield.c", "-o", "yield.so"], cwd=folder)
    addresses = [str(folder / name) for name in ("even", "odd")]
    for address in addresses:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address)
            listener.listen(64)
            server = subprocess.Popen(
                [sys.executable, "-m", __name__, str(listener.fileno())],
                cwd=folder,
                env=environment(LD_PRELOAD=str(folder / "yield.so")),
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        atexit.register(server.communicate, timeout=60)  # The end of its input ends it.
    return {"DENSEDEMO_TEST_FORK_SERVERS": os.pathsep.join(addresses)}


def preload():
    """Imports what most programs need. It creates no tensor, so each of them starts afresh."""
    from densedemo.runtime import loading

    loading.load_tensorflow(verbose=False)
    for name in PRELOADED:
        importlib.import_module(f"densedemo.{name}")
    gc.freeze()


def next_connection(listener):
    """Returns each connection in a child of its own. The server itself exits at the end of its input."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with listener:
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection
            connection.close()
    os._exit(0)


def report_to_client(connection, pid):
    """Tells the client the program's id, and then its status. The program dies with its client."""
    with contextlib.suppress(OSError):
        connection.sendall(b"%d\n" % pid)
        if connection in select.select([connection, os.pidfd_open(pid)], [], [])[0]:
            os.killpg(pid, signal.SIGKILL)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    os._exit(0)


def run_program(streams, command, env, folder):
    import numpy as np

    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    np.random.seed()
    os.chdir(folder)
    os.environ.update(env)
    for name in os.environ.keys() - env.keys():
        del os.environ[name]

    is_module = command[1] == "-m"
    sys.orig_argv, sys.argv = command, command[1 + is_module :]
    first = folder if is_module else os.path.dirname(os.path.abspath(sys.argv[0]))
    sys.path[:1] = [first, *env["PYTHONPATH"].split(os.pathsep)]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


def main(descriptor):
    preload()
    with next_connection(socket.socket(fileno=int(descriptor))) as connection:
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
        request = json.loads(connection.makefile().readline())
        if pid := os.fork():
            report_to_client(connection, pid)
    run_program(streams, **request)


if __name__ == "__main__":
    main(*sys.argv[1:])
