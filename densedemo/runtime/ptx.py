"""Finds the GPUs that TensorFlow has no binaries for. The driver compiles its kernels for those from PTX.

That makes a first run slow. TensorFlow warns of it only in the log that the runners hide.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

COMPILE_SECONDS = 3600  # Time limits allow twice the time that TensorFlow's warning names.
CURE = (
    "export CUDA_CACHE_MAXSIZE=4294967296 CUDA_CACHE_PATH=DIR, where DIR outlasts the job and its "
    "container"
)
_BUILD_HEADER = "third_party/gpus/cuda/cuda_config.h"


def capabilities(gpus: Sequence[int]) -> list[int]:
    """Returns the compute capabilities (80 for 8.0) of these GPUs. Other vendors' GPUs have none."""
    devices = tf.config.list_physical_devices("GPU")
    details = [tf.config.experimental.get_device_details(devices[gpu]) for gpu in gpus]
    pairs = filter(None, (gpu.get("compute_capability") for gpu in details))
    return [10 * major + minor for major, minor in pairs]


def tensorflows_capabilities() -> list[int]:
    """Returns the capabilities that this TensorFlow has binaries for, or none if it does not say."""
    listed = " ".join(tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ()))
    header = Path(tf.sysconfig.get_include(), _BUILD_HEADER)
    if not listed and header.exists():  # TensorFlow 2.22 has the list only there.
        listed = " ".join(
            re.findall(r"#define TF_CUDA_COMPUTE_CAPABILITIES (.*)", header.read_text())
        )
    return [int(number) for number in re.findall(r"\d+", listed)]


def without_binaries(gpus: Sequence[int]) -> list[int]:
    """Returns the capabilities of those of these GPUs that TensorFlow has no binaries for.

    A binary also runs on the later GPUs of its generation.
    """
    if not gpus or not (built := tensorflows_capabilities()):
        return []
    return [
        capability
        for capability in sorted(set(capabilities(gpus)))
        if not any(binary // 10 == capability // 10 and binary <= capability for binary in built)
    ]


def describe(capability: int) -> str:
    """Returns the warning for a GPU of this capability."""
    return (
        f"TensorFlow {tf.__version__} has no binaries for compute capability {capability / 10}, so "
        "the driver compiles its kernels as they are first used, which can take half an hour or more"
    )
