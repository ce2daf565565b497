"""What can be known of the GPU path without a GPU: kernels, types, order and placement."""

import numpy as np
import pytest

from tests.support import data
from tests.support.processes import RUNNERS, once, run_jobs

INPUTS = {
    "demo": [
        "--data_filename=demo.file",
        "--dense_units=8",
        "--num_dense_layers=1",
        "--optimizer=adam",
    ],
    "dlrm": [
        "--data_filename=lists.file",
        "--model=dlrm",
        "--bottom_mlp=4",
        "--top_mlp=4,1",
        "--combiner=mean",
        "--optimizer=adagrad",
    ],
    "ncf": ["--data_filename=ratings.file", "--model=ncf", "--optimizer=sgd"],
    "every_input": [
        "--data_filename=lists.file",
        "--model=tests.support.user_models:every_input",
        "--optimizer=adam",
    ],
}
GROWING = {"demo": "lazy_adam", "every_input": "rowwise_adagrad"}
PRECISIONS = ("fp32", "bf16", "fp16")
# TensorFlow's NCCL manager takes these. Horovod takes them too, and refuses bfloat16.
NCCL_TYPES = {"float16", "float32", "float64", "int32", "int64"}
# What may lack a GPU kernel, and why.
HOST_ONLY = {
    "LookupTableFindV2": "a growing table's key index; TensorFlow's hash tables are host-only",
    "LookupTableInsertV2": "the same index",
    "HorovodAllgather": "has a GPU kernel only in a Horovod built with NCCL; this one is not",
    "HorovodAllreduce": "likewise",
    "HorovodAlltoall": "likewise",
}


def cases(runner):
    """Models and engines are blind to the back end, so one back end of each engine has the full grid."""
    full = runner in ("run_tf", "run_sok_mpi")
    grid = [(name, p, False) for name in (INPUTS if full else ["demo"]) for p in PRECISIONS]
    return grid + ([] if runner == "run_tf" else [(name, "fp32", True) for name in GROWING])


def write_data(folder):
    keys = np.random.default_rng(0).integers(0, 40, (48, 3, 2))
    data.write(folder / "demo.file", keys, np.arange(48) % 2, 40)
    data.write_table_and_ratings(folder)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    def launch(runner):
        write_data(folder := tmp_path_factory.mktemp(runner))
        jobs = {}
        for name, precision, grows in cases(runner):
            flags = [
                *INPUTS[name],
                "--global_batch_size=12",
                "--kernels=portable",
                f"--precision={precision}",
            ]
            growth = (
                ["--max_vocabulary_size_per_gpu=99", f"--optimizer={GROWING[name]}"]
                if grows
                else []
            )
            jobs[f"graph {name} {precision} {grows}"] = flags + growth
        return run_jobs(runner, 2, folder, jobs)

    return once(launch)


@pytest.mark.parametrize(
    ("runner", "name", "precision", "grows"), [(r, *case) for r in RUNNERS for case in cases(r)]
)
def test_the_portable_step_has_gpu_kernels_and_nccls_types(traced, runner, name, precision, grows):
    first, *others = (outcomes[f"graph {name} {precision} {grows}"] for outcomes in traced(runner))
    assert set(first["host_only"]) <= {op for op in HOST_ONLY if grows or "Horovod" in op}
    assert ("LookupTableFindV2" in first["host_only"]) == grows  # so the check can see such ops
    assert set(first["index_key_sources"]) == ({"Unique"} if grows else set())
    if runner != "run_sok_mirrored":
        assert {"float32", "int64"} <= set(first["collective_types"]) <= NCCL_TYPES
        assert first["collectives"] == others[0]["collectives"] and first["collectives"][1]


def test_table_device_cpu_keeps_the_rows_on_the_host_and_the_answer(tmp_path_factory):
    """Logical devices stand in for GPUs: the second worker's rows move to the first device."""
    write_data(folder := tmp_path_factory.mktemp("table_device"))
    flags = [
        *INPUTS["demo"],
        "--global_batch_size=12",
        "--max_vocabulary_size_per_gpu=99",
        "--optimizer=lazy_adam",
    ]
    jobs = {
        f"{kind}_{k}": [*flags, f"--kernels={k}"]
        for kind in ("graph", "train")
        for k in ("native", "portable")
    }
    (auto,), (host,) = (
        run_jobs("run_sok_mirrored", 2, folder, jobs, TABLE_DEVICE=d) for d in ("auto", "cpu")
    )
    for kernels in ("native", "portable"):
        assert auto[f"graph_{kernels}"]["row_devices"] == ["CPU:0", "CPU:1"]
        assert host[f"graph_{kernels}"]["row_devices"] == ["CPU:0"]
        assert host[f"train_{kernels}"]["losses"] == auto[f"train_{kernels}"]["losses"]
