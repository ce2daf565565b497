"""`convert sequences`, and the batches of its files."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from densedemo import DenseDemoError
from densedemo.data.batches.base import Peers
from densedemo.data.batches.opening import open_batches, open_evaluation
from densedemo.data.converters import by_user
from densedemo.data.format.datafile import open_data_file
from densedemo.data.schema import ITEM_IDS
from densedemo.data.texts import as_texts
from tests.support import sequences
from tests.support.data import tool


def lists_in(samples, raw_ids):
    """Each sample's `(item, time)` pairs."""
    history = samples["list_0"]
    items = as_texts(ITEM_IDS.texts_in(raw_ids).take(history.keys)).to_pylist()
    times = samples["times"].keys.tolist() if "times" in samples else [None] * len(items)
    pairs = iter(zip(items, times, strict=True))
    return [[next(pairs) for _ in range(length)] for length in history.lengths]


def stored(path):
    file = open_data_file(path)
    samples = file.read(slice(0, file.samples), with_ids=True)
    return dict(
        zip(as_texts(samples["ids"]).to_pylist(), lists_in(samples, file.raw_ids()), strict=True)
    )


@pytest.mark.parametrize("in_memory", [2**20, 16])
def test_each_user_gets_all_their_items_in_order(here, monkeypatch, capsys, in_memory):
    monkeypatch.setattr(by_user, "_SORTED_AT_ONCE", in_memory)
    sequences.write(here)
    expected = sequences.by_user()
    assert stored("sequences.file") == expected
    repeats = sum(each[-1][0] in dict(each[:-1]) for each in expected.values())
    assert f"For {repeats} users the last item is one that they have had" in capsys.readouterr().err


def test_many_parts_in_any_format_give_the_same_file(here):
    sequences.write(here)
    (here / "lake").mkdir()
    rows = sequences.events()
    for part, start in enumerate(range(0, len(rows), 9)):
        user, item, time = zip(*rows[start : start + 9], strict=True)
        columns = {"ts": pa.array(time, pa.timestamp("s")), "product_id": item, "visitor": user}
        pq.write_table(pa.table(columns), f"lake/part-{part}.parquet")
    assert tool("convert", "sequences", "lake", "--output=lake.file", "--max_length=6") == 0
    assert (here / "lake.file").read_bytes() == (here / "sequences.file").read_bytes()


def test_without_times_the_rows_give_the_order(here):
    sequences.write(here, "--time=none")
    expected = {}
    for user, item, _ in sequences.events():
        expected.setdefault(user, []).append((item, None))
    assert stored("sequences.file") == expected


@pytest.mark.parametrize("held_out", [1, 2])
@pytest.mark.parametrize("processes", [1, 3])
def test_an_epoch_has_each_users_newest_items_before_the_held_out_ones(here, held_out, processes):
    sequences.write(here, *["--validation"] * (held_out - 1))
    wanted = [
        each[:-held_out][-sequences.MAX_LENGTH - 1 :] for each in sequences.by_user().values()
    ]
    wanted = [each for each in wanted if len(each) > 1]

    def epoch(number, count):
        parts = (
            open_batches(["sequences.file"], None, Peers(i, count), len(wanted))
            for i in range(count)
        )
        return [
            each for part in parts for each in lists_in(part.train_batch(number, 0), part.raw_ids)
        ]

    assert sorted(epoch(0, processes)) == sorted(wanted)
    assert epoch(1, processes) == epoch(1, 1) != epoch(0, 1)


def test_evaluation_has_the_whole_history_before_its_item(here):
    sequences.write(here, "--validation")
    of_runs = [open_batches(["sequences.file"], None, Peers(i, 3)) for i in range(3)]
    of_test = [open_evaluation(["sequences.file"], "it", Peers())]
    for from_end, parts in ((2, of_runs), (1, of_test)):
        found, ids = Counter(), parts[0].raw_ids
        for samples in (each for part in parts for each in part.eval_batches(5)):
            labels = as_texts(ITEM_IDS.texts_in(ids).take(samples["labels"][:, 0])).to_pylist()
            found.update(zip(map(tuple, lists_in(samples, ids)), labels, strict=True))
        long_enough = (each for each in sequences.by_user().values() if len(each) > from_end)
        assert found == Counter(
            (tuple(each[:-from_end]), each[-from_end][0]) for each in long_enough
        )
        assert found.total() == parts[0].eval_samples


def test_the_first_of_each_number_is_kept_however_the_rows_come():
    numbers = np.random.default_rng(0).integers(0, 300, 2000)
    kept = by_user.FirstOfEach("number", summed="count")
    for rows in np.array_split(np.arange(len(numbers)), 57):
        kept.add({"number": numbers[rows], "row": rows, "count": np.ones(len(rows), int)})
    expected = np.unique(numbers, return_index=True, return_counts=True)
    np.testing.assert_array_equal(list(kept.result().values()), expected)


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("user,item\na,x\nb,y\n", "no user has two events"),
        ("user,item\na,x\na,\na,y\n", "the id of the item"),
        ("user,item,time\na,x,1\na,y,soon\n", "a time"),
    ],
)
def test_a_log_that_gives_no_sequences_is_refused(here, capsys, text, phrase):
    (here / "log.csv").write_text(text)
    assert tool("convert", "sequences", "log.csv", "--output=s.file") == 1
    assert phrase in capsys.readouterr().err
    assert [path.name for path in here.iterdir()] == ["log.csv"]


def test_what_sequences_cannot_do_is_refused(here, refused):
    sequences.write(here)
    assert "shuffles among all workers" in refused("split-data", "--filename=sequences.file")
    with pytest.raises(DenseDemoError, match="its own held-out part"):
        open_batches(["sequences.file"], None, Peers(), eval_fraction=0.1)
    with pytest.raises(DenseDemoError, match="not for validation"):
        open_batches(["sequences.file"], None, Peers(), held_out="validation")
