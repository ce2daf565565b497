"""What training on parameter servers computes, on real processes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import checkpoints, data, inputs, reference
from tests.support.data import tool
from tests.support.pods import (
    COUNTING,
    MODEL,
    RUN_PS,
    Pods,
    counts_in,
    run_on_servers,
    train_on_servers,
)
from tests.support.processes import ROOT, assert_one_clear_error
from tests.support.tiers import case

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("rule", "name", "servers", "workers"),
    [
        case("plugin_adam", "growing", 2, 2),
        case("sgd", "two_rows", 3, 1, release=True),
        case("adagrad", "fixed", 1, 3, release=True),
        case("rowwise_adagrad", "growing", 2, 1, release=True),
        case("adam", "fixed", 2, 2, release=True),
        case("ftrl", "fixed", 1, 2, release=True),
    ],
)
def test_sync_matches_the_reference(here, rule, name, servers, workers):
    inputs.write_all(here)
    rate, dataset = 0.01 if "adam" in rule else 0.3, inputs.dataset(name)
    flags = [*inputs.flags_for(name, rule, rate), "--final_weights=final.npz"]
    record = train_on_servers(servers, workers, *flags)
    model, losses = dataset.train_reference(rule, rate)
    np.testing.assert_allclose(record["losses"], losses, rtol=2e-5)
    final = np.load("final.npz")
    for array, expected in model.weights.items():
        reference.assert_same_change(array, dataset.weights[array], final[array], expected)
    owners = np.bincount(dataset.table_keys % servers, minlength=servers)
    assert record["table_rows"] == {"embedding": owners.tolist()}


def test_checkpoints_pass_both_ways_with_evictions_and_deltas(here, train):
    tool("gen-data", "--global_batch_size=32", "--iter_num=30", "--vocabulary_size=900")
    flags = [*MODEL, "--max_vocabulary_size_per_gpu=1000", "--admit_after=2", "--expire_after=9"]
    flags += ["--table_capacity=300", "--evict=lfu", "--cut_every=4", "--steps=24", "--shuffle"]
    flags += ["--lr_schedule=cosine", "--eval_fraction=0.2", "--eval_every=8"]
    alone = train(*flags, "--checkpoint_dir=alone")
    flags += ["--checkpoint_dir=ckpt", "--resume", "--save_steps=3", "--full_every=9"]
    train(*flags, "--stop_at_iter=5", "--checkpoint_dir=first")
    shutil.copytree("first", "ckpt")  # this process keeps its lock
    record = train_on_servers(2, 2, *flags, "--stop_at_iter=18", "--placement=hashed")
    np.testing.assert_allclose(record["losses"], alone["losses"][5:18], rtol=1e-5)
    assert record["evaluations"][0]["metrics"] == pytest.approx(
        alone["evaluations"][0]["metrics"], rel=1e-4
    )
    manifest = checkpoints.manifest_of(checkpoints.newest("ckpt"))
    assert manifest["parent"] and manifest["tables"][0]["lifetimes"]["tally"]["evicted"]
    train(*flags)
    checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


@pytest.mark.parametrize(
    "model", [case("din"), case("dlrm", release=True), case("dien", release=True)]
)
def test_sync_gives_the_other_runners_answer_on_the_zoo(here, train, model):
    flags = [f"--model={model}", "--use_synthetic_data", "--steps=4", "--global_batch_size=32"]
    flags += [
        "--optimizer=sgd",
        "--learning_rate=0.1",
        *["--global_clipnorm=0.1"] * (model != "dlrm"),
        # On small vectors, the gradients of its attention's biases cancel to rounding noise.
        *["--table_initializer=normal:1"] * (model == "dien"),
    ]
    train(*flags, "--checkpoint_dir=alone")
    done = run_on_servers(2, 2, *flags, "--checkpoint_dir=ckpt", "--dense_layer_partitioner=16")
    assert ("With --async" in done.stdout) == (model != "dlrm")  # clipping leaves a worker idle
    checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


def test_stale_batches_leave_the_moving_statistics_sound(here, train):
    flags = [
        "--model=din",
        "--use_synthetic_data",
        "--steps=12",
        "--global_batch_size=256",
        "--learning_rate=1e-9",
    ]
    train(*flags, "--final_weights=alone.npz")
    record = train_on_servers(1, 3, *flags, "--async", "--final_weights=stale.npz")
    assert record["servers"]["staleness"]["max"] and not record["servers"]["synchronous"]
    (name,) = (
        name
        for name in np.load("alone.npz")
        if name.startswith("normalization/") and "variance" in name
    )
    ratios = np.load("stale.npz")[name] / np.load("alone.npz")[name]
    assert 0.3 < ratios.min() < ratios.max() < 3


def test_each_checkpoint_has_the_first_batches_once_and_staleness_is_bounded(here, train):
    tool("gen-data", "--global_batch_size=8", "--iter_num=100", "--vocabulary_size=900")
    flags = [*MODEL, *COUNTING, "--batch_size=8", "--save_steps=40"]
    record = train_on_servers(2, 3, *flags, "--max_staleness=1", "--log_every=50", "--no_eval")
    assert len(record["losses"]) == sum(record["servers"]["batches_by_worker"]) == 100
    assert record["servers"]["staleness"]["max"] == 1
    assert record["servers"]["staleness"]["mean"] > 0.15  # batches go out two at a time
    lines = map(json.loads, Path("out/metrics.jsonl").read_text().splitlines())
    assert [line["staleness"]["max"] for line in lines] == [1, 1]
    train(*flags, "--checkpoint_dir=alone")
    assert checkpoints.steps_in("out/checkpoints") == [40, 80, 100]
    for _ in range(3):
        assert counts_in("out/checkpoints") == counts_in("alone")
        for folder in ("out/checkpoints", "alone"):
            checkpoints.newest(folder).rename(Path(folder, f"old{_}"))


@pytest.mark.parametrize(
    "mode", [case("--sync"), case("--async", release=True), case("--tf", release=True)]
)
def test_bad_data_is_one_clear_error_and_the_steps_before_it_are_saved(here, train, mode):
    inputs.write_all(here)
    flags = [*inputs.SHAPE, "--data_filename=bad_key.file", "--vocabulary_size=40"]
    flags += ["--optimizer=adagrad", "--epochs=3"]
    done = run_on_servers(1, 2, *flags, mode, "--checkpoint_dir=ckpt", check=False)
    assert_one_clear_error(done, "key 77 is outside table 'embedding'")
    assert (done.returncode, checkpoints.steps_in("ckpt")) == (1, [1])
    train(*flags, "--stop_at_iter=1", "--checkpoint_dir=alone")
    checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


@pytest.mark.parametrize(
    ("mode", "table"),
    [
        case([], []),
        case([], ["--admit_after=2"], release=True),
        case(["--async"], ["--expire_after=1000"], release=True),
    ],
)
def test_a_full_table_names_the_servers_and_keeps_the_whole_steps(here, train, mode, table):
    """The first server's keys are even, and only that one fills up."""
    keys = np.random.default_rng(0).integers(0, 1000, (400, 2, 2))
    keys[:, 0] *= 2
    data.write("data.file", keys, np.arange(400) % 2, 2000)
    flags = [*MODEL, *table, "--global_batch_size=4", "--epochs=2"]
    limit = "--max_vocabulary_size_per_gpu=300"
    done = run_on_servers(2, 2, *flags, *mode, limit, "--checkpoint_dir=ckpt", check=False)
    assert_one_clear_error(done, "a server needs more than its 300 rows", "use more servers")

    def even_rows(steps):
        seen = np.concatenate([np.unique(keys[4 * (i % 100) :][:4]) for i in range(steps)])
        return (np.bincount(seen)[::2] >= (2 if "--admit_after=2" in table else 1)).sum()

    (step,) = checkpoints.steps_in("ckpt")
    assert even_rows(step) <= 300 < even_rows(step + 1)
    flags += ["--max_vocabulary_size_per_gpu=2000", f"--stop_at_iter={step}"]
    train(*flags, "--checkpoint_dir=alone")
    if mode:
        assert counts_in("ckpt") == counts_in("alone") and "nearly full" in done.stdout
    else:
        checkpoints.assert_close(checkpoints.newest("ckpt"), checkpoints.newest("alone"))


