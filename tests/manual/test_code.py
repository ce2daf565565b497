"""Runs the code in the manual: every `python` block, and the tutorial's `sh` blocks.

A `text` block in the tutorial is output of the `sh` block before it, and `...` marks a gap in it.
"""

import csv
import json
import re

import numpy as np
import pytest

from tests.manual import pages
from tests.support.data import tool
from tests.support.fork_server import forked
from tests.support.processes import ROOT, python, run

pytestmark = pytest.mark.slow

TUTORIAL = "docs/tutorial.md"
NEXT_BLOCK = "--- next block ---"


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    """What each page's Python printed."""
    folder = tmp_path_factory.mktemp("pages")
    assert tool("gen-data", "--filename", folder / "data.file") == 0
    python("-m", "tests.manual.run_python", cwd=folder, **forked())
    return json.loads((folder / "printed.json").read_text())


def test_the_readmes_program_learns(printed):
    losses = [float(line) for line in re.findall(r"^\d\S*$", printed["README.md"], re.MULTILINE)]
    assert len(losses) == 50
    assert losses[0] > 0.6 and losses[-1] < 0.1


def test_the_next_item_program_learns(printed):
    (hits,) = re.findall(r"'hr_at_10': ([\d.]+)", printed["docs/next-item.md"])
    assert float(hits) > 0.7


def test_the_librarys_program_learns(printed):
    (auc,) = re.findall(r"AUC (\S+)", printed["docs/library.md"])
    assert float(auc) > 0.8


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    """The folder that the tutorial works in, and the output of each of its `sh` blocks."""
    checkout = tmp_path_factory.mktemp("checkout")
    (checkout / "examples").symlink_to(ROOT / "examples")
    script = f"echo '{NEXT_BLOCK}'\n".join(block.content for block in pages.blocks(TUTORIAL, "sh"))
    done = run(["bash", "-euo", "pipefail", "-c", script], cwd=checkout, timeout=500, **forked())
    return checkout / "runs/tutorial", done.stdout.split(NEXT_BLOCK)


def without_decimals(text):
    """Its lines. Losses and sizes in MB depend on the machine; counts and words do not."""
    lines = (re.sub(r"[\d,]+\.\d+", "#", " ".join(line.split())) for line in text.splitlines())
    return [line for line in lines if line not in ("", "...")]


def test_the_tutorials_commands_print_what_it_shows(tutorial):
    for shown, output in zip(pages.blocks(TUTORIAL, "text"), tutorial[1], strict=True):
        remaining = iter(without_decimals(output))
        for line in without_decimals(shown.content):
            assert line in remaining, f"{line!r} is missing or out of order in:\n{output}"


def test_the_tutorials_model_is_as_good_as_it_shows(tutorial):
    shown = re.findall(r"auc=([\d.]+)", (ROOT / TUTORIAL).read_text())
    reached = re.findall(r"auc=([\d.]+)", "".join(tutorial[1]))
    assert len(shown) == 2
    np.testing.assert_allclose(np.float64(reached), np.float64(shown), atol=0.02)


def test_plain_tensorflow_gives_the_tutorials_scores(tutorial):
    folder, _ = tutorial
    (query,) = pages.blocks(TUTORIAL, "python")
    no_densedemo = "import sys; sys.modules['densedemo'] = None\n"
    output = python("-c", no_densedemo + query.content, cwd=folder).stdout
    (answer,) = re.findall(r"^\[([\d. ]+)\]$", output, re.MULTILINE)
    with open(folder / "scores.csv") as file:
        scores = [float(row["clicked_probability"]) for row in csv.DictReader(file)]
    np.testing.assert_allclose(np.float64(answer.split()), scores[:2], atol=1e-5)


def test_the_tutorials_curl_gets_that_score_too(tutorial):
    folder, outputs = tutorial
    (prediction,) = json.loads(re.search(r'{"predictions.*}', outputs[-1])[0])["predictions"]
    with open(folder / "scores.csv") as file:
        score = float(next(csv.DictReader(file))["clicked_probability"])
    assert prediction["clicked_probability"] == pytest.approx(score, abs=1e-5)
