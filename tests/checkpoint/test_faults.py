"""Full disks, folders that are not shared and killed workers, in real jobs."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import pytest

from densedemo.checkpoint.format import folder as folders
from tests.support import checkpoints, internals
from tests.support.hosts import require_root
from tests.support.jobs import MPI
from tests.support.processes import (
    assert_one_clear_error,
    launcher,
    run,
    runner_command,
)

SMALL = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=adam"]


pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("small_data")]


def test_a_full_disk_is_an_error_and_earlier_checkpoints_stay_whole():
    require_root()
    Path("ckpt").mkdir()
    script = 'mount -t tmpfs -o size=1100k none ckpt && { "$@"; status=$?; cp -a ckpt copy; exit $status; }'
    command = runner_command("run_sok_mpi", 2, *SMALL, "--checkpoint_dir=ckpt", "--save_steps=2")
    done = run(
        ["unshare", "--mount", "sh", "-c", script, "-", *launcher("run_sok_mpi", 2), *command],
        check=False,
    )
    assert_one_clear_error(done, "No space left on device", "ckpt/")
    assert checkpoints.steps_in("copy") == [2, 4] and not any(Path("copy").glob(".unfinished*"))
    assert checkpoints.contents("copy/step-000000004")["optimizer/iterations"] == 4


def prepare_in_folders_apart(flags):
    """Each process has a working directory of its own, with a folder for checkpoints."""
    out, *flags = flags
    data_file = Path("scattered.file").resolve()
    own = Path(out) / os.environ["OMPI_COMM_WORLD_RANK"]
    (own / "ckpt").mkdir(parents=True)
    with contextlib.chdir(own), mock.patch.object(folders, "_SECONDS_TO_APPEAR", 0.2):
        internals.prepare([*flags, f"--data_filename={data_file}"], MPI.runner)
    return {}


APART = ["{out}", *SMALL, "--global_batch_size=12", "--checkpoint_dir=ckpt"]


@pytest.mark.parametrize(
    "job", [MPI.job("folders-apart", *APART, program=prepare_in_folders_apart)]
)
def test_a_folder_that_the_workers_do_not_share_is_refused_before_training(launched, job):
    for record in launched.records(job):
        assert "on worker 1: ckpt is not the folder that worker 0 sees" in record["error"]


@pytest.mark.release
def test_a_runner_ends_with_one_error_on_a_folder_that_is_not_shared(here):
    command = runner_command(
        "run_sok_mpi", 2, *SMALL, f"--data_filename={here}/data.file", "--checkpoint_dir=ckpt"
    )
    Path("elsewhere/ckpt").mkdir(parents=True)
    second = [":", "-n", "1", "--wdir", here / "elsewhere", *command]
    done = run([*launcher("run_sok_mpi", 1), *command, *second], check=False)
    assert_one_clear_error(done, "on worker 1", "ckpt is not the folder that worker 0 sees")
    assert "Iteration" not in done.stdout
