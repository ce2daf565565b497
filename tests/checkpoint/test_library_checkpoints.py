"""`save`, `restore` and the Keras callback."""

import gc
import os
import shutil
import signal

import numpy as np
import pytest

import densedemo
from tests.support import internals
from tests.support.checkpoints import assert_identical, contents, manifest_of, newest, steps_in
from tests.support.processes import PLAIN_START, ROOT, python
from tests.support.tiers import case

KEYS = np.random.default_rng(0).integers(-40, 40, (24, 3))
LABELS = (KEYS[:, :1] % 2).astype(np.float32)


def on_kernels(*usual):
    """Runs a test on these kernels, and repeats it on the others before a release."""
    cases = [case(name, release=name not in usual) for name in ("native", "portable", "cuda")]
    return pytest.mark.parametrize("engine", cases, indirect=True)


def new_model(seed=0):
    import keras

    keras.utils.set_random_seed(seed)
    keys = keras.Input((3,), dtype="int64", name="keys")
    vectors = densedemo.Embedding(densedemo.Table("ids", 4), "sum", name="lookup")(keys)
    hidden = keras.layers.Dropout(0.3)(keras.layers.BatchNormalization(name="norm")(vectors))
    return keras.Model(keys, keras.layers.Dense(1, name="out")(hidden))


def take_steps(model, optimizer, steps):
    trainer = densedemo.Trainer(model, optimizer, "mse")
    return [trainer.train_step(KEYS[4 * i : 4 * i + 4], LABELS[4 * i : 4 * i + 4]) for i in steps]


@on_kernels("native", "portable")
def test_restore_goes_on_exactly_in_a_new_model_and_in_the_old_one(here, engine):
    model, optimizer = new_model(), densedemo.Optimizer("lazy_adam", 0.05)
    assert densedemo.restore("ckpt", model, optimizer, missing_ok=True).step == 0
    take_steps(model, optimizer, range(3))
    path = densedemo.save("ckpt", model, optimizer, extra={"day": 3})
    expected = take_steps(model, optimizer, range(3, 6))
    densedemo.save("straight", model, optimizer)
    fresh = new_model(seed=1), densedemo.Optimizer("lazy_adam", 0.05)
    for number, pair in enumerate([fresh, (model, optimizer)]):
        restored = densedemo.restore("ckpt", *pair)
        assert (restored.path, restored.step, restored.extra) == (path, 3, {"day": 3})
        assert take_steps(*pair, range(3, 6)) == expected
        assert_identical(densedemo.save(f"again_{number}", *pair), newest("straight"))


@on_kernels("native")
def test_mistakes_are_refused(here, engine):
    import keras

    model, optimizer = new_model(), densedemo.Optimizer()
    densedemo.save("weights", model, None)
    os.rename("weights", "theirs")
    for call, message in [
        (lambda: densedemo.restore("nowhere", model, optimizer), "nowhere does not exist"),
        (lambda: densedemo.save("theirs", model, optimizer), "already holds checkpoints"),
        (lambda: densedemo.restore("theirs", model, optimizer), "optimizer is missing there"),
        (lambda: densedemo.save("new", model, keras.optimizers.SGD()), "densedemo.Optimizer"),
        (lambda: densedemo.save("new", model, optimizer, extra=object()), "JSON"),
    ]:
        with pytest.raises(densedemo.DenseDemoError, match=message):
            call()


def test_the_best_survives_weights_only_saves_repeats_and_a_moved_checkpoint(here, engine):
    model = new_model()
    for mape in (3.0, 1.0, 2.0, 4.0):
        densedemo.save("ckpt", model, None, keep=1, keep_best="min:mape", metrics={"mape": mape})
    assert steps_in("ckpt") == [1, 3]
    os.rename("ckpt/step-000000003", "archived")
    densedemo.save("ckpt", model, None, keep=1, keep_best="min:mape", metrics={"mape": 0.5})
    densedemo.save("ckpt", model, None, step=4)
    assert manifest_of("ckpt/best")["notes"]["metrics"] == {"mape": 0.5}
    with pytest.raises(densedemo.DenseDemoError, match="min:mape or max:mape"):
        densedemo.save("ckpt", model, None, keep_best="mape", metrics={"mape": 1.0})
    os.rename("ckpt", "next_job")
    assert densedemo.restore("next_job/best", model, None).step == 4
    assert densedemo.save("next_job", model, None).name == "step-000000005"


def fit(folder, epochs, *others, seed=0):
    model = new_model(seed)
    model.compile(densedemo.Optimizer("adam", 0.05), "mse")
    callback = densedemo.CheckpointCallback(folder, keep=2)
    options = {"batch_size": 8, "shuffle": False, "verbose": 0, "callbacks": [*others, callback]}
    model.fit(KEYS, LABELS, epochs=epochs, initial_epoch=callback.resume(model), **options)


