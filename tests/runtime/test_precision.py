"""Which precision a run takes, and records."""

import json
from pathlib import Path

import pytest

from densedemo.errors import DenseDemoError
from tests.support.data import TINY


def test_the_precision_that_is_recorded_is_what_tensorflow_is_set_to(
    train, pretend_gpus, monkeypatch
):
    import tensorflow as tf

    def outcome(*flags):
        train(*TINY, "--steps=0", *flags)
        used = json.loads(Path("run.json").read_text())["precision"]
        return used, tf.config.experimental.tensor_float_32_execution_enabled()

    assert outcome() == ("fp32", False)
    pretend_gpus((8, 0), (7, 5))
    assert outcome() == ("fp32", False)
    pretend_gpus((8, 0), (9, 0))
    assert outcome() == ("tf32", True)
    assert outcome("--precision=fp32") == ("fp32", False)
    assert outcome("--precision=tf32") == ("tf32", True)
    assert outcome("--precision=fp16") == ("fp16", True)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert outcome() == ("fp32", False)


@pytest.mark.parametrize(
    ("gpus", "override", "stated", "message"),
    [
        ([], "", "tf32", "runs on the CPU. Leave the flag out"),
        ([(7, 0)], "", "tf32", "has compute capability 7.0"),
        ([(9, 0)], "0", "tf32", "NVIDIA_TF32_OVERRIDE=0 forbids"),
        ([(9, 0)], "1", "fp32", "NVIDIA_TF32_OVERRIDE=1 .* Unset it"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(
    train, pretend_gpus, monkeypatch, gpus, override, stated, message
):
    pretend_gpus(*gpus)
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    with pytest.raises(DenseDemoError, match=message):
        train(*TINY, f"--precision={stated}")
