"""A data file that another program changes while it is read."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from densedemo.data.datafile import open_data_file
from densedemo.errors import DenseDemoError
from tests.support import data, processes

SAMPLES = 300_000  # more than two blocks
LAST = {"in order": slice(SAMPLES - 3, SAMPLES), "shuffled": np.arange(SAMPLES - 3, SAMPLES)}
CHANGES = {
    "emptied": lambda: os.truncate("data.file", 0),
    "halved": lambda: os.truncate("data.file", os.path.getsize("data.file") // 2),
    "overwritten": lambda: shutil.copyfile(data.write_numbered("other", 7, SAMPLES), "data.file"),
    "one bit": lambda: data.flip_bit("data.file", 4096 + 8 * (SAMPLES - 1)),
}


@pytest.fixture(params=LAST)
def last_keys(request, here):
    """Reads the last three keys of a file, which has already done so once."""
    data.write_numbered("data.file", 0, SAMPLES)
    os.utime("data.file", (0, 0))  # a change within one tick of the clock might not show
    file = open_data_file("data.file")

    def read():
        return file.read(LAST[request.param])["keys"].ravel().tolist()

    assert read() == [SAMPLES - 3, SAMPLES - 2, SAMPLES - 1]
    read.close = file.close
    return read


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_named_and_never_misread(last_keys, change, closed):
    if closed:
        last_keys.close()
    CHANGES[change]()
    phrase = "is corrupt" if change == "one bit" else "changed while in use"
    for _ in range(2):
        with pytest.raises(DenseDemoError, match=rf"data\.file {phrase}"):
            last_keys()


def test_a_file_that_keeps_its_samples_is_read_on(last_keys):
    expected = last_keys()
    Path("data.file").touch()
    assert last_keys() == expected
    Path("data.file").write_bytes(Path("data.file").read_bytes())
    assert last_keys() == expected
    os.replace(data.write_numbered("other", 7, SAMPLES), "data.file")  # the old one stays open
    assert last_keys() == expected
    last_keys.close()
    with pytest.raises(DenseDemoError, match="changed while in use"):
        last_keys()


def test_any_other_bus_error_still_ends_the_process(here):
    data.write_numbered("data.file", 0, 9)
    program = """
import mmap, numpy as np
from densedemo.data.datafile import open_data_file
open_data_file("data.file").read(np.arange(2))
with open("data.file", "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""
    assert processes.python("-c", program, check=False, timeout=60).returncode == -signal.SIGBUS


@pytest.mark.parametrize("order", [[], ["--shuffle"]])
def test_a_run_saves_its_steps_and_resumes_once_the_file_is_back(trained, order, monkeypatch):
    from densedemo.runner.terminal import Terminal

    flags = ["--dense_units=8", "--num_dense_layers=1", "--steps=8", *order]
    expected = trained(*flags)["losses"]
    flags += ["--checkpoint_dir=ckpt", "--resume"]
    shutil.copyfile("data.file", "copy")

    def cut_short(_, progress):
        if progress.step == 3:
            os.truncate("data.file", 4096)

    with monkeypatch.context() as patch:
        patch.setattr(Terminal, "on_step", cut_short)
        with pytest.raises(DenseDemoError, match=r"data\.file changed while in use"):
            trained(*flags)
    shutil.copyfile("copy", "data.file")
    resumed = trained(*flags)
    assert resumed["first_step"] in (3, 4)  # one batch may have been read ahead
    assert resumed["losses"] == expected[resumed["first_step"] :]
