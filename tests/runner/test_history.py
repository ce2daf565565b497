"""The figures of metrics.jsonl, and the lines that a run prints."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import feed, inputs, reference
from tests.support.jobs import ALONE, BASELINE, MIRRORED, MPI, THREE
from tests.support.pods import train_on_servers
from tests.support.tiers import case

RATE = 0.3
TASKS = [
    "--model=mmoe",
    "--mmoe_experts=1",
    "--mmoe_expert=4",
    "--mmoe_tower=3",
    "--global_batch_size=30",
]
TASKS += ["--data_filename=feed.file", "--loss_weights", "like=0.25", "--log_every=2", "--steps=4"]


def lines_in(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def assert_norms_are_the_references(lines, name, has_whole=True):
    """Under SGD, a step's gradient is the change of the weights over the rate."""
    dataset, squares = inputs.dataset(name), []
    model = reference.DemoModel(dataset.weights)
    for batch in dataset.batches():
        before = {array: values.copy() for array, values in model.weights.items()}
        model.train([batch], "sgd", lambda *_: RATE)
        change = {
            array: np.square((model.weights[array] - before[array]) / RATE).sum()
            for array in before
        }
        squares.append([sum(change.values()), sum(change.values()) - change["embedding/values"]])
    whole, dense = np.sqrt(np.reshape(squares, (2, 2, 2)).mean(axis=1)).T
    np.testing.assert_allclose([line["dense_gradient_norm"] for line in lines], dense, rtol=1e-4)
    if has_whole:
        np.testing.assert_allclose([line["gradient_norm"] for line in lines], whole, rtol=1e-4)
    else:
        assert "gradient_norm" not in lines[0]


def norms(cluster, name, *flags, release=False):
    flags = [
        *inputs.flags_for(name, "sgd", RATE),
        inputs.EXACT,
        "--log_every=2",
        "--output_dir={out}",
        *flags,
    ]
    return case(cluster.job(f"norms_{len(flags)}{flags[-1][2:6]}", *flags), name, release=release)


@pytest.mark.parametrize(
    ("job", "name"),
    [
        norms(ALONE, "growing"),
        norms(MPI, "fixed", "--placement=replicated"),
        norms(MIRRORED, "growing", "--kernels=portable"),
        norms(BASELINE, "fixed"),
        norms(THREE, "growing", "--global_clipnorm=1e9"),
        norms(MPI, "growing", "--kernels=cuda", release=True),
    ],
)
def test_the_gradients_norm_on_any_workers(launched, job, name):
    assert_norms_are_the_references(lines_in(launched.output(job)), name, job.cluster != BASELINE)


def test_the_norm_is_that_before_clipping_and_of_a_whole_accumulated_update(here, train):
    inputs.write_all(here)
    flags = [*inputs.flags_for("fixed", "sgd", RATE), "--output_dir=out"]
    train(*flags, "--steps=1")
    (plain,) = lines_in("out")
    for more in (
        ["--steps=1", "--global_clipnorm=0.01"],
        ["--steps=2", "--global_batch_size=6", "--accumulation_steps=2"],
    ):
        train(*flags, *more)
        for name in ("gradient_norm", "dense_gradient_norm"):
            assert lines_in("out")[0][name] == pytest.approx(plain[name], rel=1e-4)


def assert_tasks_and_unseen_keys(lines):
    users = np.reshape(feed.columns()["user"], (3, 30))[[0, 1, 2, 0]]
    distinct = [set(batch) for batch in users]
    first = len(distinct[0] | distinct[1]) / (len(distinct[0]) + len(distinct[1]))
    assert [line["unseen_keys"]["user"] for line in lines] == pytest.approx([first, 0])
    for line in lines:
        assert line["task_loss"]["click"] + 0.25 * line["task_loss"]["like"] == pytest.approx(
            line["loss"], rel=1e-5
        )
        assert line["task_loss"]["like"] != line["task_loss"]["click"] and line["input_wait_ms"] > 0


@pytest.mark.parametrize(
    "job", [each.job("task_figures", *TASKS, "--output_dir={out}") for each in (ALONE, MPI)]
)
def test_each_tasks_loss_and_the_share_of_unseen_keys(launched, job):
    assert_tasks_and_unseen_keys(lines_in(launched.output(job)))


@pytest.mark.slow
def test_parameter_servers_give_the_same_figures(here, train):
    feed.write(here)
    train_on_servers(2, 2, *TASKS)
    assert_tasks_and_unseen_keys(lines_in("out"))
    train(*TASKS, "--output_dir=alone")
    for name in (
        "task_loss",
        "gradient_norm",
        "dense_gradient_norm",
        "unseen_keys",
        "learning_rate",
    ):
        for ours, alone in zip(lines_in("out"), lines_in("alone"), strict=True):
            assert ours[name] == pytest.approx(alone[name], rel=1e-4)


def test_the_rates_and_the_printed_lines(trained, capsys):
    import tensorflow as tf

    rates = ["--learning_rate=0.1", "--embedding_learning_rate=0.2", "--warmup_steps=10"]
    record = trained("--dense_units=2", *rates, "--steps=11", "--log_every=4", "--output_dir=out")
    lines = lines_in("out")
    assert [line["learning_rate"] for line in lines] == [0.04, 0.08, 0.1]
    assert [line["embedding_learning_rate"] for line in lines] == [0.08, 0.16, 0.2]
    (events,) = Path("out/tensorboard").iterdir()
    tags = {
        v.tag
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for v in event.summary.value
    }
    assert {"learning_rate", "gradient_norm", "input_wait_ms", "unseen_keys/embedding"} <= tags
    form = r"^\[INFO\]: Iteration: (\d+), loss=(\S+)( \([\d,]+ samples/s, \d:\d\d:\d\d left\))?$"
    printed = [
        (int(step), loss, bool(more))
        for step, loss, more in re.findall(form, capsys.readouterr().out, re.M)
    ]
    assert printed == [(step, f"{record['losses'][step]:.6f}", step > 0) for step in (0, 4, 8, 10)]
