"""Two jobs that are given the same place for their results."""

import json
from pathlib import Path

import pytest

from densedemo import files
from densedemo.errors import DenseDemoError
from densedemo.runner.config import FilesConfig
from tests.support.background import Job
from tests.support.fork_server import forked
from tests.support.processes import runner_command

TINY = ["--dense_units=8", "--num_dense_layers=1"]


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(files, "_SECONDS_FOR_A_LOCK", 0.05)


@pytest.mark.slow
def test_a_running_job_keeps_its_outputs_until_it_is_killed(trained, cluster):
    from densedemo.runner.job import claiming_outputs

    def claim(**outputs):
        with claiming_outputs(FilesConfig(**outputs), cluster):
            return "claimed"

    flags = [*TINY, "--steps=1000000", "--log_every=1", "--output_dir=out", "--final_weights=w.npz"]
    Path("link").symlink_to("out")
    with Job(runner_command("run_sok_mirrored", 1, *flags), **forked()) as first:
        first.until("Iteration: 2,")
        for outputs in ({"output_dir": "out"}, {"output_dir": "link"}, {"final_weights": "w.npz"}):
            with pytest.raises(DenseDemoError, match=r"another running job saves to (out|link|w)"):
                claim(**outputs)
        with pytest.raises(DenseDemoError, match="another running job saves to out"):
            trained(*TINY, "--checkpoint_dir=out")  # which would write metrics.jsonl there too
    steps = [
        json.loads(line)["step"] for line in Path("out/metrics.jsonl").read_text().splitlines()
    ]
    assert steps == list(range(1, max(len(steps), 2) + 1))
    assert claim(output_dir="out", final_weights="w.npz") == "claimed"
    assert not list(Path().glob("*w.npz*"))
    assert trained(*TINY, "--output_dir=out", "--checkpoint_dir=out", "--steps=1")["losses"]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("new.file", ["gen-data", "--filename=new.file"]),
        ("data_0.file", ["split-data"]),
        ("out.csv", ["predict", "ckpt", "--data_filename=data.file", "--output=out.csv"]),
    ],
)
def test_a_command_refuses_a_file_that_another_is_writing(trained, refused, name, command):
    with files.claimed(name):
        assert f"{name}. End it, or name another file." in refused(*command)
