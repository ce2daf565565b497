"""Build, check and time the CUDA core on a GPU, and write one report.

Each stage has a process and a time limit of its own, and the report is written anew after each.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from densedemo.bench import processes
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, staged
from densedemo.runtime.host import cuda_toolkits
from tools.gpu_check import attention, report, workloads
from tools.gpu_check.report import Outcome, Record
from tools.gpu_check.stages import RECORD

STAGES = ("conformance", "sanitizer", "generator", "benchmark")
# Time limits. The benchmark has what the other stages leave of the whole.
_SECONDS = {"machine": 45, "build": 150, "conformance": 120, "generator": 120}
_ALL_SECONDS = 465
_SANITIZER_OPTIONS = ("--error-exitcode=9", "--report-api-errors=no")
# The conformance cases that each tool of compute-sanitizer watches.
_SANITIZED = {
    "memcheck": [
        "extreme_keys",
        "every_kind_of_bag",
        "hot_key",
        "erase",
        "pairwise_dots",
        *attention.LAYERS,
    ],
    "racecheck": ["pairwise_dots"],  # it watches shared memory, which no other kernel has
    "synccheck": ["hot_key", "pairwise_dots", *attention.LAYERS],
}


class Check:
    """Runs the stages that the flags choose, and keeps their outcomes by title."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self._args, self._core = args, folder / "core.so"
        self._deadline = time.monotonic() + _ALL_SECONDS
        self.outcomes: dict[str, Outcome] = {}

    def run(self) -> None:
        args = self._args
        for stage in ("machine", "build"):
            self._report({stage: self._run_stage(stage)})
            if not self.outcomes[stage].passed:
                return
        runs = {}
        with ThreadPoolExecutor(len(STAGES) + len(_SANITIZED)) as threads:
            for stage in ("conformance", "generator"):
                if stage in args.only:
                    runs[stage] = threads.submit(self._run_stage, stage)
            if "sanitizer" in args.only and (sanitizer := _find_sanitizer()):
                for tool, names in _SANITIZED.items():
                    wrapper = [sanitizer, f"--tool={tool}", *_SANITIZER_OPTIONS]
                    run = threads.submit(self._run_stage, "conformance", names, wrapper)
                    runs[f"compute-sanitizer {tool}"] = run
            elif "sanitizer" in args.only:
                self._report({"compute-sanitizer": Outcome([], 0, "it was not found", ran=False)})
        self._report({title: run.result() for title, run in runs.items()})
        if "benchmark" in args.only:  # alone on the GPU
            self._report({"benchmark": self._run_stage("benchmark", args.workloads)})

    def _report(self, outcomes: dict[str, Outcome]) -> None:
        self.outcomes |= outcomes
        for title, outcome in outcomes.items():
            print(f"{title}: {outcome.verdict}", flush=True)
        with staged(self._args.output) as file:
            file.write_text(report.as_markdown(self.outcomes, self._args.host))

    def _run_stage(
        self, stage: str, names: Sequence[str] = (), wrapper: Sequence[str] = ()
    ) -> Outcome:
        """Runs a stage. `names` picks among its cases, and `wrapper` is a command to run it under."""
        where = "host" if self._args.host else "gpu"
        module = [sys.executable, "-m", "tools.gpu_check.stages"]
        command = [*wrapper, *module, stage, where, str(self._core), *names]
        env = os.environ | {"PYTHONOPTIMIZE": ""}  # the checks are assertions
        started = time.monotonic()
        seconds = min(_SECONDS.get(stage, _ALL_SECONDS), self._deadline - started)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            status = processes.run(command, env, output, seconds)
            output.seek(0)
            lines = output.read().splitlines()
        problems = {None: "it ran out of time", 0: ""}
        problem = problems.get(status, f"it ended with status {status}")
        records = [
            Record.from_json(line[len(RECORD) :]) for line in lines if line.startswith(RECORD)
        ]
        log = [line for line in lines if not line.startswith(RECORD)]
        return Outcome(records, time.monotonic() - started, problem, "\n".join(log[-40:]))


def _find_sanitizer() -> str | None:
    folders = [*os.get_exec_path(), *(str(home / "bin") for home in cuda_toolkits.homes())]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.gpu_check", description=__doc__, allow_abbrev=False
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
    needed = {"cupy": not args.host, "torch": "benchmark" in args.only}
    if missing := [name for name in needed if needed[name] and not importlib.util.find_spec(name)]:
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
