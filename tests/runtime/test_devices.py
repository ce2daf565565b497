"""Which GPU each worker takes."""

import itertools
import json
import secrets
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedemo.errors import DenseDemoError
from densedemo.runtime import gpu_choice
from densedemo.runtime.launch import Launch
from tests.support import processes


def test_each_process_takes_the_gpu_of_its_local_rank():
    from densedemo.runtime.devices import choose_gpus

    launch = Launch("openmpi", rank=6, size=8, local_rank=2, local_size=4)
    assert choose_gpus(launch, "auto", 4, None, mirrored=False) == (2,)
    assert choose_gpus(launch, "cpu", 4, None, mirrored=False) == ()
    assert choose_gpus(Launch(), "auto", 4, None, mirrored=True) == (0, 1, 2, 3)
    assert choose_gpus(Launch(), "auto", 4, 2, mirrored=True) == (0, 1)
    for arguments in [
        (launch, "auto", 3, None, False),
        (Launch(), "auto", 1, 2, True),
        (launch, "gpu", 0, None, False),
    ]:
        with pytest.raises(DenseDemoError, match="--device cpu"):
            choose_gpus(*arguments)


def gpus_taken(seen):
    """Each string has a letter for each GPU that one worker sees."""
    from densedemo.runtime.devices import choose_gpus

    taken = ""
    for rank, gpus in enumerate(seen):
        launch = Launch("slurm", rank, len(seen), rank, len(seen))
        (own,) = choose_gpus(launch, "auto", len(gpus), None, False, seen)
        taken += gpus[own]
    return taken


@pytest.mark.parametrize(
    ("seen", "taken"),
    [
        (["abcd"] * 3, "abc"),
        (["abcd"] * 4 + ["efgh"] * 4, "abcdefgh"),
        (["abcd", "efgh"] * 4, "aebfcgdh"),
        (["ab", "ab", "cd", "ef", "cd"], "abced"),
        (["ab", "cd"], "ac"),
        (["ba", "ab"], "ba"),
        (["ab", "a"], "ba"),
    ],
)
def test_workers_spread_over_the_gpus_that_they_see(seen, taken):
    assert gpus_taken(seen) == taken


@pytest.mark.parametrize(
    ("seen", "message"),
    [
        (["abcd"] * 8, "this host has 4 GPUs for 8 workers"),
        (["a", "bc", "a"], "local ranks 0, 2 see 1 GPU between them"),
        (["ab", ""], "local rank 1 sees no GPU"),
    ],
)
def test_workers_that_would_share_a_gpu_are_named(seen, message):
    with pytest.raises(DenseDemoError, match=f"{message}.*--device cpu"):
        gpus_taken(seen)


@given(st.lists(st.lists(st.sampled_from("abcde"), unique=True), min_size=1, max_size=5))
def test_every_worker_gets_its_own_gpu_whenever_that_is_possible(seen):
    if any(len(set(choice)) == len(seen) for choice in itertools.product(*seen)):
        places = gpu_choice.assign(seen)
        assert len({gpus[i] for gpus, i in zip(seen, places, strict=True)}) == len(seen)
    else:
        with pytest.raises(DenseDemoError):
            gpu_choice.assign(seen)


def test_workers_of_a_host_meet_or_give_up_in_time(monkeypatch):
    monkeypatch.setenv("PMIX_NAMESPACE", secrets.token_hex(8))

    def meet(ranks, seconds):
        def worker(rank):
            return gpu_choice.gather_on_host(Launch("openmpi", rank, 3, rank, 3), -rank, seconds)

        with ThreadPoolExecutor(3) as threads:
            return list(threads.map(worker, ranks, timeout=30))

    assert meet([2, 1, 0], 20) == [[0, -1, -2]] * 3
    assert meet([0, 1], 0.3) == meet([1, 2], 0.3) == [None, None]


# TensorFlow is told of four GPUs, and computes on the CPU. Odd ranks see others than even ranks.
PRETENDING = """
import json
from unittest import mock
from densedemo.runtime import gpu_choice, loading
from densedemo.comm import backends
from densedemo.runtime.settings import Settings
from densedemo.runtime.host import affinity
from densedemo.runtime.launch import Launch
from densedemo.runtime import exits

loading.load_tensorflow(verbose=False)
import tensorflow as tf
from densedemo.runtime import devices

launch = Launch.detect()
side = launch.local_rank % 2
gpu_choice.read_uuids = lambda count: [f"GPU-{4 * side + i}" for i in range(count)]
affinity.read_gpu_nodes = lambda: [side] * 4
with (
    mock.patch.object(tf.config, "list_physical_devices", return_value=list("abcd")),
    mock.patch.object(tf.config, "set_visible_devices") as shown,
    mock.patch.object(tf.config.experimental, "set_memory_growth"),
    mock.patch.object(affinity, "pin") as pin,
):
    chosen = devices.configure(launch, Settings(affinity=True), mirrored=False)
with open(f"{launch.rank}.json", "w") as file:
    json.dump([shown.call_args[0][0], chosen.gpu_uuid, pin.call_args[0][1]], file)

devices.configure = lambda *_, **__: devices.Devices((), 1, 1, gpu_uuid=f"GPU-{side}")
with exits.ending_the_job():
    backends.join(Settings("mpi"))
"""


@pytest.mark.slow
def test_launched_workers_agree_on_gpus_and_do_not_join_with_a_shared_one(here):
    start = processes.launcher("run_sok_mpi", 3)
    done = processes.run([*start, sys.executable, "-c", PRETENDING], check=False, timeout=150)
    processes.assert_one_clear_error(done, "workers 0 and 2 both took GPU-0", "--device cpu")
    assert [json.loads((here / f"{rank}.json").read_text()) for rank in range(3)] == [
        [["a"], "GPU-0", [0, 1, 0]],
        [["a"], "GPU-4", [0, 1, 0]],
        [["b"], "GPU-1", [0, 1, 0]],
    ]
