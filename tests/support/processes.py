"""Starts real commands and real launchers, always with a timeout."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
DEVICE = os.environ.get("DENSEDEMO_TEST_DEVICE", "cpu")  # `make test-gpu` makes it gpu
RUNNERS = ["run_tf", "run_sok_mirrored", "run_sok_mpi", "run_sok_horovod"]
QUICK_START = ROOT / "tests/support/quick_start"
PYTHONPATH = f"{ROOT}:{QUICK_START}"
# The environment for a test of memory, or of how a program starts and ends for a user.
PLAIN_START = {"PYTHONPATH": str(ROOT)}


def require(present, what):
    if not present and os.environ.get("DENSEDEMO_REQUIRE_RUNNERS"):
        pytest.fail(f"{what} is missing; `make setup` installs it")
    if not present:
        pytest.skip(f"{what} is missing; `make setup` installs it")


def environment(**extra):
    return {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": PYTHONPATH,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        **({} if DEVICE == "gpu" else {"CUDA_VISIBLE_DEVICES": "-1"}),
        **extra,
    }


def run(command, cwd=None, timeout=240, check=True, **env):
    """Both streams come back in `stdout`. On a timeout, the command and its children are killed."""
    with subprocess.Popen(
        [str(word) for word in command],
        cwd=cwd,
        env=environment(**env),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except BaseException as error:
            for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            raise AssertionError(f"{command} did not end:\n{process.communicate()[0]}") from error
    assert not check or process.returncode == 0, output
    return subprocess.CompletedProcess(command, process.returncode, output)


def python(*arguments, **options):
    return run([sys.executable, *arguments], **options)


def launcher(runner, workers):
    """What goes before `python` to start this runner's workers."""
    if runner == "run_sok_mirrored":
        return []
    require(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"), "MPI")
    if runner != "run_sok_horovod":
        return ["mpiexec", "--bind-to", "none", "-n", workers]
    require(importlib.util.find_spec("horovod"), "Horovod")
    return ["horovodrun", "-np", workers, "-H", f"localhost:{workers}"]


def project_launcher(runner, workers):
    """The same, through the scripts in launch/."""
    if not launcher(runner, workers):
        return []
    script = "horovodrun.sh" if runner == "run_sok_horovod" else "mpiexec.sh"
    return [ROOT / "launch" / script, "-n", workers]


def runner_command(runner, workers, *flags):
    devices = [f"--num_devices={workers}"] if runner == "run_sok_mirrored" else []
    return [sys.executable, "-m", f"densedemo.{runner}", *devices, *flags]


def run_runner(runner, workers, *flags, **options):
    return run([*launcher(runner, workers), *runner_command(runner, workers, *flags)], **options)


def assert_one_clear_error(done, *phrases):
    errors = [line for line in done.stdout.splitlines() if "[ERROR]" in line]
    assert done.returncode != 0, done.stdout
    assert len(errors) == 1, done.stdout
    assert "Traceback" not in done.stdout, done.stdout
    for phrase in phrases:
        assert phrase in errors[0], done.stdout


def peak_private_mb(*arguments, cwd=None, timeout=240):
    """Runs a Python command and samples its anonymous resident memory."""
    peak = 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, env=environment()) as p:
        for _ in range(timeout * 100):
            with contextlib.suppress(OSError, IndexError):
                status = Path(f"/proc/{p.pid}/status").read_text()
                peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
            with contextlib.suppress(subprocess.TimeoutExpired):
                p.wait(0.01)
                break
        p.kill()
    assert p.returncode == 0
    return peak / 1024
