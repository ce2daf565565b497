"""Which samples each process gets. Threads stand in for processes; test_runners has real ones."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedemo.data.batches import parts, statistics
from densedemo.data.batches.base import Peers
from densedemo.data.batches.opening import open_batches
from densedemo.data.batches.synthetic import SyntheticBatches
from densedemo.data.format.datafile import ChecksummedFile
from densedemo.data.format.writer import write_samples
from densedemo.data.samples import Bags, concatenate
from densedemo.data.schema import positional_schema
from densedemo.errors import DenseDemoError
from densedemo.hashing import permute, salt
from tests.support import data
from tests.support.data import tool


def readers(count, files=(), prefix=None, **options):
    barrier, results = threading.Barrier(count, timeout=20), [None] * count

    def open_one(index):
        def gather(function):
            try:
                results[index] = function()
            except DenseDemoError as error:
                results[index] = error
            barrier.wait()
            seen = list(results)
            barrier.wait()
            for error in (result for result in seen if isinstance(result, DenseDemoError)):
                raise error
            return seen

        mine = prefix[index] if isinstance(prefix, list) else prefix
        return open_batches(files, mine, Peers(index, count, gather), **options)

    with ThreadPoolExecutor(count) as threads:
        return list(threads.map(open_one, range(count)))


def epoch_of(processes, epoch=0):
    return [
        [int(key) for p in processes for key in p.train_batch(epoch, step)["keys"].ravel()]
        for step in range(processes[0].steps_per_epoch)
    ]


def evaluated(processes, batch_size):
    return sorted(
        int(k) for p in processes for b in p.eval_batches(batch_size) for k in b["keys"].ravel()
    )


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 6, 7])
def test_files_of_any_size_are_read_in_turn(here, workers):
    for day, first, count in [(1, 0, 7), (2, 7, 1), (3, 8, 0), (10, 8, 13)]:
        data.write_numbered(f"day_{day}.file", first, count)
    processes = readers(workers, ["day_*.file"], batch_size=6)
    assert epoch_of(processes) == np.arange(18).reshape(3, 6).tolist()
    assert processes[0].dropped == 3


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 5, 6, 7, 13])
@pytest.mark.parametrize("how", [{"prefix": "data_"}, {"files": ["data_2.file,data_[01].file"]}])
def test_shards_are_interleaved_on_any_worker_count(here, workers, how):
    data.write_numbered("data.file", 0, 38)  # shards of 13, 13 and 12
    tool("split-data", "--split_num=3")
    processes = readers(workers, **how, batch_size=12, eval_fraction=0.25)
    assert epoch_of(processes) == [
        [0, 1, 2, 3, 13, 14, 15, 16, 26, 27, 28, 29],
        [4, 5, 6, 7, 17, 18, 19, 20, 30, 31, 32, 33],
    ]
    assert evaluated(processes, 5) == [10, 11, 12, 23, 24, 25, 35, 36, 37]
    assert (processes[0].dropped, processes[0].eval_samples) == (5, 9)


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
def test_shards_take_turns_to_fill_a_batch_that_they_do_not_divide(here, workers):
    data.write_numbered("data.file", 0, 14)  # shards from 0, 5 and 10
    tool("split-data", "--split_num=3")
    processes = readers(workers, prefix="data_", batch_size=4)
    assert epoch_of(processes) == [[0, 1, 5, 10], [2, 6, 7, 11], [3, 8, 12, 13]]
    assert processes[0].dropped == 2


@pytest.mark.parametrize("shards", [1, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 5, 16])
def test_any_batch_on_any_shards_and_workers_is_one_workers_batch(here, shards, batch_size):
    data.write_numbered("data.file", 0, 83)
    tool("split-data", f"--split_num={shards}")
    options = {"prefix": "data_", "batch_size": batch_size, "shuffle": True}
    expected = epoch_of(readers(1, **options))
    assert np.shape(expected) == (83 // batch_size, batch_size)
    assert len(np.unique(expected)) == np.size(expected)
    for workers in (2, 7, 8):
        processes = readers(workers, **options)
        assert epoch_of(processes) == expected
        sizes = [len(process.train_batch(0, 1)["keys"]) for process in processes]
        assert max(sizes) - min(sizes) <= (1 if shards in (1, workers) else 2)


@pytest.mark.parametrize("workers", [2, 7])
def test_synthetic_batches_are_the_same_on_any_worker_count(workers):
    schema = positional_schema(1, 1).with_ranges([(0, 1000)])
    one, many = (
        [SyntheticBatches(schema, 5, Peers(index, count), seed=0) for index in range(count)]
        for count in (1, workers)
    )
    assert epoch_of(many) == epoch_of(one)
    assert np.shape(epoch_of(one)) == (100, 5)


def test_each_worker_needs_only_its_own_shard(here):
    data.write_numbered("data.file", 0, 8)
    tool("split-data")
    for host in (0, 1):
        os.renames(f"data_{host}.file", f"host{host}/data_{host}.file")
    processes = readers(2, prefix=["host0/data_", "host1/data_"], batch_size=4)
    assert epoch_of(processes) == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_the_tutorials_pickled_shards_are_interleaved(here):
    for shard, keys in enumerate([np.arange(4), np.arange(4, 9)]):
        data.write_pickle(f"data_{shard}.file", keys.reshape(-1, 1, 1), keys % 2)
    assert epoch_of(readers(2, prefix="data_", batch_size=4)) == [[0, 1, 4, 5], [2, 3, 6, 7]]


@pytest.mark.parametrize("workers", [1, 4])
def test_evaluation_sees_every_sample_once(here, workers):
    for name, first, count in [("a", 0, 10), ("b", 10, 20), ("c", 30, 3)]:
        data.write_numbered(name, first, count)
    held_out = readers(workers, ["a", "b"], batch_size=4, eval_fraction=0.2)
    assert evaluated(held_out, 3) == [8, 9, 26, 27, 28, 29]
    assert sum(epoch_of(held_out), []) == [*range(8), *range(10, 26)]  # noqa: RUF017
    assert evaluated(readers(workers, ["a"], batch_size=4, eval_files=["c"]), 8) == [30, 31, 32]


def test_shuffling_depends_on_seed_and_epoch_alone(here):
    data.write_numbered("a", 0, 60)
    one, three, reseeded = (
        readers(workers, ["a"], batch_size=6, shuffle=True, seed=seed, eval_fraction=0.2)
        for workers, seed in [(1, 1), (3, 1), (1, 2)]
    )
    assert epoch_of(one) == epoch_of(three)
    assert epoch_of(one) not in (epoch_of(one, 1), epoch_of(reseeded))
    assert sorted(np.ravel(epoch_of(one, 1))) == list(range(48))


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, stream):
    places = permute(np.arange(size), size, stream)
    assert sorted(places) == list(range(size))
    assert (permute(np.arange(size), np.full(size, size), stream) == places).all()  # without tables


@pytest.mark.parametrize(("workers", "batch_size"), [(2, 4), (3, 2), (4, 20)])
def test_a_long_list_of_files_holds_few_open(here, workers, batch_size):
    for day in range(200):
        data.write_numbered(f"{day}.file", 3 * day, 3)
    before = len(os.listdir("/proc/self/fd"))
    processes = readers(workers, ["*.file"], batch_size=batch_size)
    assert np.ravel(epoch_of(processes)).tolist() == list(range(600))
    assert len(os.listdir("/proc/self/fd")) < before + 10


def write_ragged(path, count):
    """Sample i has the key i, the number i / 2, and a list of i % 4 times -i."""
    numbers = np.arange(count)
    samples = {
        "keys": numbers.reshape(-1, 1, 1),
        "floats": numbers[:, None] / 2,
        "labels": numbers % 2,
        "list_0": Bags(np.repeat(-numbers, numbers % 4), numbers % 4),
    }
    write_samples(Path(path), positional_schema(1, 1, lists=1, floats=1), [samples])


@pytest.mark.parametrize(("workers", "batch_size"), [(1, 7), (1, 100), (2, 64), (3, 5), (3, 90)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_many_shards_give_the_batches_that_their_turns_define(
    here, monkeypatch, workers, batch_size, shuffle
):
    monkeypatch.setattr(parts, "_WINDOW_ROWS_OF_A_SHARD", 9)
    monkeypatch.setattr(parts, "_PERMUTED_ALONE", 5)
    write_ragged("data.file", 1000)
    tool("split-data", "--split_num=31")
    options = {"batch_size": batch_size, "shuffle": shuffle, "seed": 5, "eval_fraction": 0.1}
    processes = readers(workers, prefix="data_", **options)
    shards = [each[: len(each) - 3] for each in np.array_split(np.arange(1000), 31)]
    steps = processes[0].steps_per_epoch

    def order(epoch, i):
        size = len(shards[i])
        places = permute(np.arange(size), size, salt(5, epoch, i, "shuffle"))
        return shards[i][places] if shuffle else shards[i]

    orders = [[order(epoch, i) for i in range(31)] for epoch in (0, 1)]
    for epoch, step in [*product((0, 1), range(steps)), (0, 4), (1, 4), (1, 2)]:
        turns = sorted(range(step * batch_size, (step + 1) * batch_size), key=lambda t: t % 31)
        expected = np.array([orders[epoch][turn % 31][turn // 31] for turn in turns])
        got = concatenate([process.train_batch(epoch, step) for process in processes])
        assert got["keys"].ravel().tolist() == expected.tolist()
        assert got["floats"].ravel().tolist() == (expected / 2).tolist()
        assert got["list_0"].lengths.tolist() == (expected % 4).tolist()
        assert got["list_0"].keys.tolist() == np.repeat(-expected, expected % 4).tolist()


@pytest.mark.parametrize("shuffle", [False, True])
def test_many_shards_are_seldom_read_and_stay_closed(here, monkeypatch, shuffle):
    data.write_numbered("data.file", 0, 40_000)
    tool("split-data", "--split_num=100")
    reads, read = [], ChecksummedFile.read
    monkeypatch.setattr(ChecksummedFile, "read", lambda *given: reads.append(1) or read(*given))
    before = len(os.listdir("/proc/self/fd"))
    (batches,) = readers(1, prefix="data_", batch_size=100, shuffle=shuffle)
    batches.train_batch(0, 77)
    assert len(reads) == 100
    assert sorted(np.ravel(epoch_of([batches]))) == list(range(40_000))
    assert len(reads) <= 500  # a read of each shard for each step would make 40,000
    assert len(os.listdir("/proc/self/fd")) < before + 10


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
def test_numbers_are_standardised_by_all_training_rows(here, monkeypatch, workers):
    monkeypatch.setattr(statistics, "_VALUES_AT_ONCE", 40)
    monkeypatch.setattr(statistics, "_SEGMENTS", 20)
    random, rows = np.random.default_rng(0), np.arange(1000)
    columns = {
        "late": np.where(rows % 500 < 350, 0, random.lognormal(10, 1, 1000)),
        "offset": 1e7 + random.integers(0, 3, 1000),
        "same": np.full(1000, -0.1e3),
        "zero": np.where(rows % 500 < 450, 0, 9),  # but in the rows that are held out
    }
    for name, half in (("a", rows < 500), ("b", rows >= 500)):
        cells = zip(*(np.float32(c[half]).tolist() for c in columns.values()), strict=True)
        lines = [f"y,id,{','.join(columns)}", *(f"1,u,{','.join(map(str, c))}" for c in cells)]
        Path("log.csv").write_text("\n".join(lines))
        flags = ["--by_name", "--label=y", "--categorical=id", "--numeric", *columns]
        assert tool("convert", "table", "log.csv", *flags, f"--output={name}") == 0
    tool("split-data", "--filename=a", "--split_num=5")
    for how, trained in (
        ({"files": ["a", "b"]}, rows % 500 < 450),
        ({"prefix": "data_"}, (rows < 500) & (rows % 100 < 90)),
    ):
        (alone,), several = (readers(n, **how, eval_fraction=0.1) for n in (1, workers))
        assert [each.statistics for each in several] == [alone.statistics] * workers
        for name, column in columns.items():
            values = np.float32(column)[trained].astype(float)
            scale = values.std() or max(abs(values.mean()), 1)
            assert alone.statistics[name] == pytest.approx([values.mean(), scale], rel=1e-8)


def test_data_that_does_not_fit_is_refused(here):
    data.write_numbered("data.file", 0, 12)
    data.write_numbered("other.file", 50, 12)
    data.write("wide.file", np.zeros((4, 2, 1)), [0] * 4)
    for prefix in ("last_", "mixed_"):
        tool("split-data", "--split_num=3", f"--save_prefix={prefix}")
    tool("split-data", "--split_num=3", "--filename=other.file", "--save_prefix=other_")
    os.remove("last_2.file")
    os.replace("other_1.file", "mixed_1.file")
    cases = [
        ({"prefix": "last_", "batch_size": 6}, "last_2.file is missing"),
        ({"prefix": "mixed_", "batch_size": 6}, "mixed_1.file is not shard 1 of the set"),
        ({"prefix": "data.file", "batch_size": 6}, "without --data_splited"),
        ({"files": ["data.file"], "batch_size": 0}, "whole number above 0, not 0"),
        ({"files": ["data.file"], "batch_size": 2.5}, "whole number above 0, not 2.5"),
        ({"files": ["data.file"], "batch_size": 14}, "12 samples to train on, too few"),
        ({"files": ["data.file", "wide.file"], "batch_size": 2}, "must have the same columns"),
        ({"files": ["day_*"], "batch_size": 2}, "no file matches"),
        (
            {"files": ["data.file"], "batch_size": 2, "eval_fraction": 0.001},
            "no sample to evaluate",
        ),
    ]
    for options, phrase in cases:
        with pytest.raises(DenseDemoError, match=phrase):
            readers(2, **options)[0].check_trainable()


@pytest.fixture
def seen_items(here):
    """Writes `ratings.file`, and gives each user's items in the order of time."""
    random = np.random.default_rng(0)
    seen = [random.permutation(30)[: random.integers(2, 12)].tolist() for _ in range(20)]
    rows = [f"{u},{i},5,{1000 + t}" for u, items in enumerate(seen) for t, i in enumerate(items)]
    # Every item occurs, so ids are kept as they are.
    assert {item for items in seen for item in items} == set(range(30))
    (here / "ratings.csv").write_text("\n".join(random.permutation(rows)))
    tool("convert", "movielens", "ratings.csv", "--output=ratings.file")
    return seen


