"""Models whose steps wait, for the benchmark of what a slow worker costs the others under `--async`."""

import time

import keras
import numpy as np
import tensorflow as tf

import densedemo
from densedemo.arrays import Tensor
from densedemo.ps.cluster.pod import detect_pod

_COMPUTE_SECONDS = 0.1  # Waiting stands for work on cores that no other worker shares.
_SLOWED_BY = 4  # In each step, the slow worker waits for the time of so many more.


def even(spec: densedemo.ModelSpec) -> keras.Model:
    """Returns a model on which all workers are equally fast."""
    return _model(spec, is_slow=False)


def slowed(spec: densedemo.ModelSpec) -> keras.Model:
    """Returns a model on which the first worker is slow."""
    pod = detect_pod()
    return _model(spec, is_slow=bool(pod and (pod.role, pod.index) == ("worker", 0)))


def _model(spec: densedemo.ModelSpec, is_slow: bool) -> keras.Model:
    inputs = spec.inputs()
    vectors = _Waiting(is_slow)(spec.embed(inputs, 16).joined())
    return keras.Model(inputs, spec.outputs(densedemo.mlp(vectors, (64,), "top")))


class _Waiting(keras.layers.Layer):
    def __init__(self, is_slow: bool) -> None:
        super().__init__()
        self._is_slow = is_slow
        self._woken_at = 0.0

    def call(self, values: Tensor, training: bool = False) -> Tensor:
        if not training:
            return values
        return values + tf.ensure_shape(tf.numpy_function(self._wait, [], tf.float32), [])

    def _wait(self) -> np.float32:
        time.sleep(_COMPUTE_SECONDS)
        if self._is_slow and self._woken_at:
            step_seconds = min(time.monotonic() - self._woken_at, 2 * _COMPUTE_SECONDS)
            time.sleep(_SLOWED_BY * step_seconds)
        self._woken_at = time.monotonic()
        return np.float32(0)
