"""What can be known of the GPU path without a GPU: kernels, types, order and placement."""

from dataclasses import replace

import pytest

from tests.support.jobs import BASELINE, HOROVOD, MIRRORED, MPI, MPI_OVER_TENSORFLOW, PAIRS
from tests.support.tiers import case

DLRM = ["--model=dlrm", "--bottom_mlp=4", "--top_mlp=4,1", "--combiner=mean"]
EVERY_INPUT = "--model=tests.support.user_models:every_input"
MODELS = {
    "demo": [
        "--data_filename=fixed.file",
        "--dense_units=8",
        "--num_dense_layers=1",
        "--optimizer=adam",
    ],
    "dlrm": ["--data_filename=lists.file", *DLRM, "--optimizer=adagrad"],
    "ncf": ["--data_filename=ratings.file", "--model=ncf", "--optimizer=sgd"],
    "every_input": ["--data_filename=lists.file", EVERY_INPUT, "--optimizer=adam"],
}
GROWING = {"demo": "lazy_adam", "every_input": "rowwise_adagrad"}
PRECISIONS = ("fp32", "bf16", "fp16")
# TensorFlow's NCCL manager takes these. Horovod takes them too, and refuses bfloat16.
NCCL_TYPES = {"float16", "float32", "float64", "int32", "int64"}
# These may lack a GPU kernel. TensorFlow's hash tables, which index a growing table, are host-only.
KEY_INDEX = {"LookupTableFindV2", "LookupTableInsertV2", "LookupTableRemoveV2"}
HOST_COLLECTIVES = {
    HOROVOD: {"HorovodAllgather", "HorovodAllreduce", "HorovodAlltoall"},  # unless built with NCCL
    MPI: {"PyFunc"},  # MPI moves the host's memory
}
USUAL = {
    BASELINE: ["demo-bf16"],
    MIRRORED: ["every_input-fp32-growing"],
    MPI: ["dlrm-bf16"],
    MPI_OVER_TENSORFLOW: [],
    HOROVOD: ["demo-fp16"],
}


def cases():
    """Models and engines are blind to the back end, so not every back end has every model."""
    for cluster in PAIRS:
        names = ["demo"] if cluster in (MIRRORED, HOROVOD) else MODELS
        grid = [(name, precision, False) for name in names for precision in PRECISIONS]
        grid += [(name, "fp32", True) for name in GROWING if cluster != BASELINE]
        for name, precision, grows in grid:
            flags = [*MODELS[name], "--global_batch_size=12", f"--precision={precision}"]
            if grows:
                flags += ["--max_vocabulary_size_per_gpu=99", f"--optimizer={GROWING[name]}"]
            label = f"{name}-{precision}" + "-growing" * grows
            job = cluster.job(f"graph-{label}", *flags, "--kernels=portable", traces=True)
            yield case(job, grows, release=label not in USUAL[cluster], id=str(job))


@pytest.mark.parametrize(("job", "grows"), list(cases()))
def test_the_portable_step_has_gpu_kernels_and_nccls_types(launched, job, grows):
    first, *others = launched.records(job)
    allowed = HOST_COLLECTIVES.get(job.cluster, set()) | (KEY_INDEX if grows else set())
    assert set(first["host_only"]) <= allowed
    assert ("LookupTableFindV2" in first["host_only"]) == grows  # so the check can see such ops
    assert set(first["index_key_sources"]) == ({"Unique"} if grows else set())
    if job.cluster != MIRRORED:
        assert {"float32", "int64"} <= set(first["collective_types"]) <= NCCL_TYPES
        kinds, are_chained = first["collectives"]
        assert first["collectives"] == others[0]["collectives"]
        # The others' all-to-alls are matched by name, and overlap. test_overlap.py has their order.
        assert are_chained == (job.cluster in (BASELINE, MPI))
        assert {kind == "PyFunc" for kind in kinds} == {job.cluster == MPI}


def table_device_case(kernels):
    flags = [*MODELS["demo"], "--global_batch_size=12", "--max_vocabulary_size_per_gpu=99"]
    flags += ["--optimizer=lazy_adam", f"--kernels={kernels}"]
    jobs = [
        cluster.job(f"{kind}-rows-{kernels}", *flags, traces=kind == "graph")
        for kind in ("graph", "train")
        for cluster in (MIRRORED, replace(MIRRORED, table_device="cpu"))
    ]
    return case(*jobs, release=kernels == "portable", id=kernels)


@pytest.mark.parametrize(
    ("graph", "host_graph", "run", "host_run"), list(map(table_device_case, ["native", "portable"]))
)
def test_table_device_cpu_keeps_the_rows_on_the_host_and_the_answer(
    launched, graph, host_graph, run, host_run
):
    """Logical devices stand in for GPUs: the second worker's rows move to the first device."""
    assert launched.record(graph)["row_devices"] == ["CPU:0", "CPU:1"]
    assert launched.record(host_graph)["row_devices"] == ["CPU:0"]
    assert launched.record(host_run)["losses"] == launched.record(run)["losses"]
