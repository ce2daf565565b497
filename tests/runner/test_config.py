"""Flags that are refused before anything starts."""

import pytest

from densedemo.errors import DenseDemoError
from tests.support import internals


@pytest.mark.parametrize(
    ("runner", "flags", "phrase"),
    [
        ("run_tf", ["--optimizer=plugin_adam"], "stock Keras optimizers"),
        ("run_tf", ["--max_vocabulary_size_per_gpu=9"], "no growing table"),
        ("run_tf", ["--kernels=native"], "stock TensorFlow ops only"),
        ("run_tf", ["--kernels=cuda"], "Leave out --kernels=cuda"),
        ("run_sok_mpi", ["--eval_fraction=0.1", "--eval_filename=a"], "exclude each other"),
        ("run_sok_mpi", ["--eval_fraction=1"], "below 1"),
        ("run_sok_mpi", ["--learning_rate=nan"], "above 0"),
        ("run_sok_mpi", ["--no_such_flag"], "--no_such_flag"),
    ],
)
def test_flags_that_cannot_work(runner, flags, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        internals.parse(flags, runner)
