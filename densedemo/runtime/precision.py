"""Decides what `--precision` means on a job's devices.

From Ampere on, TensorFlow rounds the inputs of float32 matrix products to TensorFloat-32 unless it
is told not to. That is a switch of the whole process, apart from Keras's dtype policy.
"""

import os
from dataclasses import dataclass

import tensorflow as tf

from densedemo.errors import DenseDemoError
from densedemo.runtime.group import ProcessGroup
from densedemo.runtime.host import onednn

# Keras's dtype policy for each value of the flag.
POLICIES = {
    "auto": "float32",
    "fp32": "float32",
    "tf32": "float32",
    "bf16": "mixed_bfloat16",
    "fp16": "mixed_float16",
}
_OVERRIDE = "NVIDIA_TF32_OVERRIDE"  # read by cuBLAS and cuDNN, whatever TensorFlow asks of them
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Precision:
    """The precision that was `stated`, and whether the devices of all workers have TF32."""

    stated: str
    has_tf32: bool

    @property
    def used(self) -> str:
        """The precision in effect. It asks TensorFlow, because a model's code may have set the switch."""
        if POLICIES[self.stated] != "float32":
            return self.stated
        enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        return "tf32" if self.has_tf32 and enabled else "fp32"


def choose(stated: str, comm: ProcessGroup) -> Precision:
    """Sets the switch alike on all workers. It is a collective, to be called before the model is traced."""
    has_tf32 = all(comm.gather(lambda: _has_tf32(stated)))
    tf.config.experimental.enable_tensor_float_32_execution(has_tf32 and stated != "fp32")
    return Precision(stated, has_tf32)


def within_reach(stated: str, comm: ProcessGroup) -> str:
    """Returns the precision to compute in: fp32, if bf16 would only slow a worker. It is a collective."""
    if stated != "bf16":
        return stated
    is_fast = all(comm.gather(lambda: bool(gpu_capabilities()) or onednn.has_bfloat16()))
    return stated if is_fast else "fp32"


def gpu_capabilities() -> list[tuple[int, int]]:
    """Returns the compute capabilities of the GPUs that this process computes on."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [gpu.get("compute_capability", (0, 0)) for gpu in details]


def _has_tf32(stated: str) -> bool:
    """Returns whether this process can use TF32, and refuses a stated precision that it cannot keep."""
    oldest = min(gpu_capabilities(), default=None)
    if oldest is None or oldest < _AMPERE:
        if stated != "tf32":
            return False
        cause = "this job runs on the CPU"
        if oldest:
            cause = f"a GPU here has compute capability {oldest[0]}.{oldest[1]}"
        raise DenseDemoError(
            f"--precision=tf32 needs GPUs of compute capability 8.0 (Ampere) or later, but {cause}. "
            "Leave the flag out, or pass --precision=fp32."
        )
    override = os.environ.get(_OVERRIDE)
    if override == "0" and stated == "tf32":
        raise DenseDemoError(
            f"{_OVERRIDE}=0 forbids --precision=tf32. Unset it, or pass --precision=fp32."
        )
    if override and override != "0" and stated == "fp32":
        raise DenseDemoError(
            f"{_OVERRIDE}={override} may make NVIDIA's libraries use TF32 in spite of "
            "--precision=fp32. Unset it."
        )
    return override != "0"
