"""TensorFlow's own placer on the real training step, with the GPU ops loaded and GPUs that are only names."""

import json

import pytest

from densedemo.embedding.kernels import compilers
from tests.support import data, placement
from tests.support.processes import python, require

DLRM = ["--model=dlrm", "--use_synthetic_data", "--bottom_mlp=4", "--top_mlp=4,1"]
MODELS = {
    "two_tables": [*DLRM, "--slot_num=2", "--vocabulary_size=9"],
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
JOBS = {
    f"{name}-{workers}": [workers, [*flags, "--kernels=cuda"]]
    for name, flags in MODELS.items()
    for workers in (1, 2)
}
OTHERS = {
    "portable": [1, [*MODELS["two_tables"], "--kernels=portable"]],
    "tables_on_host": [1, [*MODELS["growing_bags"], "--kernels=native", "--table_device=cpu"]],
}
SYNCHRONISING = {"Unique", "Where", "DynamicPartition"}  # stock ops that wait for their own result
pytestmark = pytest.mark.release  # it builds the real CUDA kernels, and traces a dozen steps


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    require(compilers.toolkits(), "nvcc")
    data.write_table_and_ratings(folder := tmp_path_factory.mktemp("placement"))
    jobs = {n: [w, [*flags, "--global_batch_size=12"]] for n, (w, flags) in (JOBS | OTHERS).items()}
    (folder / "jobs.json").write_text(json.dumps(jobs))
    python("-m", "tests.support.placement", folder, cwd=folder, timeout=550)
    return {name: placement.read(folder / f"{name}.tsv") for name in jobs}


def ours(ops):
    return [op for op in ops.values() if op.type.startswith("DenseDemo")]


def waits_in_lookups(ops):
    """The layer's own ops, forward and backward, and whatever our ops take from a GPU."""
    fed = {name for op in ours(ops) for name, _ in op.inputs}
    waits = {name for name in placement.sent_to_host(ops) if "/embedding/" in name or name in fed}
    return waits | {n for n, op in ops.items() if op.type in SYNCHRONISING and "GPU" in op.device}


@pytest.mark.parametrize("job", JOBS)
def test_each_op_is_on_its_workers_gpu_with_each_argument_in_the_right_memory(placed, job):
    gpus = [f"GPU:{i}" for i in range(JOBS[job][0])]
    for kind in {op.type for op in ours(placed[job])}:
        assert sorted({op.device for op in ours(placed[job]) if op.type == kind}) == gpus, kind
    for op in ours(placed[job]):
        expected = ["H" if name.startswith(("host_", "shard")) else "D" for name in op.arguments]
        assert list(op.input_memory + op.output_memory) == expected, op


def test_the_jobs_have_every_op_of_a_step(placed):
    kinds = {op.type.removeprefix("DenseDemo") for job in JOBS for op in ours(placed[job])}
    exchange = {"Route", "Serve", "Expand", "Collapse", "Claim", "Narrow", "Widen"}
    assert kinds == exchange | {
        "LocalLookup",
        "LocalClaim",
        "Update",
        "PairDots",
        "PairDotsGradient",
    }


@pytest.mark.parametrize("model", MODELS)
def test_a_lookup_never_waits_for_one_gpu_and_once_for_each_of_two(placed, model):
    assert waits_in_lookups(placed[f"{model}-1"]) == set()
    ops = placed[f"{model}-2"]
    waits = [ops[name] for name in waits_in_lookups(ops)]
    assert sorted((op.device, op.type) for op in waits) == [
        (f"GPU:{i}", "EnsureShape") for i in (0, 1)
    ]


def test_the_portable_kernels_waits_are_seen(placed):
    assert len(waits_in_lookups(placed["portable"])) > 4


@pytest.mark.parametrize("workers", [1, 2])
def test_our_ops_and_the_steps_waits_are_as_many_for_26_tables_as_for_2(placed, workers):
    few, many = (placed[f"{name}_tables-{workers}"] for name in ("two", "many"))
    assert sorted(op.type for op in ours(few)) == sorted(op.type for op in ours(many))
    assert len(placement.sent_to_host(few)) == len(placement.sent_to_host(many))


def test_the_native_ops_stay_on_the_host_beside_a_gpu(placed):
    ops = placed["tables_on_host"]
    assert {op.device for op in ours(ops)} == {"CPU:0"}
    assert {op.device for op in ops.values() if "MatMul" in op.type} == {"GPU:0"}
