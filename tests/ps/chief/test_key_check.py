"""The chief's check of a batch's keys, on real models."""

import numpy as np
import pytest

import densedemo
from tests.support import internals
from tests.support.tiers import case, on_native_kernels


@pytest.mark.parametrize(
    "model", [case("din"), *(case(name, release=True) for name in ("dlrm", "dien", "deepfm"))]
)
def test_a_key_outside_its_table_is_found_without_any_row(cluster, here, model):
    from densedemo.ps.chief.key_check import KeyCheck
    from densedemo.training.inputs import batches

    job = internals.prepare([f"--model={model}", "--use_synthetic_data", "--global_batch_size=4"])
    x, *rest = batches.as_tensors(next(job.training_batches()))
    key_check, name = KeyCheck(job.trainer.model), "keys" if "keys" in x else "item"
    key_check.check((x, *rest))
    with pytest.raises(densedemo.DenseDemoError, match=r"key \d+ is outside table"):
        key_check.check((x | {name: x[name] + 10**12}, *rest))


@on_native_kernels
def test_keys_that_are_computed_from_rows_are_left_to_the_workers(engine):
    """Were the first table's rows taken for zeros, the second would be asked for the key -1."""
    import keras

    from densedemo.ps.chief.key_check import KeyCheck
    from densedemo.training.inputs import batches

    given = keras.Input((), dtype="int64")
    rows = densedemo.Embedding(densedemo.Table("first", 2, rows=4))(given)
    keys = keras.ops.cast(keras.ops.any(keras.ops.not_equal(rows, 0), axis=1), "int64") - 1
    model = keras.Model(given, densedemo.Embedding(densedemo.Table("second", 2, rows=1))(keys))
    batch = batches.as_tensors((np.arange(4), np.zeros((4, 2), "f")))
    KeyCheck(model).check(batch)
    assert model(batch[0]).shape == (4, 2)
