"""Calls a core's fused layers with no TensorFlow. It mirrors `csrc/common/layers.h`."""

import ctypes
import math
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_bool, c_float, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np

from densedemo.arrays import Array, Tensor
from tools.gpu_check.ctypes_core import Core, array_of


class LayerTensor(Structure):
    _fields_ = (("values", c_void_p), ("rows", c_int64), ("columns", c_int64))


Allocate = ctypes.CFUNCTYPE(c_bool, c_void_p, c_int64, POINTER(LayerTensor))


class LayerCall(Structure):
    _fields_ = (
        *(("operands", POINTER(LayerTensor)), ("count", c_int64)),
        *(("splits", c_void_p), ("split_count", c_int64)),
        *(("integers", c_void_p), ("integer_count", c_int64)),
        *(("option", c_float), ("rate", c_float), ("context", c_void_p), ("allocate", Allocate)),
    )


class Settings(NamedTuple):
    """What a call has beside its operands."""

    splits: Array
    integers: Array
    option: float = 0
    rate: float = 0


def _call(core: Core, name: str, operands: Sequence[Tensor], settings: Settings) -> list[Tensor]:
    """Returns the results of one function. What it leaves unwritten is NaN."""
    results = []

    def allocate(_: object, like: int, result: Any) -> bool:
        shape = operands[like].shape if like >= 0 else (result[0].rows, result[0].columns)
        results.append(core.xp.full(shape, np.nan, np.float32))
        result[0].values = core.address(results[-1])
        return True

    tensors = [(core.address(a), math.prod(a.shape[:-1]), a.shape[-1]) for a in operands]
    splits, integers = map(core.xp.asarray, settings[:2])
    inputs = core.address(splits), splits.size, core.address(integers), integers.size
    given = array_of(LayerTensor, tensors), len(tensors), *inputs, *settings[2:]
    core.run(name, LayerCall(*given, None, Allocate(allocate)))
    return results


def both_passes(
    core: Core,
    layer: str,
    operands: Sequence[Tensor],
    upstream: Tensor,
    settings: Settings,
    to_host: bool = True,
) -> list[Tensor]:
    """Returns a layer's output and its operands' gradients, once the core has computed them."""
    name, operands = layer.title().replace("_", ""), list(map(core.xp.asarray, operands))
    results = _call(core, name, operands, settings)
    given = [core.xp.asarray(upstream), *results, *operands]
    gradients = _call(core, f"{name}Gradient", given, settings)
    core.synchronize()
    if not to_host:
        return [results[0], *gradients]
    output, *saved = map(core.to_host, results)
    assert not any(np.isnan(each).any() for each in (output, *saved)), (
        f"{name} left a result unwritten"
    )
    return [output, *map(core.to_host, gradients)]
