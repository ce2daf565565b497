"""What a run says about tables that will be slow."""

from types import SimpleNamespace

import pytest

from densedemo.runtime.host import onednn
from tests.support import internals

TINY = ["--dense_units=8", "--num_dense_layers=1"]


def test_adam_warns_above_a_million_rows(trained, capsys):
    for rule, warnings in (("adam", 1), ("lazy_adam", 0)):
        trained(*TINY, "--steps=2", "--vocabulary_size=1000001", f"--optimizer={rule}")
        assert capsys.readouterr().err.count("steps all 1,000,001 rows") == warnings


def test_a_lopsided_table_is_reported(capsys):
    internals.report_rows({"a": [10, 59, 10], "b": [11, 0, 0]}, "sgd")
    assert not capsys.readouterr().err
    internals.report_rows({"a": [10, 60, 10], "b": [10, 0, 0]}, "sgd")
    assert "Worker 1 holds 60 rows, and the mean is 30" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "cpu", "warning"),
    [
        ("--xla", "avx2", "Most models step faster without it"),
        ("--precision=bf16", "avx2", None),
        ("--precision=bf16", "avx512f avx512_bf16", None),
        ("--precision=fp32", "avx2", None),
    ],
)
def test_a_choice_that_slows_a_cpu_says_so(
    train, small_data, capsys, monkeypatch, flag, cpu, warning
):
    monkeypatch.setattr(onednn, "machine", SimpleNamespace(cpu_field=lambda *_: cpu))
    train("--data_filename=data.file", "--dense_units=4", "--num_dense_layers=1", "--steps=1", flag)
    said = [line for line in "".join(capsys.readouterr()).splitlines() if "[WARN" in line]
    assert [warning in line for line in said] == [True] * bool(warning)


@pytest.mark.parametrize("cpu", ["avx2", "avx2 avx512f", "avx512f avx512_bf16"])
def test_bf16_computes_in_float32_on_a_cpu_without_the_instructions(
    train, small_data, capsys, monkeypatch, cpu
):
    monkeypatch.setattr(onednn, "machine", SimpleNamespace(cpu_field=lambda *_: cpu))
    flags = ["--dense_units=4", "--num_dense_layers=1", "--steps=2", "--run_eagerly"]
    plain, halved = (train(*flags, f"--precision={name}") for name in ("fp32", "bf16"))
    lacks = "bf16" not in cpu
    assert (plain["losses"] == halved["losses"]) == lacks
    assert halved["precision"] == ("fp32" if lacks else "bf16")
    assert ("so it runs in fp32" in capsys.readouterr().out) == lacks


def test_a_users_model_in_bfloat16_is_warned_on_such_a_cpu(engine, capsys, monkeypatch):
    import keras
    import numpy as np

    import densedemo

    monkeypatch.setattr(onednn, "machine", SimpleNamespace(cpu_field=lambda *_: "avx2"))
    keys = keras.Input((), dtype="int64")
    vectors = densedemo.Embedding(densedemo.Table("t", 2))(keys)
    model = keras.Model(keys, densedemo.Dense(1, dtype="mixed_bfloat16")(vectors))
    trainer = densedemo.Trainer(model, densedemo.Optimizer(), "mse", run_eagerly=True)
    trainer.train_step(np.arange(3), np.ones(3))
    assert "a step takes longer than in float32" in "".join(capsys.readouterr())
