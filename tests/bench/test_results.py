"""From made-up records to figures, bench.json and the report."""

import json
import re
import shutil
import xml.etree.ElementTree as ET
from pathlib import Path

import matplotlib
import msgspec
import pytest

from densedemo import charts
from densedemo.bench import cases
from densedemo.bench.report import render
from densedemo.bench.results import (
    CaseResult,
    Figure,
    Record,
    Results,
    measure_ratio,
    read_baseline,
)
from densedemo.bench.suite import Ratio
from densedemo.errors import DenseDemoError

RELEASED = Path(__file__).with_name("released_bench.json")  # as version 0.1.0 wrote it
NAME = r"a <b> $\x^$ & [red] --> 表"


def record(ms, batch_size=1, **changes):
    fields = {
        "config": {"global_batch_size": batch_size},
        "step_ms": {"median": ms},
        "samples_per_second": 1000 / ms,
        "peak_rss_mb": [5, 7],
        "phases_ms": {"lookup": [ms / 4], "other": [3 * ms / 4]},
        "losses": [0.7, None, 0.5],  # run.json has null for a loss that is not finite
    }
    return msgspec.convert(fields | changes, Record)


@pytest.fixture
def results():
    one, two, three = cases.expand({"name": NAME, "runner": "run_tf", "workers": [1, 2, 3]})
    measured = [
        CaseResult(one, records=[record(ms) for ms in (4, 1, 2)]),
        CaseResult(two, records=[record(1)]),
        CaseResult(three, "failed", "<i>broken</i>", [record(1)]),
    ]
    ratio = measure_ratio(Ratio("two over one", {"workers": 2}, {"workers": 1}, 2.5), measured)
    return Results("<u>", "<script>", 3, measured, [ratio], {"cpu": "<s>"}, {"keras": "3"})


def test_repeats_give_a_median_and_a_range(results):
    result = results.cases[0]
    assert result.figures["samples_per_second"] == Figure(500, 250, 1000)
    before = {"samples_per_second": Figure(900, 550, 950), "peak_rss_mb": Figure(5, 4, 6.5)}
    assert result.regressions(before, 0.1) == []
    assert result.regressions(before, 0.05) == [
        "peak_rss_mb regressed from 5 to 7",
        "samples_per_second regressed from 900 to 500",
    ]


@pytest.mark.parametrize(
    ("of", "over", "batch_sizes", "expected"),
    [
        ({"global_batch_size": 1536}, {}, (1536, 1536), 1),
        ({}, {}, (512, 2048), 0.25),  # each from its own data file
        ({"keys": 400, "bag": 20}, {"keys": 100}, (20, 100), 4),
    ],
)
def test_a_ratio_counts_the_work_that_was_done(of, over, batch_sizes, expected):
    measured = [
        CaseResult(*cases.expand({"name": name} | settings), records=[record(2, batch_size)])
        for name, settings, batch_size in zip("ab", (of, over), batch_sizes, strict=True)
    ]
    ratio = measure_ratio(Ratio("r", {"name": "a"}, {"name": "b"}, 2), measured)
    assert (ratio.value, ratio.met) == (expected, expected > 2)


def test_a_ratio_of_the_least_of_a_figure_is_above_1_for_the_smaller():
    def result(name, rss):
        return CaseResult(*cases.expand({"name": name}), records=[record(1, peak_rss_mb=[rss])])

    ratio = Ratio("r", {"name": "a"}, {}, 2, least="peak_rss_mb")
    assert measure_ratio(ratio, [result("a", 8), result("b", 2), result("c", 4)]).value == 0.25


def test_a_limit_on_a_figure_that_the_case_lacks_is_broken():
    (case,) = cases.expand({"name": "a", "runner": "run_tf", "min": {"auc": 0.5, "loss": 0.1}})
    problems = CaseResult(case, records=[record(1)]).broken_limits()
    assert problems == ["it has a min on auc, but gave no such figure"]


def test_the_terminal_gets_aligned_tables_and_then_the_notes(results):
    text = render.as_text(results).replace(f"{NAME}: run_tf adam ", "")
    assert text.splitlines()[2:] == [
        "workers=1   500 ±75%  500.00 ±75%    2.0 ±75%    7 ±0%              loss 0.5000 ±0%",
        "workers=2      1,000     1,000.00         1.0        7                  loss 0.5000",
        "workers=3     failed",
        "",
        "ratio         measured  target",
        "two over one     2.00×    2.5×  missed",
        "",
        "workers=3 failed: <i>broken</i>",
    ]


def test_the_report_is_whole_and_keeps_text_as_text(results):
    files = render.as_files(results)
    html = files["report.html"]
    assert not re.search(r"<(script|b|i|u|s)>", html) and "&lt;i&gt;broken" in html
    assert not re.search(r"(src|href)=|url\(", html)
    for section in ("Targets", "Throughput", "Phases", "Scaling", "Loss", "Hardware and versions"):
        assert f"<h2>{section}</h2>" in html
    svgs = re.findall(r"<svg.*?</svg>\n", html, re.DOTALL)
    assert len(svgs) == 4 and svgs[0] == files["throughput.svg"]
    texts = [[text.text for text in ET.fromstring(svg).iterfind(".//{*}text")] for svg in svgs]
    assert all(any(text.startswith(f"{NAME}: ") for text in chart) for chart in texts)
    assert {"run_tf adam workers=2", "500", "1,000"} <= set(texts[0])
    assert {"lookup", "2.0 ms"} <= set(texts[1]) and "run_tf adam" in texts[2]


def test_a_report_in_which_nothing_ran_has_no_chart(results):
    del results.cases[:2]
    files = render.as_files(results)
    assert list(files) == ["report.html"] and "<svg" not in files["report.html"]


def test_a_chart_is_the_same_whatever_the_users_matplotlibrc():
    rows = [("a", 0, 2.0, 1.0, 3.0)]
    plain = charts.bars("title", rows)
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert charts.bars("title", rows) == plain
        assert matplotlib.rcParams["font.size"] == 30


def test_bench_json_has_the_released_layout_and_either_is_a_baseline(here, results):
    results.cases[1].records[0].losses = [float("nan")]
    released, written = json.loads(RELEASED.read_text()), json.loads(results.to_json())
    assert list(written) == list(released)
    for part in ("cases", "ratios"):
        assert list(written[part][0]) == list(released[part][0])
    assert written["ratios"] == [{"name": "two over one", "value": 2, "target": 2.5, "met": False}]
    assert [(c["runs"], bool(c["figures"])) for c in written["cases"]][1:] == [
        (1, True),
        (0, False),
    ]
    (here / "bench.json").write_text(results.to_json())
    assert read_baseline(here)[results.cases[0].case.label] == results.cases[0].figures
    shutil.copy(RELEASED, here / "bench.json")
    speed = released["cases"][0]["figures"]["samples_per_second"]
    assert read_baseline(here)["table: native sgd"]["samples_per_second"] == Figure(**speed)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("{", "Expecting property name"),
        ('{"cases": [{"label": "a", "figures": {"auc": {"median": 1}}}]}', "field `min`"),
    ],
)
def test_a_bad_baseline_is_refused(here, text, cause):
    if text:
        (here / "bench.json").write_text(text)
    with pytest.raises(DenseDemoError, match=f"no readable bench.json .*{cause}"):
        read_baseline(here)
