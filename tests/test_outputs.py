"""A command replaces only its own kind of file, and what a killed one had written is cleared away."""

import os
import signal
import stat
from pathlib import Path

import numpy as np
import pytest

from densedemo import files
from densedemo.errors import DenseDemoError
from tests.support import data, processes
from tests.support.data import tool

CONVERT = ["convert", "table", "log.csv", "--label=y", "--categorical=user"]
GENERATE = ["gen-data", "--iter_num=1", "--global_batch_size=4"]
# Each writes `out0.file`.
WRITERS = {
    "converted": [*CONVERT, "--output=out0.file"],
    "generated": [*GENERATE, "--filename=out0.file"],
    "converted shard": ["split-data", "--filename=converted", "--save_prefix=out"],
    "generated shard": ["split-data", "--filename=generated", "--save_prefix=out"],
}
OTHERS = {
    "log": lambda path: path.write_text("y,user\n1,c\n"),
    "pickle": lambda path: data.write_pickle(path, np.ones((2, 1, 1), int), [0, 1]),
    "later format": lambda path: path.write_bytes(b"\x89DDEMO\r\n\x63" + bytes(99)),
}


@pytest.fixture
def sources(here):
    Path("log.csv").write_text("y,user\n1,a\n0,b\n")
    assert tool(*CONVERT, "--output=converted") == tool(*GENERATE, "--filename=generated") == 0


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("there", [*WRITERS, *OTHERS])
def test_a_data_file_replaces_only_its_own_kind(sources, refused, writer, there):
    output = Path("out0.file")
    OTHERS[there](output) if there in OTHERS else tool(*WRITERS[there])
    before = output.read_bytes()
    if writer == there:
        assert tool(*WRITERS[writer]) == 0
    else:
        assert "out0.file exists and is not" in refused(*WRITERS[writer])
    assert output.read_bytes() == before


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("size", [0, 100])
def test_an_empty_or_broken_output_is_made_again_and_stays_private(sources, writer, size):
    tool(*WRITERS[writer])
    output, whole = Path("out0.file"), Path("out0.file").read_bytes()
    os.truncate(output, size)
    output.chmod(0o600)
    assert tool(*WRITERS[writer]) == 0
    assert (output.read_bytes(), stat.S_IMODE(output.stat().st_mode)) == (whole, 0o600)


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("day.csv", "convert din log.csv --events --time=none --output=a --eval_output=day.csv"),
        ("logo.svg", "plan --use_synthetic_data --forecast=logo.svg"),
        ("report.html", "bench --output_dir=."),
    ],
)
def test_other_outputs_spare_a_users_file(here, refused, name, command):
    Path("log.csv").write_text("user,item\n1,2\n1,3\n1,4\n2,5\n")
    Path(name).write_text("<svg>mine</svg>")
    assert name in refused(*command.split())
    assert Path(name).read_text() == "<svg>mine</svg>"


def test_a_forecast_replaces_an_earlier_one():
    from densedemo.commands import plan

    with open(processes.ROOT / "docs/forecast.svg", "rb") as file:
        assert plan._is_forecast(file)


def test_a_run_replaces_its_own_results_and_no_others(trained):
    flags = [*data.TINY, "--steps=1", "--run_eagerly", "--final_weights=w.npz"]
    trained(*flags)
    trained(*flags)
    np.savez("vectors.npz", keys=[1], values=[[2.0]])
    for name, content in {
        "w.npz": Path("vectors.npz").read_bytes(),
        "run.json": b'{"runner": "Ann"}',
        "results.yaml": b"results:\n- 3\n",
        "metrics.jsonl": b'{"step": 1, "time": 2, "reward": 3}\n',
    }.items():
        Path(name).write_bytes(content)
        with pytest.raises(DenseDemoError, match=f"{name} exists and is not"):
            trained(*flags)
        assert Path(name).read_bytes() == content
        Path(name).unlink()


KILLED_WHILE_WRITING = """
import os, signal
from densedemo.files import staged
with staged("killed.file") as temporary:
    temporary.write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def leftover(here):
    done = processes.python("-c", KILLED_WHILE_WRITING, check=False, timeout=60)
    assert done.returncode == -signal.SIGKILL
    (left,) = here.iterdir()
    return left


def test_the_next_output_clears_what_was_killed_and_nothing_else(here, leftover):
    Path(".densedemo-notes.tmp").mkdir()
    with files.staged("slow.file") as running:
        running.write_text("whole")
        assert tool(*GENERATE) == 0
    assert sorted(os.listdir()) == [".densedemo-notes.tmp", "data.file", "slow.file"]
    assert Path("slow.file").read_text() == "whole"


def test_another_hosts_leftover_is_given_a_day(leftover, monkeypatch):
    monkeypatch.setattr(files.platform, "node", lambda: "another host")
    files.check_writable("data.file")
    assert leftover.exists()
    for path in (leftover, *leftover.iterdir()):
        os.utime(path, (0, 0))
    files.check_writable("data.file")
    assert not os.listdir()
