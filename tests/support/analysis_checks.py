"""Slices, comparisons and importance against scikit-learn. `task_checks` runs them on uneven workers."""

from unittest import mock

import numpy as np
import pytest
from sklearn import metrics as reference

import densedemo


def expected_metrics(labels, logits, weights=None, users=None):
    """Those of a binary label, with NaN for one that has no value."""
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    labels, logits = np.asarray(labels), np.asarray(logits, float)
    chances = 1 / (1 + np.exp(-logits))

    def auc(rows):
        if len(set(labels[rows][weights[rows] > 0])) < 2:
            return np.nan
        return reference.roc_auc_score(labels[rows], logits[rows], sample_weight=weights[rows])

    rate = np.average(labels, weights=weights)
    logloss = reference.log_loss(labels, chances, sample_weight=weights, labels=[0, 1])
    entropy = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate) if 0 < rate < 1 else np.nan
    found = {
        "auc": auc(...),
        "accuracy": reference.accuracy_score(labels, chances > 0.5, sample_weight=weights),
        "logloss": logloss,
        "ne": logloss / entropy,
        "calibration": np.average(chances, weights=weights) / rate if rate else np.nan,
    }
    if users is not None:
        each = [(auc(users == user), weights[users == user].sum()) for user in set(users)]
        each = [pair for pair in each if not np.isnan(pair[0])]
        total = sum(weight for _, weight in each)
        found["gauc"] = sum(value * weight for value, weight in each) / total if each else np.nan
    return found


def in_small_pieces():
    """Makes a few hundred samples take many blocks, parts and temporary files."""
    columns = mock.patch.multiple(
        "densedemo.training.metrics.columns", _PART=40, _BYTES_IN_MEMORY=200
    )
    return columns, mock.patch("densedemo.training.metrics.cells.BLOCK", 70)


def weighted_sum(context, **factors):
    """A `Trainer` whose logit is a sum of some inputs."""
    import keras

    with context.scope():
        inputs = {name: keras.Input((1,), name=name) for name in factors}
        model = keras.Model(inputs, sum(inputs[name] * factors[name] for name in factors))
    return densedemo.Trainer(model, loss=keras.losses.BinaryCrossentropy(from_logits=True))


def samples(count=400):
    """Half the scores are one value, and the others tie often."""
    random = np.random.default_rng(0)
    signal = (random.normal(size=count).round(1) * random.integers(0, 2, count)).astype("f")
    x = {
        "signal": signal[:, None],
        "noise": random.normal(size=(count, 1)).astype("f"),
        "user": random.integers(0, 25, count),
        "city": random.choice(
            ["Oslo", "Köln", "", "(other)", "a", "b"], count, p=[0.4, 0.3, 0.1, 0.1, 0.06, 0.04]
        ),
        "price": np.where(
            random.random(count) < 0.1, np.nan, random.exponential(size=count)
        ).astype("f"),
    }
    labels = (random.random(count) < 1 / (1 + np.exp(-3 * signal))).astype("f")
    return x, labels, random.integers(0, 4, count).astype("f")


def check_report(context, part_of):
    import keras

    x, y, w = samples()
    own = keras.tree.map_structure(lambda column: column[part_of(context, len(y))], (x, y, w))
    own[0]["city"] = own[0]["city"].astype(object)
    batches = [keras.tree.map_structure(lambda c, i=i: c[i : i + 150], own) for i in (0, 150, 300)]
    for batch in batches:  # An empty array of objects would not say that it is of text.
        batch[0]["city"] = keras.ops.convert_to_tensor(batch[0]["city"].tolist(), "string")
    model, baseline = (
        weighted_sum(context, signal=2, noise=0),
        weighted_sum(context, signal=1, noise=1),
    )
    columns, blocks = in_small_pieces()
    with columns, blocks:
        options = {"against": baseline, "importance": True, "max_slices": 4}
        report = model.evaluate(batches, group="user", slice_by=["city", "price"], **options)

    def check(entry, against, rows):
        logits, others = 2 * x["signal"][rows, 0], (x["signal"] + x["noise"])[rows, 0]
        ours, theirs = (
            expected_metrics(y[rows], z, w[rows], x["user"][rows]) for z in (logits, others)
        )
        assert entry == pytest.approx({"samples": rows.sum(), **ours}, rel=1e-6, nan_ok=True)
        of_both_classes = np.intersect1d(*(x["user"][rows & (w > 0) & (y == c)] for c in (0, 1)))
        for name, compared in against.items():
            wanted = [theirs[name], ours[name] - theirs[name]]
            assert [compared["baseline"], compared["difference"]] == pytest.approx(wanted, abs=1e-6)
            if name == "gauc" and len(of_both_classes) < 10:
                assert np.isnan([compared["low"], compared["high"]]).all()
            else:
                assert compared["low"] <= compared["difference"] <= compared["high"]

    check(report["overall"], report["against"]["overall"], np.ones(len(y), bool))
    cities = {
        "(other)": ["(other)"],
        "Köln": ["Köln"],
        "Oslo": ["Oslo"],
        "(blank)": [""],
        "((other))": ["a", "b"],
    }
    assert list(report["slices"]["city"]) == list(cities)
    for name, values in cities.items():
        check(
            report["slices"]["city"][name],
            report["against"]["slices"]["city"][name],
            np.isin(x["city"], values),
        )
    *ranges, blank = report["slices"]["price"]
    assert (len(ranges), blank) == (4, "(blank)")
    for name in ranges:
        low, high = np.float32(name[1:-1].split(", "))
        rows = (x["price"] >= low) & (x["price"] < high)
        assert abs(rows.sum() - np.isfinite(x["price"]).sum() / 4) <= 1
        check(report["slices"]["price"][name], report["against"]["slices"]["price"][name], rows)

    costs = report["importance"]
    assert list(costs) == ["signal", "noise"] and set(costs["noise"]["auc"].values()) == {0}
    assert costs["signal"]["auc"]["cost"] == pytest.approx(report["overall"]["auc"] - 0.5, abs=0.08)
    assert costs["signal"]["logloss"]["low"] > 0
    return report
