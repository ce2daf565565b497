"""`make gpu-check`, rehearsed on the emulator where only what it may count on can be imported."""

import importlib.util
import json
import os
import re
import sys
from dataclasses import asdict

import pytest

from densedemo.kernels import build, compilers
from tests.support.processes import ROOT, python, run
from tools.gpu_check import stages
from tools.gpu_check.report import Outcome, Record, Timing, as_markdown

ONLY_NUMPY = """
import sys

class Refuse:
    def find_spec(self, name, path, target=None):
        allowed = {*sys.stdlib_module_names, "densedemo", "tools", "numpy"}
        if path is None and name not in allowed and name[0] != "_":
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Refuse())
"""
# It stands in for NVIDIA's program: it notes its options, and runs the rest.
SANITIZER = """#!/bin/sh
echo "$1 $2" >> "$0.calls"
[ "$1" != --tool=racecheck ] || { echo "========= Race reported"; exit 9; }
shift 3
exec "$@"
"""
# It stands in for the compiler, where the kernel cache has the result of just this command.
CACHED_COMPILER = """#!/bin/sh
for output; do :; done
[ "$*" = "{flags} -o $output" ] && cp {core} "$output"
"""


def gpu_check(folder, interpreter, *flags, **env):
    arguments = f"GPU_CHECK_ARGS=--output={folder}/report.md {' '.join(flags)}"
    done = run(["make", "gpu-check", f"PYTHON={interpreter}", arguments], ROOT, 480, False, **env)
    return done, (folder / "report.md").read_text()


def test_it_and_the_peers_import_no_other_library_and_nothing_of_training():
    code = """
from tools.gpu_check import __main__, stages, workloads
from densedemo.runtime.host import machine
machine.usable_cores(), machine.peak_rss_mb(), *stages.describe_machine(stages.np, None, [])
print(len(workloads.all_workloads()), "densedemo.training" in sys.modules)
"""
    assert python("-c", ONLY_NUMPY + code).stdout == "19 False\n"


def test_timings_reach_the_report_with_their_targets():
    timing = Timing([1, 2, 3], [1, 1, 1], [8, 8, 8], [24, 0, 0], 10**6, 10**9, 1.5, 3)
    sent = [Record(copy_bytes_per_second=1e12), Record("ten", timing=timing), Record("bad", "why")]
    records = [Record.from_json(json.dumps(asdict(record))) for record in sent]
    text = as_markdown({"benchmark": Outcome(records, 1)}, on_host=False)
    row = "| ten | 2.000 ±50% | 1.000 ±0% | 8.000 ±0% | 4.00× | 0.5 | 50% | 24, 0, 0 |"
    assert f"{row} 1.5 ms **missed**; 3× met |" in text
    assert "FAILED (1 of 2 cases, 1 s)" in text and "## Failed: benchmark: bad\n\n    why" in text


def test_a_stage_knows_the_cores_words_for_an_error_of_cuda():
    sources = (compilers.SOURCES / "cuda").rglob("*.cu*")
    assert any(f'"{stages.CUDA_ERROR}' in source.read_text() for source in sources)


@pytest.mark.parametrize(
    "checks",
    [
        pytest.param(["generator"], marks=pytest.mark.slow),
        pytest.param(["conformance", "generator"], marks=pytest.mark.release),
    ],
)
def test_one_stage_that_fails_is_reported_and_the_others_run(tmp_path, checks):
    (tmp_path / "sitecustomize.py").write_text(ONLY_NUMPY)
    (tmp_path / "compute-sanitizer").write_text(SANITIZER)
    (tmp_path / "compute-sanitizer").chmod(0o755)
    env = {"PYTHONPATH": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    if "conformance" not in checks:  # the other case runs the real compiler
        (emulated := build.emulated()).build(print)
        script = CACHED_COMPILER.format(
            flags=" ".join(compilers.EMULATED_CORE), core=emulated.core.path
        )
        (tmp_path / "cxx").write_text(script)
        (tmp_path / "cxx").chmod(0o755)
        env["CXX"] = str(tmp_path / "cxx")
    flags = ["--host", "--only", "sanitizer", *checks]
    done, report = gpu_check(tmp_path, sys.executable, *flags, **env)
    assert done.returncode
    results = dict(re.findall(r"^\| ([\w -]+) \| (passed|FAILED)", report, re.MULTILINE))
    assert results.pop("compute-sanitizer racecheck") == "FAILED" and "Race reported" in report
    sanitizers = ["compute-sanitizer memcheck", "compute-sanitizer synccheck"]
    assert results == dict.fromkeys(["machine", "build", *checks, *sanitizers], "passed"), report
    assert (tmp_path / "compute-sanitizer.calls").read_text().count("--error-exitcode=9") == 3


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [("", "lacks cupy and torch. Name another"), ("--workloads nope", "none of these: ten tables")],
)
def test_a_mistake_is_named_before_anything_is_built(flags, phrase):
    arguments = [f"PYTHON={sys.executable}", f"GPU_CHECK_ARGS={flags}"]
    if not flags and any(map(importlib.util.find_spec, ("cupy", "torch"))):
        pytest.skip("this Python has CuPy or PyTorch")
    done = run(["make", "gpu-check", *arguments], ROOT, check=False)
    assert done.returncode and phrase in done.stdout and "Traceback" not in done.stdout


@pytest.mark.release
def test_every_workload_agrees_with_pytorch_and_is_timed(tmp_path):
    if not (peer := os.environ.get("DENSEDEMO_PEER_PYTHON")):
        pytest.skip("DENSEDEMO_PEER_PYTHON does not name a Python with PyTorch")
    done, report = gpu_check(tmp_path, os.path.abspath(peer), "--host", "--only", "benchmark")
    assert done.returncode == 0, done.stdout
    assert len(re.findall(r"\| \d+, \d+, 0 \|", report)) == 18
