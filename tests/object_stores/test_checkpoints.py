"""Checkpoints, exports and predictions on a real S3 server."""

import signal
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.checkpoint.format import folder
from densedemo.checkpoint.format.names import step_of
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.files import locate
from densedemo.object_stores import leases
from densedemo.object_stores.leases import Lease
from densedemo.object_stores.paths import ObjectPath, StoreError
from tests.support import background, checkpoints, data, processes
from tests.support.catalog import KEYS, Catalog
from tests.support.fork_server import forked
from tests.support.minio import PASSWORD, USER
from tests.support.tiers import on_native_kernels

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("minio")]
SMALL = ["--dense_units=4", "--num_dense_layers=1", "--global_batch_size=32"]


def steps_in(url):
    return [step_of(path) for path in reversed(folder.checkpoints_in(locate(url)))]


def test_a_run_saves_resumes_predicts_and_exports_in_the_store(
    minio, bucket, small_data, train, here, refused
):
    import tensorflow as tf

    url = f"s3://{bucket}/ckpt"
    flags = [*SMALL, "--save_steps=2", "--full_every=2", "--keep_checkpoints=1", "--run_eagerly"]
    flags += ["--eval_fraction=0.2", "--eval_every=2", "--keep_best=logloss"]
    train(*flags, "--steps=8", "--checkpoint_dir=local")
    train(*flags, "--steps=4", f"--checkpoint_dir={url}")
    train(
        *flags,
        "--steps=8",
        f"--checkpoint_dir={url}",
        "--resume",
        "--output_dir=out",
        f"--final_weights={url}.npz",
    )
    assert not any(
        secret in path.read_text()
        for secret in (USER, PASSWORD)
        for path in Path("out").glob("[rm]*")
    )
    assert data.tool("fold", url, f"--output=s3://{bucket}/folded") == 0
    Path("copy").mkdir()
    minio.copy(f"{bucket}/folded", here / "copy", up=False)
    checkpoints.assert_identical(checkpoints.newest("copy"), checkpoints.newest("local"))
    assert folder.named(f"{url}/best").name == Path("local/best").readlink().name
    assert steps_in(url) == checkpoints.steps_in("local")

    scoring = ["predict", url, "--data_filename=data.file"]
    assert data.tool(*scoring, f"--output=s3://{bucket}/scores.parquet") == 0
    scores = pq.read_table(f"{bucket}/scores.parquet", filesystem=minio.client())["logit"]
    assert data.tool("export", url, f"--output=s3://{bucket}/served/1") == 0
    assert "exists already" in refused("export", url, f"--output=s3://{bucket}/served/1")
    Path("served/variables").mkdir(parents=True)
    minio.copy(f"{bucket}/served/1", here / "served", up=False)
    served = tf.saved_model.load("served")
    answer = served.signatures["serving_default"](
        keys=tf.constant(data.read("data.file")["keys"], tf.int64)
    )
    np.testing.assert_allclose(answer["logit"], scores, rtol=1e-5, atol=1e-6)
    assert sorted(key.partition("/")[2] for key in minio.keys(f"{bucket}/served")) == sorted(
        str(path.relative_to("served")) for path in Path("served").rglob("*") if path.is_file()
    )
    assert data.tool("inspect", f"{url}/best") == 0


@pytest.fixture
def model(engine):
    import keras

    keys = keras.Input((), dtype="int64")
    return keras.Model(
        keys, keras.layers.Dense(1)(densedemo.Embedding(densedemo.Table("t", 2, rows=5))(keys))
    )


@on_native_kernels
def test_a_job_that_stops_at_any_write_leaves_only_whole_checkpoints(
    minio, bucket, model, monkeypatch
):
    url = f"s3://{bucket}/ckpt"
    densedemo.save(url, model, None, step=1)
    left = None

    def counting(method):
        def call(path, *arguments, **options):
            nonlocal left
            if left is not None and "step-" in str(path) and (left := left - 1) < 0:
                raise StoreError("no request arrives any more")
            return method(path, *arguments, **options)

        return call

    for name in ("mkdir", "writer", "upload", "unlink", "remove_tree"):
        monkeypatch.setattr(ObjectPath, name, counting(getattr(ObjectPath, name)))
    seen = set()
    for step in range(2, 13):
        left = step - 2
        try:
            densedemo.save(url, model, None, step=step, keep=1)
        except DenseDemoError:
            left = None
            assert densedemo.restore(url, model, None).step in (step, max(seen, default=1), 1)
        for path in folder.checkpoints_in(locate(url)):
            Checkpoint.open(path).verify()
        seen |= set(steps_in(url))
    assert 2 not in seen and steps_in(url) == [12]
    assert {key.partition("/")[0] for key in minio.keys(f"{bucket}/ckpt") if "/" in key} == {
        "step-000000012"
    }


