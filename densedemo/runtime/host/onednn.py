"""Whether TensorFlow's CPU ops use oneDNN. The choice is made before TensorFlow loads."""

import os
import platform

from densedemo.runtime.host import machine

_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
SLOW_BFLOAT16 = (
    "this CPU has no bfloat16 instructions, and oneDNN's stand-in makes matrix products hundreds "
    f"of times slower. Start the program with {_VARIABLE}=0."
)


def choose(bfloat16: bool) -> None:
    """On, also on AMD where TensorFlow would leave it off. What the user set wins."""
    if platform.machine() == "x86_64":
        os.environ.setdefault(_VARIABLE, "0" if bfloat16 and _would_emulate_bfloat16() else "1")


def emulates_bfloat16() -> bool:
    return os.environ.get(_VARIABLE, "").lower() in ("1", "true") and _would_emulate_bfloat16()


def _would_emulate_bfloat16() -> bool:
    """Without AVX-512, TensorFlow keeps bfloat16 from oneDNN by itself."""
    flags = machine.cpu_field("flags").split()
    return "avx512f" in flags and "avx512_bf16" not in flags
