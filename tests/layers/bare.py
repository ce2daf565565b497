"""The fused layers on NumPy's arrays, with no TensorFlow.

`python -m tests.layers.bare LIBRARY THREADS CALLS RESULTS` repeats pickled calls, and pickles the results.
"""

import ctypes
import pickle
import sys
from pathlib import Path

import numpy as np

from tools.gpu_check.ctypes_core import Call, Core
from tools.gpu_check.layers import both_passes


class OnlyLayers(Core):
    """A library that has none of a core's other functions."""

    def __init__(self, path, threads):
        self.xp, self.call, self.library = np, Call(threads=threads), ctypes.CDLL(path)
        self._addressed, self._queued = [], []


if __name__ == "__main__":
    path, threads, calls, output = sys.argv[1:]
    core, calls = OnlyLayers(path, int(threads)), pickle.loads(Path(calls).read_bytes())
    found = {name: both_passes(core, *each) for name, each in calls.items()}
    Path(output).write_bytes(pickle.dumps(found))
