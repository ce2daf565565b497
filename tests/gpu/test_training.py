"""The runners on stand-in GPUs reach the losses of one worker on the CPU."""

import pytest

from tests.gpu.clusters import (
    ALONE,
    DIN,
    DLRM,
    HOROVOD,
    MIRRORED,
    MPI,
    ONE_GPU,
    PAIRS,
    SMALL_DLRM,
    TABLES_ON_HOST,
    TUTORIAL,
    dlrm,
)
from tests.support import sequences
from tests.support.tiers import case

STEPS = "--steps=4"
NEXT_ITEM = ["--data_filename=sequences.file", *sequences.SMALL, "--optimizer=sgd"]
OPTIONS = {
    "din": [*DIN, STEPS],
    "dien": [*DIN, STEPS, "--model=dien", "--dien_auxiliary=5,4"],
    "sasrec": [*NEXT_ITEM, STEPS, "--model=sasrec", "--max_vocabulary_size_per_gpu=99"],
    "hstu": [*NEXT_ITEM, STEPS, "--model=hstu"],
    "portable": [*SMALL_DLRM, STEPS, "--kernels=portable"],
    "growing": [*TUTORIAL, STEPS, "--max_vocabulary_size_per_gpu=1000", "--optimizer=adagrad"],
    "cuts": [*SMALL_DLRM, "--steps=6", "--table_capacity=20", "--cut_every=2"],
}


def assert_as_on_cpu(launched, on_cpu, job, kernels):
    expected = on_cpu(job)
    for record in launched.records(job):
        assert "error" not in record, record["error"]
        assert (record["workers"], record["kernels"]) == (job.cluster.workers, kernels)
        assert record["hardware"]["gpus"][0] == "Stand-in GPU"
        assert record["losses"] == pytest.approx(expected["losses"], rel=1e-4)
        assert record["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    if job.cluster.runner != "run_tf":
        assert total_rows(launched.record(job)) == total_rows(expected)

    # The work was done on the GPUs, and went between them through NCCL.
    steps = [log.steps()[1] for log in launched.logs(job)]
    counts = {gpu: each for step in steps for gpu, each in step.counts_by_gpu().items()}
    assert sorted(counts) == list(range(job.cluster.workers))
    for each in counts.values():
        assert each.gemms and each.kernels
        assert each.nccl or job.cluster.workers == 1
    for step in steps if kernels == "cuda" else []:
        assert any("densedemo" in call.detail for call in step.of_kind("kernel"))


def total_rows(record):
    return {table: sum(rows) for table, rows in record["table_rows"].items()}


def main_jobs():
    for cluster in (*ALONE, *PAIRS):
        if cluster.runner == "run_tf":  # it has only fixed tables, and Keras's Adam
            buckets = ["--data_filename=criteo_buckets.file", "--optimizer=adam"]
            yield case(cluster.job("dlrm", *DLRM, *buckets, STEPS), release=True)
        else:
            yield case(dlrm(cluster), release=cluster not in (ONE_GPU, MPI))
        flags = [*TUTORIAL, STEPS, "--eval_fraction=0.3"]
        flags += ["--optimizer=adam"] * (cluster.runner == "run_tf")
        yield case(cluster.job("tutorial", *flags), release=True)


@pytest.mark.parametrize("job", list(main_jobs()))
def test_every_runner_trains_as_on_the_cpu(launched, on_cpu, job):
    assert_as_on_cpu(
        launched, on_cpu, job, "portable" if job.cluster.runner == "run_tf" else "cuda"
    )


@pytest.mark.release
@pytest.mark.parametrize(
    "job",
    [
        cluster.job(name, *flags)
        for cluster in (ONE_GPU, MIRRORED, MPI, HOROVOD)
        for name, flags in OPTIONS.items()
    ],
)
def test_other_models_kernels_and_tables(launched, on_cpu, job):
    assert_as_on_cpu(launched, on_cpu, job, "portable" if job.name == "portable" else "cuda")
    if job.name == "cuts":
        uncut = on_cpu(job, "--table_capacity=1000")
        assert sum(total_rows(launched.record(job)).values()) < sum(total_rows(uncut).values())


@pytest.mark.release
@pytest.mark.parametrize(
    "job", [each.job("dlrm", *SMALL_DLRM, STEPS, "--eval_fraction=0.01") for each in TABLES_ON_HOST]
)
def test_tables_in_host_memory(launched, on_cpu, job):
    assert_as_on_cpu(launched, on_cpu, job, "native")


def saving(cluster):
    flags = [*SMALL_DLRM, "--steps=6", "--checkpoint_dir={out}/ckpt", "--resume"]
    return cluster.job("saving", *flags, "--stop_at_iter=3")


@pytest.mark.release
@pytest.mark.parametrize("job", [saving(each) for each in (ONE_GPU, MIRRORED, MPI, HOROVOD)])
def test_the_cpu_resumes_what_gpus_have_saved(launched, on_cpu, job):
    straight = on_cpu(job.cluster.job("straight", *SMALL_DLRM, "--steps=6"))
    start, end = launched.record(job), on_cpu(job, "--stop_at_iter=6", resuming=job)
    assert (start["kernels"], end["kernels"], end["first_step"]) == ("cuda", "native", 3)
    assert start["losses"] + end["losses"] == pytest.approx(straight["losses"], rel=1e-4)
    assert total_rows(end) == total_rows(straight)
