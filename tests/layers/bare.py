"""The fused layers on NumPy's arrays, with no TensorFlow.

`python -m tests.layers.bare LIBRARY THREADS CALLS RESULTS` repeats pickled calls, and pickles the results.
"""

import ctypes
import pickle
import sys
from ctypes import POINTER, Structure, byref, c_bool, c_float, c_int64, c_void_p
from pathlib import Path

import numpy as np

from tools.gpu_check.ctypes_core import Call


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


def call(function, threads, operands, splits, integers, option, rate):
    """Returns the results of one function of common/layers.h. What it leaves unwritten is NaN."""
    results = []

    def allocate(_, like, result):
        shape = operands[like].shape if like >= 0 else (result[0].rows, result[0].columns)
        results.append(np.full(shape, np.nan, np.float32))
        result[0].values = results[-1].ctypes.data
        return True

    tensors = (LayerTensor * len(operands))(
        *((a.ctypes.data, int(np.prod(a.shape[:-1])), a.shape[-1]) for a in operands)
    )
    given = (
        tensors,
        len(operands),
        splits.ctypes.data,
        len(splits),
        integers.ctypes.data,
        integers.size,
        option,
        rate,
        None,
        Allocate(allocate),
    )
    assert function(byref(Call(threads=threads)), byref(LayerCall(*given))) == 0
    return results


def both_passes(library, threads, layer, operands, upstream, *settings):
    """Returns a layer's output and its operands' gradients."""
    name = "dd_" + layer.title().replace("_", "")
    results = call(library[name], threads, operands, *settings)
    assert not any(np.isnan(result).any() for result in results), f"{name} left a result unwritten"
    given = [upstream, *results, *operands]
    return [results[0], *call(library[f"{name}Gradient"], threads, given, *settings)]


if __name__ == "__main__":
    path, threads, calls, output = sys.argv[1:]
    library, calls = ctypes.CDLL(path), pickle.loads(Path(calls).read_bytes())
    found = {name: both_passes(library, int(threads), *each) for name, each in calls.items()}
    Path(output).write_bytes(pickle.dumps(found))
