"""Runs a whole suite, judges its cases, and fills the output folder."""

import platform
import shutil
import sys
from pathlib import Path

from densedemo import __version__, console
from densedemo.bench.execution import Executor
from densedemo.bench.report import render
from densedemo.bench.results import CaseResult, Results, measure_ratio, read_baseline
from densedemo.bench.suite import Suite
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, scratch_folder, staged
from densedemo.runtime.host import machine, nvml


def run_suite(
    suite: Suite,
    folder: Path,
    *,
    baseline: Path | None,
    tolerance: float,
    timeout: float,
    peer_python: str | None,
) -> Results:
    """Runs a suite, writes its results into `folder`, and returns them.

    A case that fails is noted in the results, and the others still run.
    """
    if peer_python and not shutil.which(peer_python):
        raise DenseDemoError(f"--peer_python {peer_python} is no program. Name a Python.")
    earlier = read_baseline(baseline) if baseline else {}
    if baseline and not any(case.label in earlier for case in suite.cases):
        raise DenseDemoError(f"{baseline} has none of these cases. Give a run of the same suite.")
    if (folder / "cases").exists():
        raise DenseDemoError(f"{folder} holds an earlier benchmark. Choose another --output_dir.")
    for name in ("bench.json", "report.html", "throughput.svg"):
        if (folder / name).exists():
            raise DenseDemoError(f"{folder} has a {name} already. Choose another --output_dir.")
    check_writable(folder / "bench.json")

    with scratch_folder(folder.resolve()) as scratch:
        executor = Executor(scratch, peer_python or sys.executable, timeout)
        cases = _run_cases(suite, executor, folder / "cases")
    for result in cases:
        if result.status == "ok":
            regressions = result.regressions(earlier.get(result.case.label, {}), tolerance)
            result.problems = result.broken_limits() + regressions
    results = _summarise(suite, cases)
    _write(folder / "bench.json", results.to_json())
    for name, text in render.as_files(results).items():
        _write(folder / name, text)
    return results


def _run_cases(suite: Suite, executor: Executor, folder: Path) -> list[CaseResult]:
    """Runs all repeats. The cases take turns, so that a machine whose speed drifts treats them alike."""
    results = [CaseResult(case) for case in suite.cases]
    for result in results:
        if reason := executor.missing_software(result.case):
            result.status, result.reason = "absent", reason
    for repeat in range(1, suite.repeats + 1):
        for i, result in enumerate(results):
            if result.status == "ok":
                console.info(f"Repeat {repeat} of {suite.repeats}: {result.case.label}")
                try:
                    result.records.append(executor.run(result.case, folder / f"{i}-{repeat}"))
                except DenseDemoError as error:
                    result.status, result.reason = "failed", str(error)
                    console.warn(f"It failed: {error}")
    return results


def _summarise(suite: Suite, cases: list[CaseResult]) -> Results:
    ratios = [measure_ratio(ratio, cases) for ratio in suite.ratios]
    hardware = {
        "cpu": machine.cpu_name(),
        "cores": machine.usable_cores(),
        "memory_gb": round(machine.memory_bytes() / 2**30, 1),
        "gpus": len(nvml.gpus()),
        "platform": platform.platform(),
    }
    versions = {"densedemo": __version__}
    for result in cases:
        for record in result.records:
            versions |= {name: version for name, version in record.versions.items() if version}
    return Results(suite.name, suite.description, suite.repeats, cases, ratios, hardware, versions)


def _write(path: Path, text: str) -> None:
    with staged(path) as temporary:
        temporary.write_text(text, "utf-8")
