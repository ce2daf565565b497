"""Chains of deltas, and saves in the background."""

import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import densedemo
from densedemo import DenseDemoError
from densedemo.checkpoint.format import parts, reader
from densedemo.embedding.context import current
from tests.support import checkpoints, data
from tests.support.processes import ROOT
from tests.support.tiers import case, on_native_kernels

SMALL = ["--dense_units=4", "--num_dense_layers=1", "--data_filename=data.file"]
BOUNDED = [
    "--admit_after=2",
    "--expire_after=9",
    "--table_capacity=100",
    "--evict=lfu",
    "--cut_every=3",
]
ON_CORES = pytest.mark.parametrize(
    "engine", ["native", pytest.param("cuda", marks=pytest.mark.slow)], indirect=True
)


@pytest.fixture
def sparse_data(here):
    shape = ["--global_batch_size=16", "--iter_num=24", "--slot_num=3", "--vocabulary_size=900"]
    assert data.tool("gen-data", *shape) == 0


def parents_in(folder):
    manifests = map(checkpoints.manifest_of, sorted(Path(folder).glob("step-*")))
    return {m["step"]: m["parent"] and int(m["parent"]["name"][5:14]) for m in manifests}


@pytest.mark.slow
@pytest.mark.usefixtures("sparse_data")
@pytest.mark.parametrize(
    "flags",
    [case([], release=True, id="fixed"), case([*BOUNDED, "--table_dtype=fp16"], id="bounded")],
)
def test_a_chain_is_what_a_full_save_is_and_everything_takes_it(train, flags, capsys):
    train(*SMALL, *flags, "--checkpoint_dir=full", "--log_every=8")
    chained = [
        *SMALL,
        *flags,
        "--checkpoint_dir=ck",
        "--save_steps=3",
        "--full_every=4",
        "--resume",
    ]
    train(*chained, "--stop_at_iter=7", "--keep_checkpoints=1")
    assert parents_in("ck") == {3: None, 6: 3, 7: 6}
    train(*chained, "--keep_checkpoints=3")
    assert parents_in("ck") == {9: None, 12: 9, 15: 12, 18: 15, 21: None, 24: 21}
    assert data.tool("fold", "ck", "--output=folded") == 0
    assert parents_in("folded") == {24: None}
    for name in ("ck", "folded"):
        checkpoints.assert_identical(checkpoints.newest(name), checkpoints.newest("full"))

    for name in ("full", "ck"):
        scoring = ["--data_filename=data.file", "--kernels=portable", f"--output={name}.csv"]
        assert (
            data.tool("predict", name, *scoring)
            == data.tool("export-table", name, f"--output={name}.npz")
            == 0
        )
    assert Path("ck.csv").read_text() == Path("full.csv").read_text()
    assert sorted(np.load("ck.npz")["keys"]) == sorted(np.load("full.npz")["keys"])
    portable = [*SMALL, "--init_from=ck", "--kernels=portable", "--steps=0"]
    unbounded = ["--admit_after=none", "--expire_after=none", "--table_capacity=none"]
    if flags:
        with pytest.raises(DenseDemoError, match=f"{' '.join(unbounded)} --table_dtype=fp32"):
            train(*portable)
        portable += [*unbounded, "--table_dtype=fp32"]
    train(*portable, "--checkpoint_dir=plain")
    plain, full = (checkpoints.contents(checkpoints.newest(name)) for name in ("plain", "full"))
    for name in ("embedding/keys", "embedding/values"):
        np.testing.assert_array_equal(plain[name], full[name])

    capsys.readouterr()
    assert data.tool("inspect", "ck") == 0
    said = capsys.readouterr().out
    assert "delta of   step-000000021" in said and f"{len(full['embedding/keys'])} rows" in said
    if flags:
        lines = list(map(json.loads, Path("full/metrics.jsonl").read_text().splitlines()))
        admitted, expired, evicted = (
            sum(x[f"rows_{n}"]["embedding"] for x in lines)
            for n in ("admitted", "expired", "evicted")
        )
        assert admitted - expired - evicted == len(full["embedding/keys"]) and expired and evicted
        assert f"{admitted} admitted, {expired} expired, {evicted} evicted" in said
        assert 1 > lines[0]["miss_rate"]["embedding"] > lines[1]["miss_rate"]["embedding"] > 0


