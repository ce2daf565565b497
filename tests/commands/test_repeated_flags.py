"""A flag that is given twice adds up, overrides a number or a name, or says what it drops."""

import pytest

from densedemo.errors import DenseDemoError
from densedemo.runner.config import RUNNERS
from densedemo.runner.parser import parse
from tests.support.data import tool

RUNNER = RUNNERS["run_sok_mirrored"]


@pytest.mark.parametrize(
    "command",
    [
        *(f"convert table in --output=x --{f}" for f in ("label", "weight", "list_separator")),
        *(f"convert criteo in --output=x --{f}" for f in ("id_column", "label_column")),
        "convert movielens in --output=x --time",
        "export-table ckpt --output=x.npz --table",
        "bench --only",
    ],
)
def test_a_second_choice_is_refused(here, capsys, command):
    words = command.split()
    with pytest.raises(SystemExit):
        tool(*words, "a", words[-1], "b")
    assert f"{words[-1]}: takes one value, but was given 'a' and 'b'" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["data_filename", "eval_filename"])
def test_a_second_list_of_files_overrides_with_a_warning(capsys, flag):
    assert parse(RUNNER, [f"--{flag}", "a", "b", f"--{flag}=c"]).flags()[flag] == ["c"]
    assert (
        f"a b is not read. To read them all, give it once: --{flag} a b c"
        in capsys.readouterr().err
    )


def test_scalars_and_equal_values_override_in_silence(capsys):
    flags = ["--steps=9", "--steps=5", "--target_metric=auc=0.8", "--target_metric=auc=0.7"]
    config = parse(RUNNER, [*flags, "--data_filename=a", "--data_filename=a"])
    assert (config.train.steps, config.train.target_metric) == (5, ("auc", 0.7))
    assert not capsys.readouterr().err
    with pytest.raises(DenseDemoError, match="given 'auc' and 'logloss'"):
        parse(RUNNER, [*flags, "--target_metric=logloss=0.5"])
