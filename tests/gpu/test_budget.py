"""What a training step may ask of a GPU's driver. docs/performance.md has the counts themselves."""

import pytest

from tests.gpu import programs
from tests.gpu.clusters import DLRM, HOROVOD, MIRRORED, MPI, ONE_GPU, dlrm
from tests.support.tiers import case

ARRAYS_OF_A_BATCH = 3  # keys, floats and labels
STAGING = 3  # launches of the thread that prepares the next batch, which fall into either step


def with_default_batch(cluster):
    """Larger batches are sorted by other kernels."""
    return cluster.job("full_batch", *(flag for flag in DLRM if "batch" not in flag), "--steps=7")


DLRM_JOBS = [
    *(case(dlrm(c), release=c not in (ONE_GPU, MPI)) for c in (ONE_GPU, MPI, HOROVOD, MIRRORED)),
    *(case(with_default_batch(c), release=True) for c in (ONE_GPU, MPI)),
]


@pytest.mark.parametrize("job", DLRM_JOBS)
def test_a_step_keeps_its_budget(launched, job):
    most_launches, most_to_host = (130, 1) if job.cluster.workers == 1 else (170, 3)
    for log in launched.logs(job):
        steps = [step for number, step in log.steps().items() if number >= 2]
        for gpu in log.steady_step().counts_by_gpu():
            counts = [step.counts(gpu) for step in steps]
            assert 50 < max(each.launches for each in counts) <= most_launches
            assert 1 <= max(each.to_host for each in counts) <= most_to_host
            assert sum(each.waits for each in counts) == 0
            # A thread copies the next batch meanwhile, so its copies may fall into either step.
            assert sum(each.to_gpu for each in counts) <= (ARRAYS_OF_A_BATCH + 2) * len(steps)


@pytest.mark.parametrize("job", [dlrm(MPI), case(dlrm(HOROVOD), release=True)])
def test_no_collective_waits_for_a_copy_to_the_host(launched, job):
    """The counts of the next batch's keys come back before the step, and the verdict after the all-reduce."""
    for log in launched.logs(job):
        calls = log.steady_step().of_kind("D2H", "nccl")
        words = [
            "copy" if c.kind == "D2H" else "sum" if "AllReduce" in c.detail else "exchange"
            for c in calls
        ]
        assert sorted(words) == ["copy"] * 2 + ["exchange"] * 3 + ["sum"]
        assert words[0] == "copy" and "copy" not in words[1 : words.index("sum")]


def sized(cluster, tables, layers):
    shape = [f"--slot_num={tables}", f"--top_mlp={'8,' * layers}1", "--bottom_mlp=4"]
    data = ["--use_synthetic_data", "--vocabulary_size=9", "--global_batch_size=16"]
    return cluster.job(
        f"{tables}_tables_{layers}_layers", "--model=dlrm", *shape, *data, "--steps=7"
    )


@pytest.mark.parametrize(
    ("small", "more_tables", "more_layers"),
    [
        case(sized(c, 4, 1), sized(c, 100, 1), sized(c, 4, 11), release=c != ONE_GPU, id=str(c))
        for c in (ONE_GPU, MPI, MIRRORED)
    ],
)
def test_tables_add_nothing_and_layers_only_their_own_passes(
    launched, small, more_tables, more_layers
):
    def counted(job):
        counts = launched.logs(job)[0].steady_step().counts(0)
        return counts.launches, counts.to_host, counts.between_gpus

    launches, *copies = counted(small)
    assert counted(more_tables) == (pytest.approx(launches, abs=STAGING), *copies)
    # Forward: a product, the bias and the activation. Backward: two products, and those two again.
    assert counted(more_layers) == (pytest.approx(launches + 10 * 7, abs=STAGING), *copies)


def dien(longest):
    flags = [f"--data_filename=history_{longest}.file", "--embedding_vec_size=4", "--steps=7"]
    return ONE_GPU.job(f"dien_{longest}", "--model=dien", *flags)


@pytest.mark.release
@pytest.mark.parametrize(("short", "longer"), [(dien(3), dien(6))])
def test_a_position_of_a_history_adds_a_few_launches_and_no_copy(launched, short, longer):
    """That is for two GRUs, forward and backward."""
    before, after = (launched.logs(job)[0].steady_step().counts(0) for job in (short, longer))
    assert 3 * 20 < after.launches - before.launches <= 3 * 54 + STAGING
    assert after.to_host <= before.to_host + 1 and after.waits == 0


@pytest.mark.release
@pytest.mark.parametrize("job", [MIRRORED.job("heap", program=programs.heap_growth)])
def test_mirrored_steps_leak_nothing(launched, job):
    """An instance key for each all-reduce would take 1,700 bytes a step."""
    assert launched.record(job)["bytes_a_step"] < 300
