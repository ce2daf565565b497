"""What `--precision` comes to on a job's devices.

From Ampere on, TensorFlow rounds the inputs of float32 matrix products to TensorFloat-32 unless it
is told not to. That is a switch of the whole process, apart from Keras's dtype policy.
"""

import os
from dataclasses import dataclass

import tensorflow as tf

from densedemo.errors import DenseDemoError
from densedemo.runtime.group import ProcessGroup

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
    stated: str
    has_tf32: bool  # on every worker

    @property
    def used(self) -> str:
        """Asks TensorFlow, because a model's own code may have set the switch."""
        if POLICIES[self.stated] != "float32":
            return self.stated
        enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        return "tf32" if self.has_tf32 and enabled else "fp32"


def choose(stated: str, comm: ProcessGroup) -> Precision:
    """A collective that sets the switch alike on all workers. Call it before tracing the model."""
    has_tf32 = all(comm.gather(lambda: _has_tf32(stated)))
    tf.config.experimental.enable_tensor_float_32_execution(has_tf32 and stated != "fp32")
    return Precision(stated, has_tf32)


def gpu_capabilities() -> list[tuple[int, int]]:
    """Of the GPUs that this process computes on."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return [gpu.get("compute_capability", (0, 0)) for gpu in details]


def _has_tf32(stated: str) -> bool:
    oldest, override = min(gpu_capabilities(), default=None), os.environ.get(_OVERRIDE)
    if oldest is None:
        lack = "this job runs on the CPU"
    elif oldest < _AMPERE:
        lack = f"a GPU here has compute capability {oldest[0]}.{oldest[1]}"
    elif override == "0":
        if stated == "tf32":
            raise DenseDemoError(
                f"{_OVERRIDE}=0 forbids --precision=tf32. Unset it, or pass --precision=fp32."
            )
        return False
    elif override and stated == "fp32":
        raise DenseDemoError(
            f"{_OVERRIDE}={override} may make NVIDIA's libraries use TF32 in spite of "
            "--precision=fp32. Unset it."
        )
    else:
        return True
    if stated == "tf32":
        raise DenseDemoError(
            f"--precision=tf32 needs GPUs of compute capability 8.0 (Ampere) or later, but {lack}. "
            "Leave the flag out, or pass --precision=fp32."
        )
    return False
