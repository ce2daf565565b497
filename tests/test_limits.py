"""Absurd sizes and jobs too large for the host are refused at once, and without the memory."""

import json

import pytest

import densedemo
from densedemo import limits
from densedemo.embedding.store.validation import check_fits
from densedemo.errors import DenseDemoError
from densedemo.runtime.host import machine
from tests.support import data, internals, processes

HUGE, RUN, SYNTHETIC = 10**9, "run_sok_mirrored", "--use_synthetic_data"
WIDE = "--dense_units=8000 --num_dense_layers=20 --memory_limit_gb=1"
CASES = {
    "densedemo.init(num_devices=100000)": "100,000 devices in one process, and the limit is 128",
    "densedemo.init(num_devices=-1)": "num_devices must be a whole number above 0",
    f"densedemo.Table('t', width={HUGE})": "the limit is 65,536",
    f"run_tf --embedding_vec_size={HUGE}": "--embedding_vec_size: the limit is 65,536",
    f"{RUN} --num_devices=100000": "--num_devices: the limit is 128",
    f"run_sok_mpi --dense_units={HUGE}": "--dense_units: the limit",
    f"run_sok_horovod --num_dense_layers={HUGE}": "--num_dense_layers: the limit",
    f"{RUN} --inter=100000": "--inter: the limit",
    f"{RUN} --intra=100000": "--intra: the limit",
    f"{RUN} --model=ncf --num_factors={HUGE}": "--num_factors: the limit",
    f"{RUN} --model=ncf --layers={HUGE},8": "--layers: the limit",
    f"{RUN} --model=ncf --eval_negatives={HUGE}": "--eval_negatives: the limit",
    f"{RUN} --model=dlrm --top_mlp={HUGE},1": "--top_mlp: the limit",
    f"{RUN} --model=dlrm {SYNTHETIC} --slot_num=60000": "60,000 tables",
    f"{RUN} --model=dlrm {SYNTHETIC} --vocabulary_size={2**62}": "Lower --vocabulary_size",
    f"{RUN} {SYNTHETIC} --global_batch_size={HUGE}": "the limit is 16,777,216",
    f"{RUN} {SYNTHETIC} --global_batch_size=16000000 --slot_num=9000": "for activations",
    f"{RUN} {SYNTHETIC} --slot_num=60000 --nnz_per_slot=60000": "keys in a sample",
    f"{RUN} {WIDE}": "about 23.4 GB, most of it for optimizer state, and the limit is 1.0 GB",
    f"{RUN} --dense_units=1000000": "does not fit in memory",
    f"{RUN} --model=tests.support.user_models:deep --memory_limit_gb=0.8": "dense weights",
    f"{RUN} --model=tests.support.user_models:deep --embedding_vec_size=65536": "smaller layers",
    f"plan {WIDE}": "needs 23.4 GB: it does not fit in 1.0 GB",
    "plan --model=tests.support.user_models:deep --memory_limit_gb=1": "it does not fit",
    f"plan --workers={HUGE}": "--workers: the limit",
    f"plan {SYNTHETIC} --global_batch_size=16000000 --slot_num=9000": "plan reads whole batches",
    f"gen-data --slot_num={HUGE}": "--slot_num: the limit",
    f"gen-data --nnz_per_slot={HUGE}": "--nnz_per_slot: the limit",
    f"gen-data --num_floats={HUGE}": "--num_floats: the limit",
    "gen-data --slot_num=8000 --nnz_per_slot=8000": "keys in a sample",
    f"gen-data --iter_num={HUGE} --global_batch_size={HUGE}": "of free space. Lower --iter_num",
    f"split-data --split_num={HUGE}": "--split_num: the limit",
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("capped")
    data.tool(
        "gen-data", "--iter_num=1", "--global_batch_size=8", "--filename", folder / "data.file"
    )
    start = f"{RUN} --dense_units=2 --steps=0"  # pays for loading TensorFlow
    first, *rest = CASES
    (folder / "cases.json").write_text(json.dumps([first, rest[0], start, *rest[1:]]))
    processes.python("-m", "tests.support.capped", "cases.json", cwd=folder, timeout=200)
    found = json.loads((folder / "cases.json").read_text())
    return found[first], found[start], found


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_an_absurd_size_is_refused_under_a_cap(outcomes, case):
    loading, usual, found = outcomes
    assert CASES[case] in found[case]["output"]
    assert found[case]["peak_mb"] < usual["peak_mb"] + 200
    assert found[case] is loading or found[case]["seconds"] < 10


def test_predict_limits_the_batch_that_it_would_really_read(small_data, refused, monkeypatch):
    monkeypatch.setattr(limits, "BATCH", limits.Limit(100, "samples in a batch"))
    flags = ["--data_filename=data.file", "--output=out.csv", f"--batch_size={HUGE}"]
    assert "--batch_size asks for 640 samples" in refused("predict", "ckpt", *flags)


def test_a_large_evaluation_batch_counts_towards_the_memory(here, train):
    data.tool("gen-data", "--global_batch_size=8", "--iter_num=4000")
    flags = ["--dense_units=9000", "--num_dense_layers=1", "--eval_fraction=0.9", "--steps=0"]
    assert internals.prepare([*flags, "--memory_limit_gb=1"]).reader.eval_samples == 28800
    with pytest.raises(DenseDemoError, match="most of it for activations"):
        train(*flags, "--memory_limit_gb=1", f"--eval_batch_size={HUGE}")


def test_a_stated_limit_also_raises_that_of_the_tables(trained, monkeypatch):
    monkeypatch.setattr(machine, "memory_bytes", lambda: 1000)
    flags = ["--dense_units=2", "--num_dense_layers=1", "--steps=1"]
    assert len(trained(*flags, "--memory_limit_gb=2")["losses"]) == 1
    with pytest.raises(DenseDemoError, match="does not fit in memory"):
        trained(*flags)


def test_a_program_takes_its_limit_from_the_environment(cluster, monkeypatch):
    engine = internals.use_engine("native")
    table = densedemo.Table("large", 1024, rows=2**40)
    monkeypatch.setenv("DENSEDEMO_MEMORY_LIMIT_GB", "5e6")
    check_fits(engine.catalog, [table])
    for text, phrase in [("4e6", "the tables do not fit"), ("lots", "must be a number above 0")]:
        monkeypatch.setenv("DENSEDEMO_MEMORY_LIMIT_GB", text)
        with pytest.raises(DenseDemoError, match=phrase):
            check_fits(engine.catalog, [table])
