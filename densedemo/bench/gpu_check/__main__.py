"""Build, check and time the CUDA core on a GPU, and write one report.

Each stage has a process and a time limit of its own, and the report is written anew after each.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from densedemo.bench.gpu_check import report, workloads
from densedemo.bench.gpu_check.report import Outcome
from densedemo.bench.gpu_check.stages import RECORD
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, staged
from densedemo.runtime.host import cuda_toolkits

STAGES = ("conformance", "sanitizer", "generator", "benchmark")
_SECONDS = {"machine": 45, "build": 150, "checks": 120}  # the benchmark has what is left
_ALL_SECONDS = 465
_SANITIZED = {
    "memcheck": ["extreme_keys", "every_kind_of_bag", "hot_key", "erase", "pairwise_dots"],
    "racecheck": ["pairwise_dots"],  # it watches shared memory, which no other kernel has
    "synccheck": ["hot_key", "pairwise_dots"],
}


class Check:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._args, self._core = args, folder / "core.so"
        self._deadline = time.monotonic() + _ALL_SECONDS
        self.outcomes: dict[str, Outcome] = {}

    def run(self) -> None:
        args = self._args
        for stage in ("machine", "build"):
            self._note({stage: self._stage(stage, [], _SECONDS[stage])})
            if not self.outcomes[stage].passed:
                return
        checks: dict[str, tuple[str, list[str], list[str]]] = {
            name: (name, [], []) for name in ("conformance", "generator") if name in args.only
        }
        sanitizer = _find_sanitizer() if "sanitizer" in args.only else None
        for tool, names in _SANITIZED.items() if sanitizer else []:
            options = [f"--tool={tool}", "--error-exitcode=9", "--report-api-errors=no"]
            checks[f"compute-sanitizer {tool}"] = "conformance", names, [str(sanitizer), *options]
        if "sanitizer" in args.only and not sanitizer:
            self._note({"compute-sanitizer": Outcome([], 0, "it was not found", ran=False)})
        with ThreadPoolExecutor(len(checks) or 1) as threads:
            runs = {
                title: threads.submit(self._stage, stage, names, _SECONDS["checks"], wrapper)
                for title, (stage, names, wrapper) in checks.items()
            }
        self._note({title: run.result() for title, run in runs.items()})
        if "benchmark" in args.only:  # alone on the GPU
            self._note({"benchmark": self._stage("benchmark", args.workloads, _ALL_SECONDS)})

    def _note(self, outcomes: dict[str, Outcome]) -> None:
        self.outcomes |= outcomes
        for title, outcome in outcomes.items():
            print(f"{title}: {outcome.verdict}", flush=True)
        with staged(self._args.output) as file:
            file.write_text(report.as_markdown(self.outcomes, self._args.host))

    def _stage(
        self, stage: str, names: Sequence[str], seconds: float, wrapper: Sequence[str] = ()
    ) -> Outcome:
        where = "host" if self._args.host else "gpu"
        module = [sys.executable, "-m", "densedemo.bench.gpu_check.stages"]
        started, problem = time.monotonic(), ""
        with subprocess.Popen(
            [*wrapper, *module, stage, where, str(self._core), *names],
            env=os.environ | {"PYTHONOPTIMIZE": ""},  # the checks are assertions
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        ) as process:
            try:
                process.communicate(timeout=max(0, min(seconds, self._deadline - started)))
            except subprocess.TimeoutExpired:
                problem = "it ran out of time"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            lines = process.communicate()[0].splitlines()
        records = [json.loads(line[len(RECORD) :]) for line in lines if line.startswith(RECORD)]
        if process.returncode:
            problem = problem or f"it ended with status {process.returncode}"
        log = [line for line in lines if not line.startswith(RECORD)]
        return Outcome(records, time.monotonic() - started, problem, "\n".join(log[-40:]))


def _find_sanitizer() -> str | None:
    beside_nvcc = [str(home / "bin") for home in cuda_toolkits.homes()]
    return shutil.which(
        "compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *beside_nvcc])
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m densedemo.bench.gpu_check", description=__doc__
    )
    add = parser.add_argument
    add("--output", type=Path, default=Path("runs/gpu-check.md"), help="default: %(default)s")
    add("--host", action="store_true", help="rehearse on the emulator, with small workloads")
    add("--only", nargs="+", choices=STAGES, default=STAGES, help="the stages after the build")
    add("--workloads", nargs="+", default=[], metavar="TEXT", help="those with this in their names")
    args = parser.parse_args()
    if not workloads.named(args.workloads):
        names = "; ".join(workload.name for workload in workloads.all_workloads())
        parser.error(f"--workloads matches none of these: {names}")
    needed = ["cupy"] * (not args.host) + ["torch"] * ("benchmark" in args.only)
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(
            f"{sys.executable} lacks {' and '.join(missing)}. Name another with `make gpu-check "
            "PYTHON=...`; --host needs no CuPy, and only the benchmark needs PyTorch."
        )
    try:
        check_writable(args.output)
    except DenseDemoError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder:
        check = Check(args, Path(folder))
        check.run()
    print(f"\n{report.as_markdown(check.outcomes, args.host)}\nThis report is in {args.output}")
    return int(any(outcome.ran and not outcome.passed for outcome in check.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
