"""Runs docs/one-day.md on KuaiRand. A `text` block is output of the `sh` block before it."""

import json

import pytest

from tests.manual import pages
from tests.manual.test_code import without_decimals
from tests.support.fork_server import forked
from tests.support.processes import ROOT, run

PAGE = "docs/one-day.md"


@pytest.mark.slow
def test_the_day_passes_its_gate_and_ends_in_an_export(here, real_data, own_cache):
    (here / "examples").symlink_to(ROOT / "examples")
    (here / "kuairand.parquet").symlink_to(real_data / "kuairand.parquet")
    script = "".join(block.content for block in pages.blocks(PAGE, "sh"))
    output = run(["bash", "-euo", "pipefail", "-c", script], timeout=500, **forked()).stdout
    remaining = iter(without_decimals(output))
    for line in without_decimals("".join(block.content for block in pages.blocks(PAGE, "text"))):
        assert line in remaining, f"{line!r} is missing or out of order in:\n{output}"
    report = json.loads((here / "runs/day/report.json").read_text())
    assert report["overall"]["auc/is_click"] > 0.73 and len(report["requirements"]) == 5
    users = report["slices"]["unseen:user_id"]
    assert users["unseen"]["auc/is_click"] < users["seen"]["auc/is_click"]
    assert (here / "runs/day/served/20220504/saved_model.pb").exists()
