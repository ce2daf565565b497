"""What `Trainer.evaluate` reports on a program's own batches, and the files that it writes."""

import json
import os
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_curve

import densedemo
from densedemo import DenseDemoError
from tests.support import analysis_checks
from tests.support.analysis_checks import samples, weighted_sum
from tests.support.processes import require, run

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=x onerror=alert(1)>',
    "&amp; {{ 7*7 }} $x$",
]


@pytest.fixture
def context(cluster):
    from densedemo.embedding.context import current

    return current()


@pytest.fixture
def batches():
    x, y, _ = samples()
    return [(x | {"city": x["city"].astype(object)}, y)]


def test_slices_differences_and_importance_match_scikit_learn(context):
    analysis_checks.check_report(context, lambda *_: slice(None))


def test_the_curves_have_exact_points(context, batches):
    ((x, y),) = batches
    report = weighted_sum(context, signal=2, noise=1).evaluate(iter(batches), slice_by=[])
    logits = (2 * x["signal"] + x["noise"])[:, 0]
    false, true, _ = roc_curve(y, logits, drop_intermediate=False)
    np.testing.assert_allclose(report["curves"]["roc"], np.stack([false, true], 1)[::2])
    order = np.argsort(logits).reshape(20, -1)
    bins = np.stack([(1 / (1 + np.exp(-logits[order]))).mean(1), y[order].mean(1)], 1)
    np.testing.assert_allclose(report["curves"]["calibration"], bins, rtol=1e-5)


def test_whole_numbers_go_by_value_unless_quantiles_are_asked_for(context, batches):
    asked = ["user", "quantiles:user", "values:price", "signal"]
    slices = weighted_sum(context, signal=1).evaluate(iter(batches), slice_by=asked)["slices"]
    assert list(slices["user"]) == list(map(str, range(25)))
    assert len(slices["quantiles:user"]) == 10 and next(iter(slices["quantiles:user"])) == "[0, 2)"
    assert len(slices["values:price"]) == 101 and "(blank)" in slices["values:price"]
    assert all(
        sum(each["samples"] for each in column.values()) == 400 for column in slices.values()
    )


@pytest.mark.parametrize("engine", ["native", "portable"], indirect=True)
def test_unseen_keys_and_lists_that_go_together(engine):
    import keras
    import tensorflow as tf

    inputs = {
        name: keras.Input((None,), dtype="int64", ragged=True, name=name)
        for name in ("items", "kinds", "tags")
    }
    vectors = [
        densedemo.Embedding(densedemo.Table(n, 2), "sum", name=f"of_{n}")(inputs[n]) for n in inputs
    ]
    model = keras.Model(inputs, keras.layers.Dense(1)(sum(vectors)))
    trainer = densedemo.Trainer(model, densedemo.Optimizer(), "mse")
    items, y = tf.ragged.constant([[1, 2], [2, 9], [], [8]], tf.int64), np.ones(4, "f")
    x = {
        "items": items,
        "kinds": items % 2,
        "tags": tf.ragged.constant([[1], [], [], [1]], tf.int64),
    }
    trainer.train_step({name: keys[:1] for name, keys in x.items()}, y[:1])
    report = trainer.evaluate([(x, y)], slice_by=["unseen:items", "unseen:kinds"], importance=True)
    sizes = {
        column: {n: e["samples"] for n, e in each.items()}
        for column, each in report["slices"].items()
    }
    assert sizes == {"unseen:items": {"seen": 2, "unseen": 2}, "unseen:kinds": {"seen": 4}}
    assert set(report["importance"]) == {"items + kinds", "tags"}


@pytest.mark.parametrize(
    ("requirement", "is_met"),
    [
        ("auc>=-0.002", True),
        ("auc.difference > 0.5", False),
        ("auc.value>0.5", True),
        ("auc.low>0", True),
        ("logloss.high<0", True),
        ("logloss>=0", False),
    ],
)
def test_requirements(context, batches, requirement, is_met):
    report = weighted_sum(context, signal=2).evaluate(
        batches, against=weighted_sum(context, noise=1)
    )
    assert report.require(requirement) is is_met
    assert [verdict["met"] for verdict in report["requirements"]] == [is_met]