@pytest.mark.slow
@on_kernels("native")
def test_the_callback_resumes_fit_and_saves_on_a_signal(here, engine):
    import keras

    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    fit("straight", 4, halve)
    assert steps_in("straight") == [9, 12]
    fit("ckpt", 2, halve)
    fit("ckpt", 4, halve, seed=1)
    assert_identical(newest("ckpt"), newest("straight"))

    def on_second(batch, logs):
        if batch == 1:
            signal.raise_signal(signal.SIGTERM)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        fit("ckpt", 9, keras.callbacks.LambdaCallback(on_train_batch_begin=on_second))
    assert contents(newest("ckpt"))["optimizer/iterations"] == 14
    assert signal.getsignal(signal.SIGTERM) is handler


@pytest.mark.parametrize("traceback_is_kept", [False, True])
def test_signals_are_handed_back_when_fit_raises(here, cluster, traceback_is_kept):
    import keras

    def fail(batch, logs):
        signal.raise_signal(signal.SIGTERM)  # it is only noted, and no step follows
        raise KeyError("broken")

    internals.use_engine("native")
    arrived, kept = [], []
    previous = signal.signal(signal.SIGTERM, handler := lambda number, _: arrived.append(number))
    try:
        try:
            fit("ckpt", 1, keras.callbacks.LambdaCallback(on_train_batch_begin=fail))
        except KeyError as error:
            kept += [error] * traceback_is_kept
        gc.collect()
        assert len(arrived) == (not traceback_is_kept)
        signal.raise_signal(signal.SIGTERM)
        assert len(arrived) == 2 - traceback_is_kept
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)


@on_kernels("native")
def test_a_released_checkpoint_between_two_micro_batches_goes_on(engine):
    """It has three of four batches. The rows' rate is 0, so the dense weight ends as it did then."""
    import keras

    keys, dense = keras.Input((), dtype="int64"), keras.layers.Dense(1, use_bias=False, name="out")
    model = keras.Model(keys, dense(densedemo.Embedding(densedemo.Table("t", 1))(keys)))
    accumulating = keras.optimizers.Adagrad(0.1, gradient_accumulation_steps=2)
    optimizer = densedemo.Optimizer("sgd", 0.0, dense=accumulating)
    assert densedemo.restore(ROOT / "tests/golden/v1/accumulating", model, optimizer).step == 3
    densedemo.Trainer(model, optimizer, "mse").train_step(np.array([3, 3]), np.full(2, 4.0))
    row, kernel, squares = float(model.layers[1](np.array([3]))[0, 0]), 1.0, 0.1
    for label in (1.5, 3.5):
        slope = 2 * row * (kernel * row - label)
        squares += slope**2
        kernel -= 0.1 * slope / np.sqrt(squares)
    assert (int(optimizer.iterations), float(dense.kernel[0, 0])) == (2, pytest.approx(kernel))


MEASURE = """
import sys, keras, densedemo, numpy as np
from densedemo.runtime.host import machine
densedemo.init(kernels=sys.argv[1])
keys = keras.Input((1,), dtype="int64")
table = densedemo.Table("big", 64, rows=1_500_000)  # 366 MB, and twice that of state
model = keras.Model(keys, keras.layers.Dense(1)(densedemo.Embedding(table, "sum")(keys)))
optimizer = densedemo.Optimizer("adam")
optimizer.prepare(model.trainable_weights)
densedemo.save("warm", model, optimizer)
densedemo.restore("warm", model, optimizer)  # has now touched every page of the state
for call in (densedemo.save, densedemo.restore):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # forgets the peak
    before = machine.rss_mb()
    call("ckpt", model, optimizer)
    print("added", machine.peak_rss_mb() - before, "to", before)
"""
ENDS_WHILE_SAVING = """
import keras, densedemo, numpy as np
densedemo.init()
keys = keras.Input((1,), dtype="int64")
small = keras.Model(keys, keras.layers.Dense(1)(densedemo.Embedding(densedemo.Table("t", 2), "sum")(keys)))
optimizer = densedemo.Optimizer("adagrad")
densedemo.Trainer(small, optimizer, "mse", run_eagerly=True).train_step(np.array([[5], [6]]), np.ones((2, 1)))
densedemo.save("last", small, optimizer, background=True)
"""


@pytest.mark.slow
def test_a_program_that_ends_finishes_its_save(here):
    python("-c", ENDS_WHILE_SAVING)
    assert contents(here / "last/step-000000001")["t/keys"].tolist() == [5, 6]


@pytest.mark.release
@pytest.mark.parametrize("kernels", ["native", "portable"])
def test_saving_and_restoring_a_large_table_adds_little_memory(here, kernels):
    lines = python("-c", MEASURE, kernels, **PLAIN_START).stdout.splitlines()
    for large in ("warm", "ckpt"):
        shutil.rmtree(large)
    figures = [[float(word) for word in line.split()[1::2]] for line in lines if "added" in line]
    assert len(figures) == 2
    for added, before in figures:
        assert added < 300
        assert 1100 < before < 1100 + 1000  # so no copy was kept from the first round either


@pytest.mark.parametrize("call", [densedemo.save, densedemo.restore])
def test_tables_in_place_of_a_model_are_refused(here, cluster, call):
    with pytest.raises(densedemo.DenseDemoError, match=r"take the Keras model.*not a list"):
        call("ckpt", [densedemo.Table("t", 2)], None)