@pytest.mark.slow
@pytest.mark.usefixtures("sparse_data")
def test_a_damaged_link_falls_back_to_the_last_whole_state(train, capsys, refused):
    flags = [*SMALL, *BOUNDED, "--save_steps=4", "--full_every=9", "--resume"]
    train(*flags, "--checkpoint_dir=whole")
    shutil.copytree("whole", "ck")
    shutil.copytree("whole/step-000000024", "alone")
    assert "is a delta, and needs step-000000020 beside it" in refused("inspect", "alone")
    data.flip_bit("ck/step-000000012/rows-00000.bin", 20)
    assert "step-000000012/rows-00000.bin fails its checksum" in refused("inspect", "ck")
    assert train(*flags, "--checkpoint_dir=ck")["first_step"] == 8
    assert "FALLING BACK" in capsys.readouterr().err
    checkpoints.assert_identical(checkpoints.newest("ck"), checkpoints.newest("whole"))
    shutil.copytree(
        "ck/step-000000024", "whole/step-000000025"
    )  # its parent's name, and other contents
    assert "is a delta of another step-000000020" in refused("inspect", "whole")


class Learner:
    def __init__(self, rule="adagrad", **options):
        import keras

        given, self.table = keras.Input((), dtype="int64"), densedemo.Table("t", 3, **options)
        self.model = keras.Model(
            given, keras.layers.Dense(1)(densedemo.Embedding(self.table)(given))
        )
        self.optimizer = densedemo.Optimizer(rule, 0.1)
        self.trainer = densedemo.Trainer(self.model, self.optimizer, "mse")

    def learn(self, *keys):
        self.trainer.train_step(np.array(keys), np.ones((len(keys), 1), "f"))

    def save(self, folder="ck", **options):
        return densedemo.save(folder, self.model, self.optimizer, **options)


def rows_in(path):
    return sum(piece["rows"] for piece in checkpoints.manifest_of(path)["parts"][0])


@ON_CORES
def test_a_delta_has_the_changed_rows_unless_something_else_has_changed(engine, here):
    learner = Learner()
    learner.learn(*range(100))

    def after_a_step(change=lambda: None):
        change()
        learner.learn(3, 4, 3)
        path = learner.save(full_every=99)
        checkpoints.assert_identical(path, learner.save("full", keep=1))
        return rows_in(path)

    assert [after_a_step(), after_a_step()] == [100, 2]
    assert rows_in(learner.save(full_every=99, metrics={"auc": 1})) == 2  # the same step once more
    assert after_a_step() == 2
    np.savez("v.npz", keys=[50], values=np.ones((1, 3)))
    assert after_a_step(lambda: densedemo.load_table(learner.table, "v.npz")) == 100
    assert after_a_step(lambda: shutil.rmtree(checkpoints.newest("ck"))) == 100
    assert after_a_step(lambda: densedemo.restore("ck", learner.model, learner.optimizer)) == 100
    exact = Learner("adam")
    for key in range(2):
        exact.learn(key)
        assert rows_in(exact.save("adam", full_every=99, background=True)) == key + 1


@ON_CORES
def test_a_background_save_holds_its_step_and_training_waits_for_a_slow_one(
    engine, here, monkeypatch
):
    learner, go, write = Learner(capacity=300, cut_every=1), threading.Event(), parts.write_parts
    learner.learn(*range(300))
    expected = learner.save("waited")
    monkeypatch.setattr(parts, "write_parts", lambda *given: go.wait(60) and write(*given))
    path = learner.save(background=True)
    learner.learn(1, 2, *range(300, 400))  # it evicts rows that are yet to be saved
    learner.learn(*range(100, 300))  # and now the copies are past their share
    assert not path.exists()
    threading.Timer(0.5, go.set).start()
    learner.learn(7)
    assert go.is_set()
    densedemo.wait_for_save()
    checkpoints.assert_identical(path, expected)