@pytest.mark.parametrize("secrets", [case([]), case(["", "another job's secret"], release=True)])
def test_a_worker_with_another_model_or_secret_leaves_and_the_job_goes_on(here, secrets):
    command = [*RUN_PS, *MODEL, "--use_synthetic_data", "--global_batch_size=8", "--steps=5"]
    with Pods(chief=1, worker=1, ps=1) as pods:
        chief, _ = (pods.start(role, 0, command) for role in ("chief", "ps"))
        for secret in secrets:
            stranger = pods.start("worker", 0, command, DENSEDEMO_JOB_SECRET=secret)
            assert stranger.wait() == 1 and "Traceback" not in stranger.output
            assert ("has another secret" if secret else "needs a secret") in stranger.errors
            assert "DENSEDEMO_JOB_SECRET" in stranger.errors
        odd = pods.start("worker", 0, [*command, "--global_clipnorm=0.1"])
        assert odd.wait() == 1 and "another --global_clipnorm than the chief" in odd.errors
        pods.start("worker", 0, command)
        assert chief.wait() == 0 and "Trained 5 steps" in chief.output


def test_loops_that_are_left_restored_or_fail_keep_count(here):
    with Pods(chief=1, worker=2, ps=1) as pods:
        started = pods.start_all([sys.executable, "-m", "tests.support.server_checks"])
        assert [pod.wait() for pod in started.values()] == [0] * 4, started["chief", 0].output
        assert "all checks ran" in started["chief", 0].output


def test_a_program_of_ones_own_runs_on_every_pod_of_a_job_that_lists_no_chief(here):
    tool("gen-data", "--iter_num=30")
    with Pods(fork=False, worker=2, ps=1) as pods:  # So Python really starts, and exits.
        started = pods.start_all([sys.executable, ROOT / "examples/own_model.py"])
        assert [pod.wait() for pod in started.values()] == [0] * 3, started["worker", 0].output
        assert float(started["worker", 0].output.split("AUC ")[1].split()[0]) > 0.6
    assert len(np.load("weights.npz")["ids/keys"]) > 8000
