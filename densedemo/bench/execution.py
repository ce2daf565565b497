"""Runs one case once, in fresh processes."""

import functools
import hashlib
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import densedemo
from densedemo.bench.suite import PROGRAMS, Case
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import machine
from densedemo.training.config import RUNNERS

_PEER_MODULES = {"pytorch": "torch", "fbgemm": "fbgemm_gpu", "torchrec": "torchrec"}
_GRACE_SECONDS = 5


def as_flags(settings: dict[str, Any]) -> list[str]:
    chosen = {name: value for name, value in settings.items() if value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen.items()]


class Executor:
    def __init__(self, scratch: Path, peer_python: str, timeout: float) -> None:
        self._scratch, self._peer_python, self._timeout = scratch, peer_python, timeout
        # The peers' environment sees this package, and nothing else of ours.
        (scratch / "path").mkdir()
        (scratch / "path" / "densedemo").symlink_to(Path(densedemo.__file__).parent)

    def lack(self, case: Case) -> str | None:
        """Why the case cannot run here, if it cannot."""
        if module := _PEER_MODULES.get(case.runner):
            found = _has_module(self._peer_python, module)
            return None if found else f"{module} is not installed; see --peer_python"
        if (
            case.settings.get("engine") == "nvidia"
            and not machine.try_import("sparse_operation_kit")[0]
        ):
            return "NVIDIA's sparse_operation_kit does not import"
        if case.runner == "run_sok_horovod":
            return None if importlib.util.find_spec("horovod") else "Horovod is not installed"
        if case.runner in ("run_tf", "run_sok_mpi") and case.workers > 1:
            found = bool(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"))
            return None if found else "MPI is not installed"
        return None

    def run(self, case: Case, folder: Path) -> dict[str, Any]:
        """The case's run.json. Raises DenseDemoError with the reason if it fails."""
        folder.mkdir(parents=True)
        env = {
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
        } | dict(os.environ)
        if case.runner in _PEER_MODULES:
            env["PYTHONPATH"] = str(self._scratch / "path")
        data = [f"--data_filename={self._data_file(case.data, folder)}"] if case.data else []
        self._call([*self._command(case), *data, f"--output_dir={folder}"], env, folder / "log.txt")
        record: dict[str, Any] = json.loads((folder / "run.json").read_text())
        if not record["step_ms"]:
            raise DenseDemoError("it took no step")
        return record

    def _command(self, case: Case) -> list[str]:
        runner, workers = case.runner, str(case.workers)
        flags = as_flags({k: v for k, v in case.settings.items() if k not in ("runner", "workers")})
        if runner not in RUNNERS:
            python = self._peer_python if runner in _PEER_MODULES else sys.executable
            own = {"torchrec": [f"--workers={workers}"], "matmuls": []}.get(
                runner, [f"--engine={runner}"]
            )
            return [python, "-m", f"densedemo.bench.programs.{PROGRAMS[runner]}", *own, *flags]
        command = [sys.executable, "-m", f"densedemo.{runner}", *flags]
        if runner == "run_sok_mirrored":
            return [*command, f"--num_devices={workers}"]
        if case.workers == 1:
            return command
        if runner == "run_sok_horovod":
            horovodrun = [sys.executable, "-m", "horovod.runner.launch"]
            return [*horovodrun, "-np", workers, "-H", f"localhost:{workers}", *command]
        return ["mpiexec", "--bind-to", "none", "-n", workers, *command]

    def _data_file(self, settings: dict[str, Any], folder: Path) -> Path:
        flags = as_flags(settings)
        path = (
            self._scratch / f"{hashlib.sha256(repr(sorted(flags)).encode()).hexdigest()[:16]}.file"
        )
        if not path.exists():
            command = [sys.executable, "-m", "densedemo", "gen-data", *flags, f"--filename={path}"]
            self._call(command, dict(os.environ), folder / "log.txt")
        return path

    def _call(self, command: list[str], env: dict[str, str], log: Path) -> None:
        with open(log, "a") as output:
            print(shlex.join(command), file=output, flush=True)
            process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
            try:
                process.wait(self._timeout)
            except subprocess.TimeoutExpired:
                raise DenseDemoError(f"it ran for over {self._timeout:g} s; see {log}") from None
            finally:
                _end(process)
        if process.returncode:
            lines = log.read_text(errors="replace").strip().splitlines()
            reason = next((line for line in lines if "[ERROR]" in line), lines[-1])
            raise DenseDemoError(
                f"{reason.split('[ERROR]: ')[-1]} (status {process.returncode}; see {log})"
            )


def _end(process: "subprocess.Popen[bytes]") -> None:
    """Gives a launcher a moment to end its ranks, which are outside its process group."""
    for how in (signal.SIGTERM, signal.SIGKILL):
        if process.poll() is None:
            os.killpg(process.pid, how)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)


@functools.cache
def _has_module(python: str, module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0
