import importlib.util
import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import OneHotEncoder

from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.writer import write_samples
from densedemo.data.samples import concatenate
from densedemo.data.schema import positional_schema
from densedemo.data.sources import generator
from densedemo.runtime.host import nvml
from tests.support import data, processes
from tests.support.data import tool
from tests.support.processes import ROOT, RUNNERS, python

SMALL = ["--global_batch_size=50", "--iter_num=7", "--slot_num=3", "--nnz_per_slot=2"]


def test_the_generator_fills_each_slots_range(here):
    assert tool("gen-data", *SMALL, "--vocabulary_size=32") == 0
    file, keys = open_data_file("data.file"), data.read("data.file")["keys"]
    assert (keys.shape, keys.dtype) == ((350, 3, 2), np.uint8)
    assert file.schema.key_ranges == ((0, 10), (10, 20), (20, 30))
    for slot in range(3):
        assert set(keys[:, slot].ravel()) == set(range(10 * slot, 10 * slot + 10))


@pytest.mark.parametrize("distribution", ["uniform", "zipf"])
def test_the_bytes_depend_on_the_seed_and_not_on_the_chunks(here, monkeypatch, distribution):
    def generated(*flags):
        tool("gen-data", *SMALL, f"--distribution={distribution}", *flags)
        return (here / "data.file").read_bytes()

    first = generated("--seed=1")
    assert generated("--seed=2")[4096:] != first[4096:]
    monkeypatch.setitem(generator._CHUNK_KEYS, "cpu", 50)  # a GPU uses other chunks
    assert generated("--seed=1") == first


@pytest.mark.skipif(
    not (importlib.util.find_spec("cupy") and nvml.gpus()), reason="needs CuPy and a GPU"
)
@pytest.mark.parametrize("distribution", ["uniform", "zipf"])
def test_cupy_writes_the_same_bytes(here, distribution):
    for device in ("cpu", "gpu"):
        flags = [f"--distribution={distribution}", f"--device={device}", f"--filename={device}"]
        assert tool("gen-data", *flags, "--num_floats=3") == 0
    assert (here / "cpu").read_bytes() == (here / "gpu").read_bytes()


def test_scattered_keys_are_as_frequent_as_zipfs_but_far_apart(here):
    def counts(distribution):
        tool(
            "gen-data",
            "--slot_num=1",
            "--vocabulary_size=1000",
            f"--distribution={distribution}",
            f"--filename={distribution}",
        )
        return np.bincount(
            open_data_file(distribution).read(slice(0, 90_000))["keys"].ravel(), minlength=1000
        )

    plain, scattered = counts("zipf"), counts("scattered_zipf")
    assert sorted(plain) == sorted(scattered)
    assert np.diff(np.sort(np.argsort(scattered)[-10:])).min() > 8


def test_zipf_keys_follow_the_law_into_the_tail(here):
    tool("gen-data", "--slot_num=1", "--vocabulary_size=1000000", "--distribution=zipf")
    ranks = data.read("data.file")["keys"].ravel().astype(np.int64) + 1
    law = np.cumsum(np.arange(1, 1_000_001) ** -1.1)
    for rank in (1, 10, 1000, 100_000):
        assert np.mean(ranks <= rank) == pytest.approx(law[rank - 1] / law[-1], abs=0.005)


@pytest.mark.parametrize(
    ("flags", "low", "high"),
    [([], 0.85, 0.95), (["--distribution=zipf"], 0.85, 0.95), (["--labels=random"], 0.46, 0.54)],
)
def test_labels_can_be_learned_but_not_perfectly(here, flags, low, high):
    shape = ["--slot_num=8", "--nnz_per_slot=1", "--vocabulary_size=160"]
    for seed in (0, 1):  # what one seed teaches holds for another
        tool("gen-data", "--iter_num=6", *shape, *flags, f"--seed={seed}", f"--filename={seed}")
    samples = concatenate([data.read("0"), data.read("1")])
    x, y = OneHotEncoder().fit_transform(samples["keys"][:, :, 0]), samples["labels"]
    scores = LogisticRegression().fit(x[:9000], y[:9000]).decision_function(x[9000:])
    assert low < roc_auc_score(y[9000:], scores) < high
    assert 0.4 < y.mean() < 0.6


