"""A cache on a stand-in GPU: over host memory, and over a second cache and a disk."""

import re

import pytest

from tests.embedding.store.test_caches import last_line, on_disk, saved
from tests.gpu.clusters import HOROVOD, MIRRORED, MPI, ONE_GPU
from tests.support.tiers import case

WIDTH, STEPS = 256, 12
MODEL = [
    *("--model=dlrm", "--use_synthetic_data", "--slot_num=3", f"--embedding_vec_size={WIDTH}"),
    *(
        f"--bottom_mlp={WIDTH}",
        "--top_mlp=1",
        "--global_batch_size=16",
        "--optimizer=sgd",
        "--no_eval",
    ),
    *(f"--steps={STEPS}", "--checkpoint_dir={out}/ck", "--output_dir={out}"),
]
# TensorFlow sums a bias's gradient with float atomics on a GPU, so only the tables are trained.
MODEL += ["--learning_rate=1e-50", "--embedding_learning_rate=0.5"]
TABLES = {"fixed": "--vocabulary_size=200", "growing": "--max_vocabulary_size_per_gpu=9999"}
# The rows of the fixed tables take 0.6 MB.
OVER_HOST = ["--table_device=cpu", "--table_cache_mb=0.06"]
OVER_DISK = [*on_disk("{out}/rows", 0.06), "--table_host_cache_mb=0.1"]


def jobs(cluster, tables, where):
    flags = [*MODEL, TABLES[tables]]
    return cluster.job(f"uncached {tables}", *flags), cluster.job(
        f"{where[0]} {tables}", *flags, *where
    )


@pytest.mark.parametrize(
    ("plain", "cached"),
    [
        case(
            *jobs(each, tables, where),
            release=(each, tables, where) != (ONE_GPU, "growing", OVER_HOST),
        )
        for each in (ONE_GPU, MIRRORED, MPI, HOROVOD)
        for tables in TABLES
        for where in (OVER_HOST, OVER_DISK)
    ],
)
def test_a_cache_changes_no_bit_and_adds_one_wait(launched, plain, cached):
    assert launched.record(cached)["losses"] == launched.record(plain)["losses"]
    assert saved(launched.output(cached) / "ck") == saved(launched.output(plain) / "ck")
    line = last_line(launched.output(cached))
    figures, misses = line["cache"], (1 - line["cache"]["hit_rate"]) * STEPS * 3 * 16
    assert 0 < figures["fetched_bytes"] <= figures["written_back_bytes"] <= misses * 4 * WIDTH
    if "--table_device=disk" in cached.flags:
        return
    for ours, theirs in zip(launched.logs(cached), launched.logs(plain), strict=True):
        for gpu, counts in ours.steady_step().counts_by_gpu().items():
            before = theirs.steady_step().counts(gpu)
            assert counts.to_host == before.to_host + 1 and counts.launches <= before.launches + 16
        # The host blocks only for that copy, with no launch between the calls that do so.
        kinds = "".join(
            call.kind[0] for call in ours.steady_step().of_kind("kernel", "gemm", "wait")
        )
        assert ours.steady_step().counts().waits and (
            len(re.findall("w+", kinds)) == 1 or cached.cluster == MIRRORED
        )