@on_native_kernels
def test_a_damaged_checkpoint_is_set_aside_and_other_files_stay(minio, bucket, model):
    url = f"s3://{bucket}/ckpt"
    for step in (1, 2):
        densedemo.save(url, model, None, step=step)
    for key in ("step-000000002/arrays.bin", "step-000000007/mine.txt"):
        (locate(url) / key).write_bytes(b"other bytes")
    assert densedemo.restore(url, model, None).step == 1
    assert str(densedemo.save(url, model, None, step=2)) == f"{url}/step-000000002.1"
    assert {"step-000000002/damaged.json", "step-000000007/mine.txt"} <= set(
        minio.keys(f"{bucket}/ckpt")
    )
    assert steps_in(url) == [1, 2]


def test_a_lease_keeps_others_out_and_is_lost_only_to_one_that_took_over(
    minio, bucket, monkeypatch
):
    marker = locate(f"s3://{bucket}/.lock")
    first = Lease(marker, "there", "folder")
    with pytest.raises(DenseDemoError, match="another running job saves to there"):
        Lease(marker, "there", "folder")
    with first._renewing:  # as if its process were frozen
        time.sleep(leases.SECONDS_TO_LAPSE * 0.6)
    first.confirm()
    with first._renewing:
        second = Lease(marker, "there", "folder")
    with pytest.raises(DenseDemoError, match="has taken there over"):
        first.confirm()
    second.confirm()
    with second._renewing:
        Lease(marker, "there", "folder").release()
    with pytest.raises(DenseDemoError, match="has taken there over"):
        second.confirm()
    for lease in (first, second):
        lease.release()
    assert minio.keys(bucket) == []


@on_native_kernels
def test_the_late_rows_of_a_job_that_was_cut_off_spoil_nothing(minio, bucket, model):
    url = locate(f"s3://{bucket}/ckpt")
    densedemo.save(url, model, None, step=1)
    theirs = folder.medium_of(url).begin(url, 3)
    for step in (2, 3):
        densedemo.save(url, model, None, step=step)
    (theirs / "arrays.bin").write_bytes(b"other bytes")
    assert densedemo.restore(url, model, None).step == 3
    densedemo.save(url, model, None, step=4)
    assert not theirs.exists()


def test_a_second_job_is_refused_and_one_goes_on_after_a_kill(
    minio, bucket, small_data, train, monkeypatch
):
    url = f"s3://{bucket}/ckpt"
    flags = [*SMALL, f"--checkpoint_dir={url}", "--save_steps=1", "--resume"]
    command = [
        *processes.launcher("run_sok_mpi", 2),
        *processes.runner_command("run_sok_mpi", 2, *flags, "--steps=99999"),
    ]
    with background.Job(command, **minio.env, **forked()) as job:
        job.until("step-000000003")
        monkeypatch.setattr(leases, "SECONDS_TO_LAPSE", 10.0)
        with pytest.raises(DenseDemoError, match="another running job saves to"):
            train(*flags)
        for worker in job.workers():
            worker.send_signal(signal.SIGKILL)
    monkeypatch.setattr(leases, "SECONDS_TO_LAPSE", 3.0)
    last = steps_in(url)[-1]
    resumed = train(*flags, f"--steps={last + 2}", "--run_eagerly")
    np.testing.assert_allclose(
        resumed["losses"], train(*SMALL, f"--steps={last + 2}")["losses"][-2:], rtol=1e-4
    )


@pytest.mark.release
def test_a_job_ends_with_one_error_when_the_server_goes_away(minio, bucket, small_data):
    url = f"s3://{bucket}/ckpt"
    flags = [*SMALL, f"--checkpoint_dir={url}", "--save_steps=1", "--steps=99999"]
    command = [
        *processes.launcher("run_sok_mpi", 2),
        *processes.runner_command("run_sok_mpi", 2, *flags),
    ]
    with background.Job(command, **minio.env, **forked()) as job:
        job.until("step-000000003")
        minio.kill()
        assert (
            job.wait() == 1 and "cannot reach s3://" in job.errors and "Traceback" not in job.output
        )
    minio.start()
    Checkpoint.open(folder.newest(locate(url))).verify()


@on_native_kernels
def test_a_server_follows_a_base_path_in_the_store(minio, bucket, engine):
    from densedemo.serving.server.versions import Versions

    url, catalog = f"s3://{bucket}/models", Catalog()
    versions, first = Versions(locate(url)), catalog.learn(9)
    densedemo.export(first, f"{url}/1", tables="external")
    versions.refresh()
    densedemo.export(catalog.learn(9), f"{url}/updates/2", tables="external", since=first)
    versions.refresh()
    minio.kill()
    versions.refresh()
    answer = versions.model.call(versions.model.signatures["keys"], {"key": KEYS})
    np.testing.assert_allclose(answer["output"].ravel(), catalog.scores(), atol=1e-6)