@on_native_kernels
def test_a_failed_background_write_is_raised_at_the_next_step(engine, here, monkeypatch):
    learner = Learner()
    learner.learn(1, 2)
    learner.save(full_every=9)
    learner.learn(2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(parts, "part_name", lambda rank: "no/such/folder")
        learner.save(full_every=9, background=True)
        assert current().pending_save._writing.exception(timeout=60)
    with pytest.raises(DenseDemoError, match="No such file"):
        learner.learn(4)
    assert int(learner.optimizer.iterations) == 2 and not any(Path("ck").glob(".unfinished*"))
    learner.learn(4)
    checkpoints.assert_identical(learner.save(full_every=9), learner.save("full"))
    assert parents_in("ck") == {1: None, 3: 1}


@pytest.mark.slow
def test_the_golden_chain_resumes_and_version_1_arrives_admitted(train, here):
    golden = ROOT / "tests/golden"
    shutil.copytree(golden / "v2/chain", "ck")
    flags = checkpoints.manifest_of(checkpoints.newest("ck"))["notes"]["run"]["flags"]
    assert parents_in("ck") == {2: None, 3: 2} and flags["table_dtype"] == [["*", "bf16"]]
    model = [
        "--model=dlrm",
        "--bottom_mlp=2",
        "--top_mlp=3,1",
        "--global_batch_size=4",
        "--steps=6",
    ]
    model += ["--learning_rate=0.05", f"--data_filename={golden}/v1/data.file"]
    bounded = [
        "--admit_after=2",
        "--table_capacity=2",
        "--cut_every=1",
        "--max_waiting=9",
        "--table_dtype=bf16",
    ]
    straight = train(*model, *bounded)["losses"]
    assert train(*model, *bounded, "--checkpoint_dir=ck", "--resume")["losses"] == pytest.approx(
        straight[3:], 1e-3
    )

    train(
        *model, "--admit_after=3", f"--init_from={golden}/v1", "--steps=0", "--checkpoint_dir=new"
    )
    old, new = (
        checkpoints.contents(checkpoints.newest(folder)) for folder in (golden / "v1", "new")
    )
    assert all(np.array_equal(new[name], old[name]) for name in old if name.endswith("/values"))
    assert {
        tuple(row) for name in new if name.endswith("/marks") for row in new[name].tolist()
    } == {(1, 3)}


@on_native_kernels
def test_a_second_full_checkpoint_outlives_a_long_chain(engine, here):
    learner = Learner()
    for key in range(9):
        learner.learn(key)
        learner.save(full_every=5, keep=3)
    assert parents_in("ck") == {1: None, 6: None, 7: 6, 8: 7, 9: 8}


@on_native_kernels
def test_options_that_a_restore_drops_or_cannot_meet_are_named(engine, here):
    learner = Learner(capacity=5, admit_after=2)
    learner.learn(1)
    np.savez("large.npz", keys=[7], values=np.full((1, 3), 1e5, "f"))
    densedemo.load_table(learner.table, "large.npz")
    learner.save()
    later = Learner(admit_after=3)
    later.learn(1)
    with pytest.raises(DenseDemoError, match=r"'t' has capacity=5 in ck.*drop_limits=True"):
        densedemo.restore("ck", later.model, later.optimizer)
    assert densedemo.restore("ck", later.model, None).step == 1
    assert densedemo.restore("ck", later.model, later.optimizer, drop_limits=True).step == 1
    narrow = Learner(dtype="fp16")
    for load in (
        lambda: densedemo.load_table(narrow.table, "large.npz"),
        lambda: densedemo.restore("ck", narrow.model, None),
    ):
        with pytest.raises(DenseDemoError, match="values up to 100000, too large for float16"):
            load()


@on_native_kernels
@pytest.mark.parametrize("evict", [case("lru", release=True), "lfu"])
def test_a_long_chain_is_read_in_few_pieces_of_bounded_size(engine, here, monkeypatch, evict):
    """It has more cuts than a count has bits. Rare keys keep rows that were saved long before."""
    learner = Learner(capacity=150, evict=evict, cut_every=1, expire_after=38)
    random = np.random.default_rng(0)
    learner.learn(*range(150))
    for _ in range(45):
        learner.save(full_every=99)
        learner.learn(*random.integers(0, 3, 3), *random.integers(0, 900, 4))
    path, full = learner.save(full_every=99), checkpoints.contents(learner.save("full"))
    chain = reader.Checkpoint.open(path)
    assert len(chain.parents) == 45 and len(list(chain.pieces())) <= 2
    for limit in (2**20, 1000):
        monkeypatch.setattr(reader, "_JOINED_BYTES", limit)
        _, keys, matrices, stats = zip(*chain.pieces(), strict=True)
        order = np.argsort(np.concatenate(keys))
        found = {"keys": keys, "values": [each[0] for each in matrices], "marks": stats}
        for name, pieces in found.items():
            np.testing.assert_array_equal(np.concatenate(pieces)[order], full[f"t/{name}"])
    assert len(keys) > 5 and max(map(len, keys[:-1])) * chain.manifest.tables[0].row_bytes <= 1000
