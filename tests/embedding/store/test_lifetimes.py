"""What tables whose keys come and go refuse, and what leaves their counters alone."""

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.embedding.store.rows import read_whole
from tests.checkpoint.test_deltas import ON_CORES, Learner
from tests.support import checkpoints


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"rows": 5, "capacity": 3}, "capacity is for a growing table"),
        ({"admit_after": 0}, "admit_after must be a whole number above 0"),
        ({"expire_after": 2**31}, "too large"),
        ({"evict": "lfu"}, "evict needs a capacity"),
        ({"capacity": 5, "evict": "fifo"}, "lru or lfu"),
        ({"capacity": 5, "max_waiting": 5}, "needs an admit_after"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_a_wrong_option_is_named(options, phrase):
    with pytest.raises(DenseDemoError, match=phrase):
        densedemo.Table("t", 2, **options)


@pytest.mark.parametrize("engine", ["portable"], indirect=True)
def test_the_portable_kernels_refuse_by_name(engine, here):
    for option, value in (("expire_after", 3), ("dtype", np.float16)):
        with pytest.raises(
            DenseDemoError, match=f"portable kernels do not have the option {option}"
        ):
            Learner(**{option: value}).learn(1)
    with pytest.raises(DenseDemoError, match="full_every needs the native or CUDA kernels"):
        Learner().save(full_every=2)


def state_of(learner):
    path = learner.save()
    arrays = {name: array.tolist() for name, array in checkpoints.contents(path).items()}
    return arrays, checkpoints.manifest_of(path)["tables"]


@ON_CORES
def test_evaluation_and_failed_steps_count_nothing(engine, here):
    learner = Learner(admit_after=2, expire_after=2, max_rows_per_worker=3)
    learner.learn(1, 2, 3, 4, 5)
    learner.learn(1, 2)
    before = state_of(learner)
    assert before[0]["t/keys"] == [1, 2] and before[0]["t/waiting/keys"] == [3, 4, 5]
    for _ in range(3):
        learner.model(np.arange(9))
    with pytest.raises(DenseDemoError, match="full"):
        learner.learn(3, 4, 6)
    with pytest.raises(DenseDemoError, match="not finite"):
        learner.trainer.train_step(np.array([3, 7]), np.full((2, 1), np.nan, "f"))
    assert state_of(learner) == before


@ON_CORES
def test_an_expired_row_is_absent_from_the_cap_and_starts_afresh(engine, here):
    learner = Learner(expire_after=1, max_rows_per_worker=4, cut_every=1000)
    for first in range(0, 20, 2):
        learner.learn(first, first + 1)
    assert read_whole(engine.store, learner.table)[0].tolist() == [16, 17, 18, 19]
    old = densedemo.Embedding(learner.table)(np.array([14]))
    np.testing.assert_array_equal(old, engine.catalog.initial_values(learner.table, np.array([14])))
    np.savez("v.npz", keys=[19, 14], values=np.ones((2, 3)))
    with pytest.raises(DenseDemoError, match="full"):
        densedemo.load_table(learner.table, "v.npz")
    learner.learn(19)
    densedemo.load_table(learner.table, "v.npz")
    arrays, _ = state_of(learner)
    assert arrays["t/keys"] == [14, 18, 19] and arrays["t/marks"][0] == [12, 1]
    assert arrays["t/accumulator"][0] == pytest.approx([0.1] * 3)


@ON_CORES
def test_fit_cuts_too(engine, here):
    learner = Learner(capacity=5, cut_every=2)
    learner.model.compile(learner.optimizer, "mse", steps_per_execution=3)
    saving = densedemo.CheckpointCallback("ck", save_steps=3, full_every=2, background=True)
    learner.model.fit(np.arange(24), np.ones(24), 4, shuffle=False, callbacks=[saving], verbose=0)
    keys = checkpoints.contents(checkpoints.newest("ck"))["t/keys"].tolist()
    assert keys == [max(range(16, 20), key=checkpoints.hash_of), 20, 21, 22, 23]
