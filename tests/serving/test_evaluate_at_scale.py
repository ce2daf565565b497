"""The memory of an evaluation of 50 million samples on two workers, sliced by a million values."""

import contextlib
import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.background import Job
from tests.support.processes import PLAIN_START, launcher

PART = 1_000_000


def write_parts(folder, count):
    random = np.random.default_rng(0)
    Path(folder).mkdir()
    for number in range(count):
        tab = random.integers(0, 50, PART)
        columns = {
            "click": random.random(PART) < 0.05 + tab / 200,
            "tab": tab,
            "hour": random.integers(0, 2000, PART),
            "user": random.integers(0, 5_000_000, PART),
            "video": (random.random(PART) ** 2 * 1_000_000).astype(int),
        }
        pq.write_table(pa.table(columns), f"{folder}/{number}.parquet")


def evaluated(log):
    """Returns the report, the workers' peaks of private memory in sum, the peak of scratch and the time."""
    flags = [
        "ckpt",
        f"--data_filename={log}",
        "--slice_by=video",
        "--output=report.json",
        "--batch_size=65536",
    ]
    command = [*launcher("run_sok_mpi", 2), sys.executable, "-m", "densedemo", "evaluate", *flags]
    peaks, scratch, started = {}, 0, time.monotonic()
    with Job(command, **PLAIN_START) as job:
        job.until(lambda: len(job.workers()) == 2)
        workers = job.workers()
        while job.process.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                for worker in workers:
                    usage = worker.memory_info()
                    peaks[worker] = max(peaks.get(worker, 0), usage.rss - usage.shared)
                files = [
                    path.stat() for w in workers for path in Path(f"/proc/{w.pid}/fd").iterdir()
                ]
                scratch = max(scratch, sum(file.st_size for file in files if not file.st_nlink))
            time.sleep(0.02)
        assert job.wait() == 0, job.output
    return (
        json.loads(Path("report.json").read_text()),
        sum(peaks.values()),
        scratch,
        time.monotonic() - started,
    )


@pytest.mark.release
@pytest.mark.timeout(1500)
def test_a_sample_takes_under_16_bytes(here, train, own_cache):
    write_parts("log", 50)
    pq.write_table(pq.read_table("log/0.parquet")[:200_000], "small.parquet")
    Path("features.toml").write_text(
        'label = "click"\ncategorical = ["tab", "hour"]\ngroup = "user"'
    )
    flags = ["--data_filename=small.parquet", "--features=features.toml", "--learning_rate=0.01"]
    train(
        *flags,
        "--model=deepfm",
        "--deepfm_mlp=8",
        "--embedding_vec_size=4",
        "--checkpoint_dir=ckpt",
    )
    _, little, _, _ = evaluated("small.parquet")
    report, much, scratch, seconds = evaluated("log")
    samples = report["overall"]["samples"]
    print(
        f"{little >> 20} and {much >> 20} MB, {scratch / samples:.1f} bytes of scratch, {seconds:.0f} s"
    )
    assert samples == 50 * PART and much - little < 16 * samples
    slices = report["slices"]["video"]
    assert (
        len(slices) == 101 and list(slices)[:3] == ["0", "1", "2"] and list(slices)[-1] == "(other)"
    )
    assert sum(each["samples"] for each in slices.values()) == samples
    assert slices["(other)"]["auc"] == pytest.approx(report["overall"]["auc"], abs=1e-3)
