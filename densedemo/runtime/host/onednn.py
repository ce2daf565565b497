"""Chooses whether TensorFlow's CPU ops use oneDNN, and bounds the memory that oneDNN keeps."""

import os
import platform
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from densedemo.runtime.host import machine

_VARIABLE = "TF_ENABLE_ONEDNN_OPTS"
# It tells a server that a training program has started that the variable is not the user's choice.
_OUR_CHOICE = "DENSEDEMO_CHOSE_ONEDNN"
SLOW_BFLOAT16 = (
    "this CPU has no bfloat16 instructions, and oneDNN's stand-in makes matrix products hundreds "
    f"of times slower. Start the program with {_VARIABLE}=0."
)
SLOWER_THAN_FLOAT32 = (
    "this CPU cannot multiply in bfloat16, so a step takes longer than in float32. It still halves "
    "the vectors and gradients that workers exchange."
)
GROWING_CACHE = (
    "the shape of the batches keeps changing, and oneDNN keeps memory for each shape of this model's "
    f"batched matrix products. Pad batches to a few shapes, or start the program with {_VARIABLE}=0."
)
_FUSED_SHAPES = 32


def choose() -> None:
    """Turns oneDNN on, unless the user has chosen. Call it before TensorFlow loads.

    By itself, TensorFlow would leave oneDNN off on AMD's CPUs.
    """
    if platform.machine() == "x86_64" and _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = os.environ[_OUR_CHOICE] = "1"


def keep_off() -> None:
    """Turns it off, unless the user has chosen, for a server: it would keep memory for each size of batch."""
    if _VARIABLE not in os.environ or _OUR_CHOICE in os.environ:
        os.environ[_VARIABLE] = "0"


def bfloat16_warning() -> str | None:
    """Returns the warning, if any, for a model that computes in bfloat16 on this CPU."""
    if _is_on() and _would_emulate_bfloat16():
        return SLOW_BFLOAT16
    return None if has_bfloat16() else SLOWER_THAN_FLOAT32


def has_bfloat16() -> bool:
    """Returns whether this CPU has instructions that multiply in bfloat16."""
    return "bf16" in machine.cpu_field("flags", "Features")


class ShapeBudget:
    """Bounds the memory that oneDNN keeps for a graph whose inputs keep changing their shape.

    TensorFlow fuses a dense layer into one op, and keeps half a megabyte for each layer, shape and
    thread, in a cache that no setting reaches. The separate ops keep nothing and are about as fast,
    but round differently. So a graph goes without fusion only after many shapes.
    """

    def __init__(self) -> None:
        self._shapes: set[Hashable] = set()

    @property
    def is_spent(self) -> bool:
        return len(self._shapes) > _FUSED_SHAPES

    @contextmanager
    def running(self, shape: Hashable) -> Iterator[None]:
        """Wraps one call of the graph. If the user has set TensorFlow's option for fusion, that wins."""
        import tensorflow as tf

        if _is_on() and not self.is_spent:
            self._shapes.add(shape)
        options = tf.config.optimizer
        if not self.is_spent or options.get_experimental_options().get("remapping") is not None:
            yield
            return
        options.set_experimental_options({"remapping": False})
        try:
            yield
        finally:
            options.set_experimental_options({"remapping": None})


def _is_on() -> bool:
    return os.environ.get(_VARIABLE, "").lower() in ("1", "true")


def _would_emulate_bfloat16() -> bool:
    """Whether oneDNN would emulate bfloat16. Without AVX-512, TensorFlow does not let it try."""
    flags = machine.cpu_field("flags").split()
    return "avx512f" in flags and "avx512_bf16" not in flags
