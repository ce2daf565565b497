"""Stopping and resuming across runners, worker counts and kernels, under the real launchers."""

import numpy as np
import pytest

from tests.support import checkpoints
from tests.support.jobs import MIRRORED, MPI_OVER_TENSORFLOW, PAIRS, Cluster
from tests.support.processes import RUNNERS
from tests.support.tiers import case

COMMON = ["--global_batch_size=12", "--steps=6", "--learning_rate=0.02", "--lr_schedule=cosine"]
COMMON += ["--checkpoint_dir={out}/ckpt", "--resume"]
DEMO = [*COMMON, "--data_filename=scattered.file", "--dense_units=8", "--num_dense_layers=2"]
SCENARIOS = {  # an epoch of scattered.file has four steps
    "demo": [*DEMO, "--shuffle", "--optimizer=adam"],
    "ncf": [*COMMON, "--data_filename=ratings.file", "--model=ncf", "--optimizer=adam"],
    "growing": [*DEMO, "--shuffle", "--optimizer=lazy_adam", "--max_vocabulary_size_per_gpu=99"],
}
NEXT = dict(zip(RUNNERS, [*RUNNERS[1:], RUNNERS[0]], strict=True))


def cases(usual, then, *more_flags):
    """A straight run, its first half, and the rest on the cluster that `then` gives."""
    for cluster in PAIRS:
        for name, flags in SCENARIOS.items():
            if name != "growing" or "run_tf" not in (cluster.runner, then(cluster).runner):
                straight = cluster.job(f"straight-{name}", *flags)
                half = cluster.job(f"half-{name}", *flags, "--stop_at_iter=3")
                rest = then(cluster).job(
                    f"{name}-from-{cluster}", *flags, *more_flags, continues=half
                )
                yield case(straight, rest, release=usual.get(cluster) != name, id=str(rest))


def last_checkpoint(launched, job):
    return checkpoints.newest(launched.output(job) / "ckpt")


@pytest.mark.parametrize(
    ("straight", "rest"),
    list(cases({MIRRORED: "ncf"}, lambda cluster: cluster)),
)
def test_resuming_is_equal_bit_for_bit(launched, straight, rest):
    halves = [launched.record(job)["losses"] for job in (rest.continues, rest)]
    assert [len(half) for half in halves] == [3, 3]
    assert halves[0] + halves[1] == launched.record(straight)["losses"]
    checkpoints.assert_identical(*(last_checkpoint(launched, job) for job in (rest, straight)))


@pytest.mark.parametrize(
    ("straight", "rest"),
    list(
        cases(
            {MIRRORED: "ncf"},
            lambda cluster: Cluster(NEXT[cluster.runner], 3),
            "--kernels=portable",
        )
    ),
)
def test_two_workers_then_three_of_another_runner_equal_a_straight_run(launched, straight, rest):
    before, after = launched.record(straight), launched.record(rest)
    assert (after["runner"], after["workers"], after["first_step"]) == (rest.cluster.runner, 3, 3)
    np.testing.assert_allclose(after["losses"], before["losses"][3:], rtol=1e-5)
    end = last_checkpoint(launched, straight)
    checkpoints.assert_close(last_checkpoint(launched, rest), end)
    manifest, arrays = checkpoints.manifest_of(end), checkpoints.contents(end)
    state = [f"{t['name']}/{matrix}" for t in manifest["tables"] for matrix in t["state"]]
    state += [array for array in arrays if array.startswith("optimizer/Adam/m")]
    assert len(state) > 2 * len(manifest["tables"])
    assert all(np.abs(arrays[array]).max() > 0 for array in state)
    assert arrays["optimizer/iterations"] == 6


NINE = [*COMMON, "--global_batch_size=9", "--data_filename_prefix=shard_", "--shuffle"]
NINE += ["--dense_units=8", "--num_dense_layers=2", "--optimizer=adam"]
ON_THREE = Cluster("run_sok_mpi", 3).job("half-nine", *NINE, "--stop_at_iter=3")
ON_TWO = MPI_OVER_TENSORFLOW.job("rest-nine", *NINE, continues=ON_THREE)


@pytest.mark.parametrize(
    ("straight", "rest"), [(Cluster("run_sok_mirrored", 1).job("nine", *NINE), ON_TWO)]
)
def test_a_job_that_loses_a_worker_resumes_with_uneven_slices(launched, straight, rest):
    expected = launched.record(straight)["losses"][3:]
    np.testing.assert_allclose(launched.record(rest)["losses"], expected, rtol=1e-5)
    checkpoints.assert_close(*(last_checkpoint(launched, job) for job in (rest, straight)))
