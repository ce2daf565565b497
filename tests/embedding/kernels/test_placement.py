"""TensorFlow's own placer on each engine runner's real step, with GPUs that are only names."""

import functools
import json
import sys
from collections import Counter

import pytest

from tests.support import data, placement
from tests.support.processes import launcher, run
from tests.support.tiers import case

DLRM = ["--model=dlrm", "--use_synthetic_data", "--bottom_mlp=4", "--top_mlp=4,1"]
MODELS = {
    "one_table": [*DLRM, "--slot_num=1", "--vocabulary_size=9"],
    "many_tables": [*DLRM, "--vocabulary_size=9"],
    "growing_bags": [
        *DLRM,
        "--slot_num=2",
        "--max_vocabulary_size_per_gpu=9",
        "--nnz_per_slot=3",
        "--combiner=mean",
        "--precision=bf16",
    ],
    "ragged": ["--model=dlrm", "--data_filename=lists.file", "--combiner=sqrtn"],
    "demo": ["--use_synthetic_data", "--dense_units=4", "--num_dense_layers=1"],
}
MODELS["on_host"] = [*MODELS["growing_bags"], "--kernels=native", "--table_device=cpu"]
MODELS["replicated"] = [*MODELS["many_tables"], "--placement=replicated"]
MODELS["portable"] = [*MODELS["one_table"], "--kernels=portable"]
MIRRORED, MPI, HOROVOD = "run_sok_mirrored", "run_sok_mpi", "run_sok_horovod"
# For a step of DLRM on fixed tables: the tensors that the host takes from a GPU, and so waits for;
# those that it sends to one; and those between GPUs, NCCL's aside. Horovod was built for host memory.
BUDGETS = {
    (MIRRORED, 1): (2, 4, 0),
    (MIRRORED, 2): (9, 10, 10),
    (MPI, 2): (6, 6, 0),
    (HOROVOD, 2): (10, 10, 0),
}
ON_GPUS = ["one_table", "many_tables", "growing_bags", "ragged", "demo"]
JOBS = [
    case(MIRRORED, workers, model, release=model in ("ragged", "demo"))
    for model in ON_GPUS
    for workers in (1, 2)
]
JOBS += [case(MIRRORED, 2, "replicated", release=True)]
JOBS += [case(MPI, 2, model, release=model != "many_tables") for model in ON_GPUS]
SYNCHRONISING = {"Unique", "Where", "DynamicPartition"}  # stock ops that wait for their own result
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def placed(request, tmp_path_factory):
    """Gives a step's ops. Each runner is launched once, for all that the selected tests name."""
    selected = [i.callspec.params for i in request.session.items if "placed" in i.fixturenames]

    @functools.cache
    def launch(runner):
        data.write_table_and_ratings(folder := tmp_path_factory.mktemp("placement"))
        jobs = {
            f"{model}-{p['workers']}": [p["workers"], flags_of(model)]
            for p in selected
            for model in ([p["model"]] if "model" in p else ["one_table", "many_tables"])
            if p["runner"] == runner
        }
        (folder / "jobs.json").write_text(json.dumps(jobs))
        script = [sys.executable, "-m", "tests.support.placement", folder, runner]
        run([*launcher(runner, 2), *script], cwd=folder, timeout=800)
        return folder

    return lambda runner, workers, model: placement.read(launch(runner) / f"{model}-{workers}.tsv")


def flags_of(model):
    kernels = [] if any("--kernels" in flag for flag in MODELS[model]) else ["--kernels=cuda"]
    return [*MODELS[model], *kernels, "--global_batch_size=12"]


def ours(ops):
    return [op for op in ops.values() if op.type.startswith("DenseDemo")]


def waits_in_lookups(ops):
    """The layer's own ops, forward and backward, and whatever our ops take from a GPU."""
    fed = {name for op in ours(ops) for name, _ in op.inputs}
    waits = {name for name in placement.sent_to_host(ops) if "/embedding/" in name or name in fed}
    return waits | {n for n, op in ops.items() if op.type in SYNCHRONISING and "GPU" in op.device}


@pytest.mark.parametrize(("runner", "workers"), BUDGETS)
def test_a_step_keeps_its_budget_of_waits_and_copies_for_1_table_and_26(placed, runner, workers):
    def counted(ops):
        moves = [(a, b) for name, _, a, b in placement.copies(ops) if "Const" not in ops[name].type]
        waits, sent = (sum(move[side] == "host" for move in moves) for side in (1, 0))
        return (waits, sent, len(moves) - waits - sent), Counter(op.type for op in ours(ops))

    one, many = (counted(placed(runner, workers, model)) for model in ("one_table", "many_tables"))
    assert one == many
    assert one[0] == BUDGETS[runner, workers]


@pytest.mark.parametrize(("runner", "workers", "model"), JOBS)
def test_each_op_is_on_its_workers_gpu_with_each_argument_in_the_right_memory(
    placed, runner, workers, model
):
    ops, gpus = ours(placed(runner, workers, model)), workers if runner == MIRRORED else 1
    kinds = {op.type.removeprefix("DenseDemo") for op in ops}
    assert kinds >= {
        "Update",
        *(["Serve", "Expand", "Collapse"] if workers > 1 else ["LocalLookup"]),
    }
    assert ("NcclStartAllToAll" in kinds) == (runner == MPI)
    for kind in {op.type for op in ops}:
        assert {op.device for op in ops if op.type == kind} == {f"GPU:{i}" for i in range(gpus)}, (
            kind
        )
    for op in ops:
        expected = ["H" if name.startswith(("host_", "shard")) else "D" for name in op.arguments]
        assert list(op.input_memory + op.output_memory) == expected, op


@pytest.mark.parametrize(("runner", "workers", "model"), JOBS)
def test_a_lookup_waits_only_for_counts_that_another_worker_needs(placed, runner, workers, model):
    """Under MPI they were fetched a step before."""
    ops = placed(runner, workers, model)
    waits = sorted((ops[name].device, ops[name].type) for name in waits_in_lookups(ops))
    is_sent = (runner, workers) == (MIRRORED, 2)
    assert waits == [(f"GPU:{i}", "ConcatV2") for i in (0, 1) if is_sent]


@pytest.mark.parametrize(("runner", "workers", "model"), [(MIRRORED, 1, "portable")])
def test_the_portable_kernels_waits_are_seen(placed, runner, workers, model):
    assert len(waits_in_lookups(placed(runner, workers, model))) > 2


@pytest.mark.parametrize(("runner", "workers", "model"), [(MIRRORED, 1, "on_host")])
def test_only_distinct_rows_cross_from_tables_on_the_host(placed, runner, workers, model):
    ops = placed(runner, workers, model)
    places = {(op.type.removeprefix("DenseDemo"), op.device) for op in ours(ops)}
    assert {kind for kind, device in places if device == "CPU:0"} == {
        "Serve",
        "Claim",
        "Update",
        "Discard",
    }
    assert {kind for kind, device in places if device == "GPU:0"} >= {"Route", "Expand", "Collapse"}
    assert {op.device for op in ops.values() if "MatMul" in op.type} == {"GPU:0"}
