"""What the checkpoint flags promise, on one worker."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from densedemo.errors import DenseDemoError
from densedemo.files import cache_dir
from tests.support import checkpoints, data
from tests.support.checkpoints import assert_identical, contents, newest, steps_in

SMALL = ["--global_batch_size=8", "--dense_units=4", "--num_dense_layers=1", "--learning_rate=0.05"]


def write_data(name, seed=0, rows=30):
    keys = np.random.default_rng(seed).integers(0, 30, (80, 2, 2))
    return data.write(name, keys, keys[:, 0, 0] % 2, rows)


@pytest.fixture
def run(here, train):
    write_data("data.file")
    return lambda *flags: train(*SMALL, "--checkpoint_dir=ckpt", *flags)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("step-*/*")}


def test_it_saves_on_schedule_and_at_the_end_and_keeps_the_newest(run):
    run("--steps=9", "--save_steps=2", "--keep_checkpoints=3", "--final_weights=final.npz")
    assert steps_in("ckpt") == [6, 8, 9]
    saved = {name.removeprefix("weights/"): a for name, a in contents(newest("ckpt")).items()}
    for name, array in np.load("final.npz").items():
        np.testing.assert_array_equal(saved[name], array)
    run("--steps=12", "--resume", "--save_minutes=1e-9", "--keep_checkpoints=5")
    assert steps_in("ckpt") == [8, 9, 10, 11, 12]


def test_what_does_not_fit_is_refused_and_the_folder_stays_as_it_was(run):
    run("--steps=2")
    before = snapshot("ckpt")
    write_data("other.file", seed=1)
    for flags, message in [
        ([], "already holds checkpoints.*--resume"),
        (["--resume", "--data_filename=other.file"], "data has changed.*other.file.*--init_from"),
        (["--resume", "--global_batch_size=4"], "global_batch_size was 8 and is 4"),
        (["--resume", "--shuffle"], "shuffle was False"),
        (["--resume", "--dense_units=5"], r"dense_0/kernel \(16, 4\) there.*\(16, 5\) here"),
        (["--resume", "--embedding_vec_size=2"], "table 'embedding' is .* width 4 there"),
        (["--resume", "--optimizer=adagrad"], "optimizer state of table 'embedding'"),
        (["--checkpoint_dir=ftp://host/run"], "ftp:// paths are not supported"),
        (["--checkpoint_dir=new", "--init_from=s3://bucket/run"], "cannot reach s3://bucket/run"),
        (["--checkpoint_dir=data.file/ckpt"], "cannot write data.file/ckpt"),
        (["--checkpoint_dir=ckpt/step-000000002"], "is one checkpoint"),
        (["--checkpoint_dir=", "--save_steps=1"], "Give --checkpoint_dir"),
        (["--resume", "--keep_best=auc"], "needs samples to evaluate on"),
    ]:
        with pytest.raises(DenseDemoError, match=message):
            run("--steps=4", *flags)
    assert snapshot("ckpt") == before


def test_resuming_lists_changed_flags_and_takes_moved_data(run, capsys):
    run("--steps=9", "--stop_at_iter=2", "--resume")
    assert "starting afresh" in capsys.readouterr().out
    shutil.move("data.file", "moved.file")
    flags = ["--steps=9", "--stop_at_iter=5", "--resume", "--data_filename=moved.file"]
    assert len(run(*flags, "--learning_rate=0.01")["losses"]) == 3
    assert "--learning_rate from 0.05 to 0.01" in capsys.readouterr().err
    assert run(*flags)["losses"] == []
    assert steps_in("ckpt") == [2, 5]


def test_init_from_goes_on_as_if_the_days_were_one_run(run):
    write_data("tomorrow.file", seed=1)
    run("--checkpoint_dir=straight", "--data_filename", "data.file", "tomorrow.file")
    run("--checkpoint_dir=today")
    assert run("--data_filename=tomorrow.file", "--init_from=today")["first_step"] == 0
    assert_identical(newest("ckpt"), newest("straight"))


def test_a_checkpoints_seed_holds_for_its_tables_in_every_later_run(run):
    import pyarrow.parquet as pq
    import tensorflow as tf

    unseen = np.arange(100, 132).reshape(8, 2, 2)
    data.write("unseen.file", unseen, np.zeros(8), 200)
    flags = ["--max_vocabulary_size_per_gpu=100", "--steps=2"]
    run(*flags, "--seed=1", "--checkpoint_dir=first")
    run(*flags, "--seed=2", "--init_from=first", "--steps=0")
    for folder in ("first", "ckpt"):
        assert not data.tool(
            "predict", folder, "--data_filename=unseen.file", f"--output={folder}.parquet"
        )
    expected = pq.read_table("first.parquet")["logit"]
    assert np.std(expected) > 1e-3
    np.testing.assert_array_equal(pq.read_table("ckpt.parquet")["logit"], expected)
    assert not data.tool("export", "ckpt", "--output=model")
    served = tf.saved_model.load("model")
    np.testing.assert_allclose(served.signatures["keys"](keys=unseen)["logit"], expected, atol=1e-6)


def test_the_schedule_starts_again_after_init_from(run):
    flags = ["--optimizer=sgd", "--steps=3", "--lr_schedule=linear"]
    run(*flags, "--checkpoint_dir=today")
    with_state = run(*flags, "--init_from=today")["losses"]
    assert run(*flags, "--initial_weights=today", "--checkpoint_dir=plain")["losses"] == with_state


def test_it_falls_back_loudly_and_keeps_the_damaged_checkpoint(run, capsys):
    run("--steps=6", "--checkpoint_dir=straight")
    run("--steps=4", "--save_steps=2")
    data.flip_bit("ckpt/step-000000004/rows-00000.bin", 700)
    assert run("--steps=6", "--resume")["first_step"] == 2
    assert "FALLING BACK" in (warning := capsys.readouterr().err)
    assert "step-000000004/rows-00000.bin fails its checksum" in warning
    assert_identical(newest("ckpt"), newest("straight"))
    assert len(list(Path("ckpt").glob("damaged-step-000000004*"))) == 1
    for step in (2, 6):
        Path(f"ckpt/step-{step:09d}/arrays.bin").unlink()
    with pytest.raises(DenseDemoError, match=r"arrays\.bin is missing"):
        run("--steps=6", "--resume")


def test_the_best_checkpoint_outlives_newer_ones(run):
    keys = data.read("data.file")["keys"]
    data.write("opposite.file", keys, 1 - keys[:, 0, 0] % 2, 30)  # training only makes it worse
    flags = ["--eval_filename=opposite.file", "--eval_every=5", "--keep_best=logloss", "--resume"]
    run(*flags, "--steps=20", "--keep_checkpoints=1")
    record = run(*flags, "--steps=30", "--keep_checkpoints=1")
    losses = {e["step"]: e["metrics"]["logloss"] for e in record["evaluations"]}
    assert list(losses) == [5, 10, 15, 20, 25, 30]
    best = min(losses, key=losses.get)
    assert steps_in("ckpt") == [best, 30]
    assert checkpoints.manifest_of("ckpt/best")["step"] == best


def test_weights_that_are_not_finite_are_never_saved(run):
    run("--steps=1", "--optimizer=sgd")
    before = snapshot("ckpt")
    with pytest.raises(DenseDemoError, match="not finite"):
        run("--steps=2", "--resume", "--optimizer=sgd", "--learning_rate=1e39")
    assert snapshot("ckpt") == before


def test_the_steps_before_bad_data_are_saved(run):
    keys = data.read("data.file")["keys"].copy()
    keys[30] = 99
    data.write("bad.file", keys, np.arange(80) % 2)
    run("--steps=3", "--data_filename=bad.file", "--vocabulary_size=30", "--checkpoint_dir=three")
    with pytest.raises(DenseDemoError, match="key 99 is outside"):
        run("--data_filename=bad.file", "--vocabulary_size=30")
    assert_identical(newest("ckpt"), newest("three"))


def test_the_loss_scale_is_restored(run):
    flags = ["--precision=fp16", "--steps=6", "--optimizer=rowwise_adagrad"]
    run(*flags, "--checkpoint_dir=straight")
    run(*flags, "--stop_at_iter=3")
    run(*flags, "--resume")
    assert_identical(newest("ckpt"), newest("straight"))
    assert any(a > 3 for n, a in contents(newest("ckpt")).items() if n.endswith("_steps"))


def test_the_history_is_unbroken_across_a_resume_that_repeats_steps(run):
    import tensorflow as tf

    flags = ["--log_every=2", "--eval_fraction=0.2", "--eval_every=4", "--save_steps=4", "--resume"]
    losses = run(*flags, "--steps=7")["losses"][:4]
    shutil.rmtree("ckpt/step-000000007")  # as if killed before that save
    with open("ckpt/metrics.jsonl", "a") as file:
        file.write('{"step": 8, "lo')
    record = run(*flags, "--steps=10")
    lines = list(map(json.loads, Path("ckpt/metrics.jsonl").read_text().splitlines()))
    assert [line["step"] for line in lines] == [2, 4, 6, 8, 10]
    means = np.reshape(losses + record["losses"], (5, 2)).mean(axis=1)
    np.testing.assert_allclose([line["loss"] for line in lines], means)
    assert [line["step"] for line in lines if "eval" in line] == [4, 8, 10]
    assert lines[-1]["eval"] == record["metrics"] and lines[-1]["table_rows"] == {"embedding": 30}
    (events,) = Path("ckpt/tensorboard").iterdir()
    series = {}
    for event in tf.compat.v1.train.summary_iterator(str(events)):
        for value in event.summary.value:
            series.setdefault(value.tag, []).append((event.step, value.simple_value))
    np.testing.assert_allclose(series["loss"], np.transpose([range(2, 11, 2), means]), rtol=1e-6)
    assert {"eval/auc", "samples_per_second", "table_rows/embedding"} <= series.keys()


def test_inspect_describes_a_checkpoint_and_finds_damage(run, capsys, refused):
    run("--steps=12", "--save_steps=6")
    capsys.readouterr()
    assert data.tool("inspect", "ckpt") == 0
    text = capsys.readouterr().out
    for phrase in ("12 (epoch 1, step 2 of it)", "embedding: fixed, 30 rows", "step-000000006"):
        assert phrase in text
    data.flip_bit("ckpt/step-000000012/arrays.bin", 9)
    assert "arrays.bin fails its checksum" in refused("inspect", "ckpt")
    Path("empty").mkdir()
    assert "holds no checkpoint" in refused("inspect", "empty")


def test_other_evaluation_data_is_evaluated_afresh(run):
    flags = ["--steps=4", "--eval_every=4", "--resume", "--save_steps=4"]
    before = run(*flags, "--eval_filename", write_data("first.file", seed=2))["metrics"]
    assert run(*flags, "--eval_filename", write_data("test.file", seed=1))["metrics"] != before
    with pytest.raises(DenseDemoError, match="evaluation data has changed"):
        run(*flags, "--eval_filename=test.file", "--keep_best=auc")


def test_an_evaluation_that_a_resumed_run_makes_up_for_can_be_the_best(run):
    keys = data.read("data.file")["keys"]
    data.write("opposite.file", keys, 1 - keys[:, 0, 0] % 2, 30)
    run("--steps=10")
    run(
        "--steps=30",
        "--resume",
        "--eval_filename=opposite.file",
        "--eval_every=10",
        "--keep_best=logloss",
    )
    assert checkpoints.manifest_of("ckpt/best")["step"] == 10


def test_a_history_that_cannot_be_written_does_not_cost_the_checkpoint(run):
    Path("out/metrics.jsonl").mkdir(parents=True)
    with pytest.raises(DenseDemoError, match="cannot write out"):
        run("--steps=5", "--log_every=3", "--output_dir=out")
    assert steps_in("ckpt") == [3]


def test_a_tilde_is_the_home_folder_everywhere(run, here, monkeypatch):
    monkeypatch.setenv("DENSEDEMO_CACHE", str(cache_dir("kernels").parent))
    monkeypatch.setenv("HOME", str(here / "home"))
    run("--steps=1", "--checkpoint_dir=~/ckpt", "--output_dir=~/out", "--final_weights=~/w.npz")
    run("--steps=1", "--initial_weights=~/w.npz")
    assert Path("home/out/run.json").exists() and not Path("~").exists()
