"""When the manager wants a checkpoint. What it writes is in the other files of this folder."""

import math
from types import SimpleNamespace

import keras
import pytest

from densedemo.checkpoint.manager import CheckpointManager, Policy
from densedemo.embedding.context import current
from tests.support import internals


@pytest.fixture
def new_manager(here, cluster):
    internals.use_engine("portable")
    return lambda **policy: CheckpointManager(current(), "ckpt", Policy(**policy))


def save(manager, step, **metrics):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    manager.save(model, None, (step, 0), {"metrics": metrics}, {})


def test_minutes_count_from_the_end_of_the_last_save_whatever_caused_it(new_manager):
    manager, clock = new_manager(save_steps=10, save_minutes=1), SimpleNamespace(seconds=59)
    clock.poll = lambda: setattr(clock, "seconds", clock.seconds + 100)  # a save takes so long
    manager.start_clock(clock)
    assert [step for step in range(1, 21) if manager.is_due(step)] == [10, 20]
    save(manager, 10)
    clock.seconds += 59
    assert not manager.is_due(11)
    clock.seconds += 1
    assert manager.is_due(11)


def test_a_step_is_saved_again_only_for_the_best_metrics_so_far(new_manager):
    manager = new_manager(keep_best="logloss")
    save(manager, 1, logloss=0.5)
    save(manager, 2)
    resumed = new_manager(keep_best="logloss")
    resumed.resume_at((2, 0), has_metrics=False)
    for each in (manager, resumed):
        news = [each.needs_saving((2, 0), {"logloss": value}) for value in (0.4, 0.5, math.nan)]
        assert news == [True, False, False]
        assert each.needs_saving((3, 0), {}) and not each.needs_saving((2, 0), {})
