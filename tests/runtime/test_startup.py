"""What `densedemo.init` refuses."""

import keras
import numpy as np
import pytest

from densedemo import DenseDemoError, init
from densedemo.embedding.context import current
from densedemo.runtime import loading


def test_a_second_call_may_repeat_or_leave_out_arguments_but_not_change_them(cluster, monkeypatch):
    monkeypatch.setattr(current(), "init_arguments", {})
    context = init(seed=7)
    assert init() is init("auto", seed=7) is context
    for changed in ({"seed": 0}, {"num_devices": 2}):
        with pytest.raises(DenseDemoError, match=f"has run with {next(iter(changed))}="):
            init(**changed)


def test_a_keras_that_needs_numpy_2_is_refused_beside_numpy_1(monkeypatch):
    monkeypatch.setattr(keras.Variable, "__array__", lambda self, dtype=None, copy=None: None)
    monkeypatch.setattr(np, "__version__", "1.26.4")
    with pytest.raises(DenseDemoError, match=r"keras==3\.9"):
        loading.load_tensorflow(verbose=True)
