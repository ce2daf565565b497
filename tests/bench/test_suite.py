"""Reading suites."""

import pytest

from densedemo.bench import cases
from densedemo.bench.suite import built_in_names, load_suite
from densedemo.errors import DenseDemoError
from densedemo.runner.config import RUNNERS

CASE = "[[case]]\nrunner = 'run_tf'\n"
RATIO = "[[ratio]]\nname = 'r'\n"


@pytest.fixture
def load(here):
    def from_text(text, **options):
        (here / "suite.toml").write_text(text)
        return load_suite("suite.toml", **options)

    return from_text


def test_the_built_in_suites_load():
    assert {
        "balance",
        "dlrm",
        "embedding",
        "ncf",
        "placement",
        "quick",
        "scaling",
        "switches",
    } <= set(built_in_names())
    assert all(load_suite(name).cases for name in built_in_names())


def test_labels_show_the_optimizers_that_the_runners_default_to():
    assert {name: r.default_optimizer for name, r in RUNNERS.items()} == cases.RUNNERS


def test_lists_are_axes_that_labels_show_and_only_picks_by(load):
    text = f"[defaults]\nsteps = 3\nworkers = [1, 2]\n{CASE}xla = [false, true]"
    variants = [f"workers={n}{xla}" for n in (1, 2) for xla in ("", " xla")]
    assert [case.label for case in load(text).cases] == [
        f"suite: run_tf adam {v}" for v in variants
    ]
    picked = load(text, only="2 xla", repeats=7)
    (case,) = picked.cases
    assert case.settings == {"steps": 3, "workers": 2, "runner": "run_tf", "xla": True}
    assert (picked.repeats, load(text).repeats) == (7, 3)
    with pytest.raises(DenseDemoError, match="no case of suite has 'nope' in its label"):
        load(text, only="nope")


def test_loosely_typed_values_are_taken(load):
    defaults = "\ufeffdescription = 5\n[ratio]\n[defaults]\ndata = { iter_num = 1 }\n"
    suite = load(f"{defaults}{CASE}name = 7\nworkers = '2'\ndata = false\nmin = {{ auc = '.5' }}")
    (case,) = suite.cases
    assert (suite.description, suite.ratios) == ("5", [])
    assert (case.name, case.workers, case.data, case.min) == ("7", 2, None, {"auc": 0.5})


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("[[case]", "not a valid suite"),
        ("repeats = 2", "needs a [[case]]"),
        (f"repeats = 0\n{CASE}", "repeats of 1 or more"),
        (f"repeats = '2'\n{CASE}", "$.repeats"),
        (f"repeat = 2\n{CASE}", "unknown field `repeat`"),
        ("[case]\nrunner = 'run_tf'", "$.case"),
        ("[[case]]\nrunner = 'run_it'", "must be one of run_tf"),
        (f"{CASE}min = {{ speed = 1 }}", "'speed' is not one of the figures"),
        (f"{CASE}min = 1", "$.min"),
        (f"{CASE}data = 'data.file'", "$.data"),
        (CASE + CASE, "different names"),
        ("[[case]]\nrunner = 'native'\nworkers = 2", "cannot have 2 workers"),
        (f"{CASE}{RATIO}of = {{}}", "missing required field `over`"),
        (f"{CASE}{RATIO}of = {{}}\nover = {{}}\ntarget = 'high'", "$.ratio[0].target"),
        (f"{CASE}workers = [1, 2]\n{RATIO}of = {{}}\nover = {{}}", "`of` must pick one case"),
        (f"{CASE}{RATIO}of = {{}}\nover = {{ workers = 2 }}", "`over` picks no case"),
    ],
)
def test_a_bad_suite_is_refused(load, text, phrase):
    with pytest.raises(DenseDemoError, match="not a valid suite") as error:
        load(text)
    assert phrase in str(error.value)
