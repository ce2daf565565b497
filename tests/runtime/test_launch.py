"""What a worker reads from its launcher's environment."""

import json
import shutil

import pytest

from densedemo.errors import DenseDemoError
from densedemo.runtime.launch import Launch
from tests.support.processes import assert_one_clear_error, python, require, run


def tf_config(role, index=0, **cluster):
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})


def test_tf_config_puts_the_chief_first(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", tf_config("worker", 1, worker=["b:1", "a:2"], chief=["a:1"]))
    assert Launch.detect() == Launch("tf_config", 2, 3, 1, 2, ("a:1", "b:1", "a:2"))
    for text in ("{", tf_config("worker", 1, worker=["a:1"]), tf_config("worker", worker=["a"])):
        monkeypatch.setenv("TF_CONFIG", text)
        with pytest.raises(DenseDemoError, match="TF_CONFIG cannot be used"):
            Launch.detect()


@pytest.mark.parametrize("role", ["worker", "ps"])
def test_parameter_servers_are_refused_with_the_reason(role):
    config = tf_config(role, chief=["localhost:3"], worker=["localhost:1"], ps=["localhost:2"])
    done = python("-m", "densedemo.run_tf", check=False, TF_CONFIG=config)
    assert_one_clear_error(done, "parameter servers", "workers hold the tables' rows", "Use run_ps")


def test_slurms_binding_decides_a_tasks_gpu(monkeypatch):
    from densedemo.runtime.devices import choose_gpus

    step = {
        "PROCID": 6,
        "STEP_NUM_TASKS": 10,
        "LOCALID": 2,
        "NODEID": 1,
        "STEP_TASKS_PER_NODE": "4(x2),2",
    }
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    launch = Launch.detect()
    assert launch == Launch("slurm", 6, 10, 2, 4)
    assert choose_gpus(launch, "auto", 4, None, mirrored=False) == (2,)  # --gpus-per-node=4
    with pytest.raises(DenseDemoError, match="1 GPU for 4 workers"):
        choose_gpus(launch, "auto", 1, None, mirrored=False)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    assert choose_gpus(launch, "auto", 1, None, mirrored=False) == (0,)


@pytest.mark.slow
def test_a_gpu_that_a_wrapper_chose_is_the_workers_own_and_an_inherited_one_is_not():
    require(shutil.which("mpiexec"), "MPI")
    code = "from densedemo.runtime.launch import Launch; print('own:', Launch.detect().binds_gpus)"
    for wrapper, own in [([], False), (["env", "CUDA_VISIBLE_DEVICES=1"], True)]:
        done = run(["mpiexec", "-n", "2", *wrapper, "python", "-c", code], CUDA_VISIBLE_DEVICES="0")
        assert done.stdout.count(str(own)) == 2