def triples(batches):
    return [
        (*k[:, 0].tolist(), int(y))
        for b in batches
        for k, y in zip(b["keys"], b["labels"], strict=True)
    ]


def test_each_epoch_has_every_positive_and_four_fresh_negatives(seen_items):
    one, *others = (readers(workers, ["ratings.file"], batch_size=5) for workers in (1, 3, 5, 7))

    def epoch(processes, number):
        return triples(
            p.train_batch(number, s) for s in range(one[0].steps_per_epoch) for p in processes
        )

    first, second = epoch(one, 0), epoch(one, 1)
    assert [epoch(processes, 0) for processes in others] == [first] * 3
    assert sorted(first) != sorted(second)
    assert [t for t in first if t[2]] != [t for t in second if t[2]]
    for user, (*trained, _) in enumerate(seen_items):
        assert sorted(i for u, i, label in first if u == user and label) == sorted(trained)
        negatives = [i for u, i, label in first if u == user and not label]
        assert len(negatives) == 4 * len(trained)
        assert not set(negatives) & set(trained)
    assert {i for _, i, label in first if not label} == set(range(30))


def test_the_held_out_item_is_ranked_against_distinct_unseen_ones(seen_items):
    one, three = (readers(n, ["ratings.file"], batch_size=6, eval_negatives=19) for n in (1, 3))
    groups = np.reshape(triples(one[0].eval_batches(50)), (20, 20, 3))
    assert triples(b for p in three for b in p.eval_batches(7)) == triples(one[0].eval_batches(50))
    for user, group in enumerate(groups):
        assert group[0].tolist() == [user, seen_items[user][-1], 1]
        assert len(set(group[1:, 1]) - set(seen_items[user])) == 19


