"""Runs one case once, in fresh processes."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

import densedemo
from densedemo import plugins
from densedemo.bench import processes
from densedemo.bench.cases import PROGRAMS, Case
from densedemo.bench.results import Record
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import allocator, machine

_OPEN_MPI_DEFAULTS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


class Executor:
    """Runs cases, and keeps the data files that it generates for them in the folder `scratch`."""

    def __init__(self, scratch: Path, peer_python: str, timeout: float) -> None:
        self._scratch = scratch
        self._peer_python = peer_python
        self._timeout = timeout
        self._data_files: dict[frozenset[str], Path] = {}  # by the flags of gen-data
        # With this folder on their path, the peers see this package and none of its dependencies.
        (scratch / "densedemo").symlink_to(Path(densedemo.__file__).parent)

    def missing_software(self, case: Case) -> str | None:
        """Returns why the case cannot run here, or None if it can."""
        if module := case.peer_library:
            is_there = _has_module(self._peer_python, module)
            return None if is_there else f"{module} is not installed; see --peer_python"
        needs_sok = case.settings.get("engine") == "nvidia"
        if needs_sok and not machine.try_import("sparse_operation_kit")[0]:
            return "NVIDIA's sparse_operation_kit does not import"
        if (name := case.settings.get("allocator")) and allocator.is_missing(name):
            return f"{name} is not installed"
        if case.runner == "run_sok_horovod":
            return None if importlib.util.find_spec("horovod") else "Horovod is not installed"
        if case.uses_mpi:
            is_there = bool(shutil.which("mpiexec") and importlib.util.find_spec("mpi4py"))
            return None if is_there else "MPI is not installed"
        return None

    def run(self, case: Case, folder: Path) -> Record:
        """Runs a case into a new folder, and returns its record. A failure raises DenseDemoError."""
        folder.mkdir(parents=True)
        log = folder / "log.txt"
        data = [f"--data_filename={self._data_file(case.data, log)}"] if case.data else []
        env = {"PYTHONPATH": str(self._scratch)} if case.peer_library else {}
        self._call([*self._command(case), *data, f"--output_dir={folder}"], log, **env)
        record = json.loads((folder / "run.json").read_text())
        if not record["step_ms"]:
            raise DenseDemoError("it took no step")
        return msgspec.convert(record, Record)

    def _command(self, case: Case) -> list[str]:
        runner = case.runner
        workers = str(case.workers)
        flags = _flags({k: v for k, v in case.settings.items() if k not in ("runner", "workers")})
        mpiexec = ["mpiexec", "--bind-to", "none", "-n", workers] if case.uses_mpi else []
        if program := PROGRAMS.get(runner):
            python = self._peer_python if program.peer_library else sys.executable
            module = f"densedemo.bench.{program.module}"
            return [
                *mpiexec,
                python,
                "-m",
                module,
                f"--engine={runner}",
                f"--workers={workers}",
                *flags,
            ]
        command = [sys.executable, "-m", f"densedemo.{runner}", *flags]
        if runner == "run_sok_mirrored":
            return [*command, f"--num_devices={workers}"]
        if case.workers == 1:
            return command
        for added in plugins.runners():
            if added.name == runner and added.workers_flag:
                return [*command, f"--{added.workers_flag}={workers}"]
        if runner == "run_sok_horovod":
            horovodrun = [sys.executable, "-m", "horovod.runner.launch"]
            return [*horovodrun, "-np", workers, "-H", f"localhost:{workers}", *command]
        return [*mpiexec, *command]

    def _data_file(self, settings: dict[str, object], log: Path) -> Path:
        """Returns the file that gen-data makes with these flags. Cases with the same flags share it."""
        flags = _flags(settings)
        unused_name = self._scratch / f"{len(self._data_files)}.file"
        path = self._data_files.setdefault(frozenset(flags), unused_name)
        if not path.exists():
            gen_data = [sys.executable, "-m", "densedemo", "gen-data"]
            self._call([*gen_data, *flags, f"--filename={path}"], log)
        return path

    def _call(self, command: list[str], log: Path, **env: str) -> None:
        with open(log, "a") as output:
            print(shlex.join(command), file=output, flush=True)
            env = _OPEN_MPI_DEFAULTS | dict(os.environ) | env
            status = processes.run(command, env, output, self._timeout)
        if status is None:
            raise DenseDemoError(f"it ran for over {self._timeout:g} s; see {log}")
        if status:
            lines = log.read_text(errors="replace").strip().splitlines()
            reason = next((line for line in lines if "[ERROR]" in line), lines[-1])
            raise DenseDemoError(f"{reason.split('[ERROR]: ')[-1]} (status {status}; see {log})")


def _flags(settings: dict[str, object]) -> list[str]:
    """Returns settings as flags. True gives a switch, and False leaves the flag out."""
    chosen = {name: value for name, value in settings.items() if value is not False}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in chosen.items()]


def _has_module(python: str, module: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0