def test_criteo_shaped_data_has_a_size_for_each_table(here):
    tool("gen-data", "--iter_num=1", "--table_sizes=3,70000,5")
    schema, samples = open_data_file("data.file").schema, data.read("data.file")
    assert schema.key_ranges == ((0, 3), (3, 70003), (70003, 70008))
    assert (samples["keys"].shape, samples["floats"].shape) == ((1536, 3, 1), (1536, 13))
    assert set(samples["keys"][:, 2, 0]) == set(range(70003, 70008))


@pytest.mark.parametrize("pickled", [False, True])
def test_shards_are_linear_and_lose_nothing(here, pickled):
    keys, labels = np.arange(23).reshape(-1, 1, 1), np.arange(23) % 2
    (data.write_pickle if pickled else data.write)("data.file", keys, labels)
    assert tool("split-data", "--split_num=4") == 0
    shards = [data.read(f"data_{i}.file") for i in range(4)]
    assert [len(shard["keys"]) for shard in shards] == [6, 6, 6, 5]
    np.testing.assert_array_equal(np.concatenate([shard["keys"] for shard in shards]), keys)
    np.testing.assert_array_equal(np.concatenate([shard["labels"] for shard in shards]), labels)


def test_tools_refuse_bad_input_and_leave_nothing(here, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    data.write_numbered("data_0.file", 0, 3)
    data.write_numbered("late.file", 0, 1_500_000)
    data.flip_bit("late.file", 4096 + 8 * 1_400_000)
    assert "too few for 4 shards" in refused(
        "split-data", "--filename=data_0.file", "--split_num=4"
    )
    assert "also an input" in refused("split-data", "--filename=data_0.file")
    assert "corrupt" in refused("split-data", "--filename=late.file", "--save_prefix=x")
    assert "corrupt" in refused("inspect", "late.file")
    assert "does not exist" in refused("split-data")
    assert "at least --slot_num" in refused("gen-data", "--vocabulary_size=3")
    assert "densedemo[cupy]" in refused("gen-data", "--device=gpu")
    assert "cannot write" in refused("gen-data", "--filename=late.file/x")


def test_inspect_checks_the_arrays_that_are_no_column(here, refused):
    schema = positional_schema(1, 1)
    write_samples(here / "a.file", schema, [schema.no_samples()], extras={"user_ids": np.arange(9)})
    data.flip_bit("a.file", 4096)
    assert tool("inspect", "--header_only", "a.file") == 0
    assert "fail their checksum" in refused("inspect", "a.file")


def test_inspect(here, capsys):
    data.write("a.file", [[[3]], [[9]], [[4]], [[4]]], [1, 0, 0, 0], rows=10)
    tool("inspect", "a.file")
    assert "1 (25.00%)" in capsys.readouterr().out
    tool("inspect", "--json", "a.file")
    facts = json.loads(capsys.readouterr().out)
    assert (facts["samples"], facts["key_ranges"], facts["largest_key"]) == (4, [[0, 10]], 9)


@pytest.mark.slow
def test_the_tools_stream_a_file_larger_than_their_memory(here):
    big = ["--global_batch_size=12500", "--iter_num=1", "--slot_num=100", "--nnz_per_slot=20"]
    commands = [
        [ROOT / "tools/gen_data.py", *big, f"--vocabulary_size={2**40}", "--labels=random"],
        [ROOT / "tools/split_data.py", "--split_num=2"],
        ["-m", "densedemo", "inspect", "data.file"],
    ]
    peaks = [processes.peak_private_mb(*command, cwd=here) for command in commands]
    assert os.path.getsize("data.file") > 200e6
    assert 0 < min(peaks) <= max(peaks) < 150


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_sigterm_leaves_no_file(here):
    ours, theirs = pty.openpty()
    command = [sys.executable, ROOT / "tools/gen_data.py", "--iter_num=100000"]
    with subprocess.Popen(command, env=processes.environment(), stderr=theirs) as process:
        try:
            shown, deadline = b"", time.monotonic() + 60
            while b"samples/s" not in shown and time.monotonic() < deadline:
                shown += os.read(ours, 1000)
            assert b"%" in shown
            assert list(here.iterdir())
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
    assert not list(here.iterdir())


@pytest.mark.slow
def test_help_and_the_tools_never_import_tensorflow(here):
    commands = [["densedemo", "gen-data", "--iter_num=1"], ["densedemo", "--help"]]
    for command in commands + [[f"densedemo.{runner}", "--help"] for runner in RUNNERS]:
        output = python("-X", "importtime", "-m", *command, cwd=here).stdout
        imported = {line.split("|")[-1].strip() for line in output.splitlines()}
        assert "numpy" in imported or "argparse" in imported
        assert not imported & {"tensorflow", "keras"}