@pytest.mark.parametrize("most_seen", [3, 6])
def test_too_few_negatives_are_not_repeated(here, most_seen):
    from densedemo.training.metrics.cells import Cells
    from densedemo.training.metrics.ranking import RankingMetrics
    from tests.training.analysis.test_intervals import Alone

    counts = [most_seen, *[3] * 11]
    rows = [f"{u},{(u + i) % 12},4,{1000 + i}" for u in range(12) for i in range(counts[u])]
    Path("ratings.csv").write_text("\n".join(rows))
    tool("convert", "movielens", "ratings.csv", "--output=ratings.file")
    (batches,) = readers(1, ["ratings.file"], batch_size=5)
    (batch,) = batches.eval_batches(1000)
    assert batches.eval_group == 10 and f"as few as {13 - most_seen} candidates" in batches.notes[0]
    items, weights = batch["keys"][:, 1, 0].reshape(12, 10), batch.get("weights")
    counted = np.ones(items.shape, bool) if weights is None else weights.reshape(12, 10) > 0
    for user, count in enumerate(counts):
        assert sorted(items[user, counted[user]]) == sorted((user + np.arange(count - 1, 12)) % 12)

    metrics, all_tied = RankingMetrics(batches.eval_group), np.zeros(120)
    metrics.update(batch["labels"], all_tied, weights)
    found = metrics.estimates(Cells(Alone(), 12))
    ndcg = np.mean(1 / np.log2(14 - np.array(counts)))
    assert {name: estimate.values[0] for name, estimate in found.items()} == {
        "hr_at_10": 1,
        "ndcg_at_10": pytest.approx(ndcg),
    }
