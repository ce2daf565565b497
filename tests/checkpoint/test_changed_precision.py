"""Resuming where the precision may differ from that of the checkpoint."""

import shutil

import pytest

from tests.support import checkpoints
from tests.support.data import TINY
from tests.support.processes import ROOT


def test_resuming_lists_a_precision_only_if_another_is_used(train, pretend_gpus, capsys):
    def warnings(*flags):
        capsys.readouterr()
        train(*TINY, "--checkpoint_dir=ck", "--resume", *flags)
        return "".join(capsys.readouterr())

    pretend_gpus((9, 0))
    warnings()
    assert checkpoints.manifest_of(checkpoints.newest("ck"))["notes"]["run"]["precision"] == "tf32"
    assert "--precision" not in warnings("--precision=tf32")
    assert "--precision from tf32 to fp32" in warnings("--precision=fp32")
    pretend_gpus()
    assert "--precision from tf32 to fp32" in warnings()


@pytest.mark.parametrize(
    ("gpus", "stated", "used", "warning"),
    [
        ([], "auto", "fp32", None),
        ([], "fp32", "fp32", None),
        ([(9, 0)], "auto", "tf32", None),
        ([(9, 0)], "fp32", "fp32", "--precision=fp32 meant TF32"),
        ([], "fp16", "fp16", "--precision from fp32 to fp16"),
    ],
)
def test_a_checkpoint_from_before_tf32_resumes_as_it_ran(
    train, pretend_gpus, capsys, gpus, stated, used, warning
):
    shutil.copytree(ROOT / "tests/golden/v1", "ck")
    pretend_gpus(*gpus)
    model = ["--model=dlrm", "--bottom_mlp=2", "--top_mlp=3,1", "--global_batch_size=4"]
    files = ["--data_filename=ck/data.file", "--checkpoint_dir=ck", "--resume"]
    record = train(*model, *files, "--steps=3", f"--precision={stated}")
    output = "".join(capsys.readouterr())
    assert (record["first_step"], record["precision"]) == (3, used)
    assert warning in output if warning else "--precision" not in output
