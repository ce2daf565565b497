"""The benchmark's machinery. No test here depends on a speed."""

import json
import os
import re
import xml.etree.ElementTree as ET

import pytest

from densedemo.bench import results
from densedemo.bench.suite import built_in_names, load_suite
from densedemo.errors import DenseDemoError
from tests.support import processes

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
    done = processes.python(*command, cwd=folder, check=False, DENSEDEMO_PEER_PYTHON="")
    return folder / "out", done, json.loads((folder / "out/bench.json").read_text())


def test_failures_limits_and_regressions_fail_the_command_and_the_rest_go_on(benched):
    _, done, bench = benched
    assert [(case["label"], case["status"]) for case in bench["cases"]] == [
        ("a <b>: run_sok_mirrored plugin_adam workers=1", "ok"),
        ("a <b>: run_sok_mirrored plugin_adam workers=2", "ok"),
        ("broken: run_sok_mpi plugin_adam", "failed"),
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


def test_the_report_is_whole_and_keeps_text_as_text(benched):
    html = (benched[0] / "report.html").read_text()
    assert "<script" not in html and "<b>" not in html and "a &lt;b&gt;" in html
    assert not re.search(r"(src|href)=|url\(", html)
    for section in ("Targets", "Throughput", "Phases", "Scaling", "Loss", "Hardware and versions"):
        assert f"<h2>{section}</h2>" in html
    assert len([ET.fromstring(svg) for svg in re.findall(r"<svg.*?</svg>", html)]) == 5


def test_repeats_give_a_median_and_a_range():
    records = [
        {"step_ms": {"median": ms}, "samples_per_second": 1000 / ms, "peak_rss_mb": [5, 7]}
        for ms in (4, 1, 2)
    ]
    result = results.summarise(load_suite("quick").cases[0], records, "ok", None)
    assert result["figures"]["samples_per_second"] == {"median": 500, "min": 250, "max": 1000}
    before = {"samples_per_second": {"median": 900, "min": 550, "max": 950}}
    assert [bool(results.regressions(result, before, t)) for t in (0.1, 0.05)] == [False, True]


def test_the_built_in_suites_load():
    assert built_in_names() == ["dlrm", "embedding", "ncf", "quick", "scaling", "switches"]
    assert all(load_suite(name).cases for name in built_in_names())


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("[[case]", "not a valid suite"),
        ("repeats = 2", r"needs a \[\[case\]\]"),
        ("[[case]]\nrunner = 'run_it'", "must be one of run_tf"),
        ("[[case]]\nrunner = 'run_tf'\nmin = { speed = 1 }", "'speed' is not one of the figures"),
        ("[[case]]\nrunner = 'run_tf'\n[[case]]\nrunner = 'run_tf'", "different names"),
        ("[[case]]\nrunner = 'native'\nworkers = 2", "cannot have 2 workers"),
    ],
)
def test_a_bad_suite_is_refused(here, text, phrase):
    (here / "suite.toml").write_text(text)
    with pytest.raises(DenseDemoError, match=phrase):
        load_suite("suite.toml")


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
