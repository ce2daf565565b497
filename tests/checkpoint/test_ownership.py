"""A save replaces nothing but an earlier save of the same training."""

import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.checkpoint.format import fold
from tests.support import data
from tests.support.checkpoints import contents, manifest_of, newest
from tests.support.tiers import case, on_native_kernels

pytestmark = [on_native_kernels, pytest.mark.usefixtures("engine", "here")]
KEYS, LABELS = np.arange(16) % 5, np.full((16, 1), 3.0, "f")


def new_model():
    keys = keras.Input((), dtype="int64")
    vectors = densedemo.Embedding(densedemo.Table("t", 2))(keys)
    return keras.Model(keys, keras.layers.Dense(1, name="out")(vectors))


def names_in(folder):
    return [path.name.replace("step-00000000", "") for path in sorted(Path(folder).glob("step-*"))]


def test_a_rebuilt_model_must_restore_before_it_saves_and_the_first_must_then_stop():
    first, second = new_model(), new_model()
    path = densedemo.save("ck", first, None, step=1, extra="first")
    for step in (1, 2):
        with pytest.raises(DenseDemoError, match="this model has neither saved nor restored"):
            densedemo.save("ck", second, None, step=step, keep=1)
    assert names_in("ck") == ["1"] and manifest_of(path)["notes"]["extra"] == "first"
    densedemo.restore("ck", second, None)
    densedemo.save("ck", second, None, step=2)
    with pytest.raises(DenseDemoError, match="up to step-000000002"):
        densedemo.save("ck", first, None, step=3, keep=1)


@pytest.mark.parametrize("step", [4, 5])
def test_a_folder_that_was_emptied_and_filled_again_is_no_longer_the_first_models(step):
    first = new_model()
    densedemo.save("ck", first, None, step=5)
    shutil.rmtree("ck")
    densedemo.save("ck", new_model(), None, step=step, extra="second")
    with pytest.raises(DenseDemoError, match="already holds checkpoints"):
        densedemo.save("ck", first, None, step=5, keep=1)


def test_a_step_is_replaced_only_by_the_same_model_and_optimizer():
    model, optimizer = new_model(), densedemo.Optimizer("adagrad")
    for _ in range(2):
        densedemo.save("ck", model, optimizer)
    assert names_in("ck") == ["0.1"]
    densedemo.save("ck", model, None, step=0)
    densedemo.save("ck", model, densedemo.Optimizer("adagrad"))
    assert names_in("ck") == ["0.1", "0.2", "0.3"]
    resumed = new_model(), densedemo.Optimizer("adagrad")
    densedemo.restore("ck", *resumed)
    densedemo.save("ck", *resumed)
    assert names_in("ck") == ["0.1", "0.2", "0.4"]
    densedemo.restore("ck", weights := new_model(), None)
    densedemo.save("ck", weights, None, step=0)
    assert names_in("ck") == ["0.1", "0.2", "0.4", "0.5"]


def test_a_users_file_called_best_stays():
    Path("ck").mkdir()
    Path("ck/best").write_text("notes")
    model = new_model()
    for auc in (0.9, 0.5, 0.6):
        densedemo.save("ck", model, None, keep=1, keep_best="auc", metrics={"auc": auc})
    assert Path("ck/best").read_text() == "notes" and names_in("ck") == ["0", "2"]


def test_a_fold_that_waited_for_the_lock_leaves_the_other_folds_checkpoint(monkeypatch, capsys):
    for name in ("a", "b"):
        densedemo.save(name, new_model(), None, extra=name)
    lock = fold.lock_folder

    def after_the_other_fold(folder):
        monkeypatch.setattr(fold, "lock_folder", lock)
        assert data.tool("fold", "a", "--output=out") == 0
        lock(folder)

    monkeypatch.setattr(fold, "lock_folder", after_the_other_fold)
    assert data.tool("fold", "b", "--output=out") == 1
    assert "holds a checkpoint already" in capsys.readouterr().err
    assert names_in("out") == ["0"] and manifest_of(newest("out"))["notes"]["extra"] == "a"


def fit(model, *callbacks, **options):
    model.fit(KEYS, LABELS, 8, epochs=2, verbose=0, callbacks=list(callbacks), **options)


def averaging_model():
    model, dense = new_model(), keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.9)
    model.compile(densedemo.Optimizer("sgd", 0.1, dense=dense), "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize(
    "options", [{}, case({"save_steps": 2}, release=True), {"keep_best": "loss", "keep": 1}]
)
def test_the_last_checkpoint_has_the_averages_that_fit_ends_on(options):
    model, at_epochs = averaging_model(), []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: at_epochs.append(model.layers[-1].bias.numpy())
    )
    fit(model, watch, callback := densedemo.CheckpointCallback("ck", **options))
    ended_on = model.layers[-1].bias.numpy()
    assert abs(ended_on - at_epochs[-1]) > 0.1
    assert contents(newest("ck"))["weights/out/bias"] == ended_on
    if "keep_best" in options:  # it has the weights that were scored
        assert contents("ck/best")["weights/out/bias"] == at_epochs[-1]
    before = sorted(os.listdir("ck"))
    with pytest.raises(DenseDemoError, match=r"callback\.resume"):
        fit(averaging_model(), callback)
    fit(again := averaging_model(), callback, initial_epoch=callback.resume(again))
    assert sorted(os.listdir("ck")) == before and again.layers[-1].bias.numpy() == ended_on


def test_a_folder_keeps_its_checkpoints_under_another_name_and_working_directory(here, monkeypatch):
    model = new_model()
    densedemo.save("ck", model, None)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert densedemo.save(here / "ck", model, None) == here / "ck/step-000000001"
    assert names_in(here / "ck") == ["0", "1"] and not os.listdir()