def test_a_metric_without_a_value_fails_and_a_gate_that_cannot_fail_is_refused(context, batches):
    ((x, y),) = batches
    report = weighted_sum(context, signal=2).evaluate([(x, np.ones_like(y))], slice_by=[])
    assert not report.require("auc>=0.1") and not report.require("auc<=0.9")
    for text, phrase in [
        ("auc>=-0.002", "never below 0"),
        ("auc.low>0.1", "needs a baseline"),
        ("auc=0.7", "no requirement"),
        ("acu>0.7", "the metrics are auc, accuracy"),
    ]:
        with pytest.raises(DenseDemoError, match=phrase):
            report.require(text)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"slice_by": "town"}, "the batches have signal, noise"),
        ({"slice_by": "quantiles:city"}, "needs numbers, and the column has '"),
        ({"slice_by": "unseen:user"}, "the model has none"),
        ({"slice_by": "values:"}, "the name of a column"),
        ({"slice_by": "city", "max_slices": 5000}, "the limit is 1,024"),
        ({"importance": True}, "an iterator would be used up"),
        ({"against": "monday"}, "the baseline's Trainer"),
    ],
)
def test_what_is_refused(context, batches, options, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        weighted_sum(context, signal=1).evaluate(iter(batches), **options)


def test_data_that_changes_its_order_is_not_paired(context):
    import tensorflow as tf

    x, y, _ = samples()
    data = (
        tf.data.Dataset.from_tensor_slices(({"signal": x["signal"]}, y))
        .shuffle(400, seed=1)
        .batch(200)
    )
    model = weighted_sum(context, signal=1)
    with pytest.raises(DenseDemoError, match="cannot be paired"):
        model.evaluate(data, against=model)


def test_a_full_temporary_folder_is_named(context, batches, monkeypatch):
    monkeypatch.setattr("densedemo.training.metrics.columns._BYTES_IN_MEMORY", 100)
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "w+b", 0))  # noqa: SIM115
    with pytest.raises(DenseDemoError, match=r"No space left on device\. Set TMPDIR"):
        weighted_sum(context, signal=1).evaluate(batches)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def hostile(context, batches, here):
    ((x, y),) = batches
    x[HOSTILE[0]] = np.resize(np.array([*HOSTILE, "\x1b[2Jred\n"], object), len(y))
    model = weighted_sum(context, signal=2, noise=0.1)
    report = model.evaluate(
        [(x, y)], slice_by=HOSTILE[0], against=weighted_sum(context, noise=1), importance=True
    )
    report.require("auc.difference>0.9")
    report.write("report.html")
    return report


def assert_shows_everything_as_text(html):
    page = Page(html)
    assert not {"script", "img"} & set(page.tags) and page.tags.count("svg") == 2
    assert {
        *HOSTILE,
        f"By {HOSTILE[0]}",
        "ROC curve",
        "Calibration",
        "NOT MET",
        "better",
        "signal",
    } <= set(page.texts)


def test_values_stay_text_in_every_form(hostile):
    assert_shows_everything_as_text(Path("report.html").read_text())
    assert "\x1b" not in str(hostile) and r"\x1b[2Jred\n" in str(hostile)
    hostile.write("report.json")
    assert json.loads(Path("report.json").read_text())["slices"] == hostile["slices"]


def test_a_report_replaces_only_a_report(hostile):
    hostile.write("report.html")
    for name in ("notes.html", "notes.json", "notes.txt"):
        Path(name).write_text("{}")
        with pytest.raises(DenseDemoError, match=r"is not replaced|must end in"):
            hostile.write(name)
        assert Path(name).read_text() == "{}"


@pytest.mark.release
def test_a_real_browser_shows_the_report(hostile, here):
    require(shutil.which("chromium"), "Chromium")
    offline = [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-background-networking",
        "--disable-sync",
    ]
    offline += ["--disable-component-update", "--disable-quic", "--no-first-run", "--disable-gpu"]
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    browser = ["chromium", "--headless", *offline, *as_root, f"--user-data-dir={here}/profile"]
    shown = run([*browser, "--dump-dom", (here / "report.html").as_uri()], timeout=120).stdout
    assert "<title>Evaluation</title>" in shown
    assert_shows_everything_as_text(shown)


def test_an_infinite_number_lies_in_the_outer_range(context):
    x = {"signal": np.zeros((100, 1), "f"), "price": np.arange(100, dtype="f")}
    x["price"][[0, -1]] = -np.inf, np.inf
    report = weighted_sum(context, signal=1).evaluate(
        [(x, np.arange(100, dtype="f") % 2)], slice_by="price"
    )
    sizes = {name: each["samples"] for name, each in report["slices"]["price"].items()}
    assert len(sizes) == 10 and sizes["[-inf, 10)"] == sizes["[90, inf)"] == 10
