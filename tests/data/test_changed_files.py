"""A data file that another program changes while it is read."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from densedemo.data.format.datafile import open_data_file
from densedemo.errors import DenseDemoError
from tests.support import data, processes

SAMPLES = 300_000  # more than two blocks
# Rows that lie close together are read by a system call, and others through a memory map.
ROWS = {
    "in order": slice(SAMPLES - 3, SAMPLES),
    "shuffled": np.array([SAMPLES - 1, 5, SAMPLES - 9]),
}
CHANGES = {
    "emptied": lambda: os.truncate("data.file", 0),
    "halved": lambda: os.truncate("data.file", os.path.getsize("data.file") // 2),
    "overwritten": lambda: shutil.copyfile(data.write_numbered("other", 7, SAMPLES), "data.file"),
    "one bit": lambda: data.flip_bit("data.file", 4096 + 8 * (SAMPLES - 1)),
}


@pytest.fixture(params=ROWS)
def last_keys(request, here):
    """Reads three keys of a file, its last among them. It has already done so once."""
    data.write_numbered("data.file", 0, SAMPLES)
    os.utime("data.file", (0, 0))  # a change within one tick of the clock might not show
    file = open_data_file("data.file")

    def read():
        return file.read(ROWS[request.param])["keys"].ravel().tolist()

    assert read() == np.arange(SAMPLES)[ROWS[request.param]].tolist()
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


def test_a_file_that_is_cut_again_and_again_while_it_is_read_gives_no_wrong_batch(here):
    whole = Path(data.write_numbered("data.file", 0, SAMPLES)).read_bytes()
    file, random, outcomes = open_data_file("data.file"), np.random.default_rng(0), set()

    def cut_and_mend():
        for _ in range(100):
            Path("data.file").write_bytes(whole)
            time.sleep(0.004)

    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(cut_and_mend)
        while not writing.done():
            rows = random.integers(0, SAMPLES, 2000)
            try:
                assert (file.read(rows)["keys"].ravel() == rows).all()
                outcomes.add("right")
            except DenseDemoError as error:
                assert "changed while in use" in str(error)
                outcomes.add("refused")
    assert outcomes == {"right", "refused"}


def test_reading_leaves_bus_errors_to_the_program(here):
    data.write_numbered("data.file", 0, 9000)
    program = """
import mmap, numpy as np
from densedemo.data.format.datafile import open_data_file
open_data_file("data.file").read(np.array([0, 8999]))
with open("data.file", "r+b") as file:
    own = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    own[0]
"""
    assert processes.python("-c", program, check=False, timeout=60).returncode == -signal.SIGBUS


@pytest.mark.parametrize("order", [[], ["--shuffle"]])
def test_a_run_saves_its_steps_and_resumes_once_the_file_is_back(trained, order, monkeypatch):
    from densedemo.runner.terminal import Terminal

    flags = ["--dense_units=8", "--num_dense_layers=1", "--steps=16", *order]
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
    assert (
        3 <= resumed["first_step"] <= 9
    )  # The reader may have read the first nine batches by then.
    assert resumed["losses"] == expected[resumed["first_step"] :]
