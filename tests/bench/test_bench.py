"""The `bench` command, on real processes. No test here depends on a speed."""

import json
import os
import re
import xml.etree.ElementTree as ET

import psutil
import pytest

from densedemo.bench import processes as bench_processes
from tests.support import processes
from tests.support.fork_server import forked

SUITE = """
description = "Tiny <script>alert(1)</script>"
repeats = 1

[[case]]
name = "a <b>"
runner = "run_sok_mirrored"
workers = [1, 2]
dense_units = 8
num_dense_layers = 1
profile = true
eval_fraction = 0.2
data = { global_batch_size = 8, iter_num = 10 }
min = { samples_per_second = 1e-9 }
max = { peak_rss_mb = 1 }

[[case]]
name = "broken"
runner = "run_sok_mpi"
learning_rate = -1

[[case]]
name = "table"
runner = ["native", "fbgemm"]
optimizer = "sgd"
keys = 40
rows = 9
width = 4
steps = 2

[[ratio]]
name = "two over one"
of = { workers = 2 }
over = { name = "a <b>", workers = 1 }
target = 1e9

[[ratio]]
name = "over an absent peer"
of = { runner = "native" }
over = { runner = "fbgemm" }
"""


@pytest.fixture(scope="module")
def benched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    (folder / "mine.toml").write_text(SUITE)
    (folder / "before").mkdir()
    fast = {"samples_per_second": {"median": 2e15, "min": 1e15, "max": 3e15}}
    before = {"cases": [{"label": "table: native sgd", "figures": fast}]}
    (folder / "before/bench.json").write_text(json.dumps(before))
    command = ["-m", "densedemo", "bench", "mine.toml", "--output_dir=out", "--baseline=before"]
    done = processes.python(*command, cwd=folder, check=False, DENSEDEMO_PEER_PYTHON="", **forked())
    return folder / "out", done, json.loads((folder / "out/bench.json").read_text())


@pytest.mark.slow
def test_failures_limits_and_regressions_fail_the_command_and_the_rest_go_on(benched):
    _, done, bench = benched
    assert [(case["label"], case["status"]) for case in bench["cases"]] == [
        ("a <b>: run_sok_mirrored lazy_rmsprop workers=1", "ok"),
        ("a <b>: run_sok_mirrored lazy_rmsprop workers=2", "ok"),
        ("broken: run_sok_mpi lazy_rmsprop", "failed"),
        ("table: native sgd", "ok"),
        ("table: fbgemm sgd", "absent"),
    ]
    processes.assert_one_clear_error(done, "4 of 5 cases")
    for phrase in (
        "past its max of 1",
        "--learning_rate",
        "regressed from 2e+15",
        "fbgemm_gpu is not installed",
    ):
        assert phrase in done.stdout
    assert "past its min" not in done.stdout


@pytest.mark.slow
def test_figures_come_from_the_runs_records(benched):
    folder, _, bench = benched
    one, two = (json.loads((folder / f"cases/{i}-1/run.json").read_text()) for i in (0, 1))
    figures = bench["cases"][1]["figures"]
    assert two["workers"] == 2
    assert figures["latency_ms"]["median"] == two["step_ms"]["median"]
    assert figures["logloss"]["median"] == two["metrics"]["logloss"]
    ratio, absent = bench["ratios"]
    assert ratio["value"] == pytest.approx(one["step_ms"]["median"] / two["step_ms"]["median"])
    assert (ratio["met"], absent["value"]) == (False, None)


@pytest.mark.slow
def test_the_report_draws_the_real_runs(benched):
    html = (benched[0] / "report.html").read_text()
    assert "<script" not in html and "<b>" not in html and "a &lt;b&gt;" in html
    assert not re.search(r"(src|href)=|url\(", html)
    for section in ("Targets", "Throughput", "Phases", "Scaling", "Loss", "Hardware and versions"):
        assert f"<h2>{section}</h2>" in html
    assert len([ET.fromstring(svg) for svg in re.findall(r"(?s)<svg.*?</svg>", html)]) == 5
    assert (benched[0] / "throughput.svg").read_text() in html


def test_a_command_that_outlasts_its_time_is_asked_to_end_and_then_killed(here, monkeypatch):
    monkeypatch.setattr(bench_processes, "_GRACE_SECONDS", 0.3)
    stubborn = "trap 'echo asked' TERM; echo $$; while true; do sleep 0.05; done 2>/dev/null"
    with open("log", "w") as log:
        assert bench_processes.run(["sh", "-c", stubborn], os.environ, log, 1) is None
        assert bench_processes.run(["sh", "-c", "exit 3"], os.environ, log, 60) == 3
    pid, said = (here / "log").read_text().split()
    assert said == "asked" and not psutil.pid_exists(int(pid))


def test_the_other_commands_do_not_wait_for_the_reports_libraries():
    code = "import sys, densedemo.cli; print({'jinja2', 'matplotlib'} & set(sys.modules))"
    assert processes.python("-c", code).stdout == "set()\n"


@pytest.mark.release
@pytest.mark.skipif(
    not os.environ.get("DENSEDEMO_PEER_PYTHON"), reason="DENSEDEMO_PEER_PYTHON is not set"
)
def test_the_peers_run(here):
    (here / "peers.toml").write_text(
        "repeats = 1\n[defaults]\nsteps = 3\n"
        "[[case]]\nrunner = ['pytorch', 'fbgemm']\noptimizer = 'sgd'\nkeys = 40\nrows = 9\nwidth = 4\n"
        "[[case]]\nrunner = 'torchrec'\nworkers = 2\noptimizer = 'rowwise_adagrad'\nglobal_batch_size = 8\n"
        "data = { table_sizes = '9,9', iter_num = 1 }"
    )
    processes.python("-m", "densedemo", "bench", "peers.toml", "--output_dir=out")
    assert {
        case["status"] for case in json.loads((here / "out/bench.json").read_text())["cases"]
    } == {"ok"}
