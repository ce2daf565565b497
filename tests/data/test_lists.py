"""Lists keep their items and their places: padding, gaps, and histories that must meet candidates."""

from pathlib import Path

import numpy as np
import pytest

from densedemo.data.sources import columnar
from tests.data import test_named_features as named
from tests.data.test_convert import as_text, converted, save
from tests.data.test_keys import key, parquet
from tests.support.data import tool

pytestmark = pytest.mark.usefixtures("here")
HISTORY = ["--label=y", "--categorical=item", "--multi_valued=seen", "--share=item,seen"]
PAIRED = [*HISTORY, "--categorical=kind", "--multi_valued=kinds", "--share=kind,kinds"]


def log(copies=1, **columns):
    rows = len(columns["seen"])
    columns = {"y": [1] * rows, "item": [1] * rows, "kind": ["a"] * rows} | columns
    return save(parquet(**{name: cells * copies for name, cells in columns.items()}))


def stored(source, *flags, name="seen", table="item"):
    ids = {named.key(table, each): each for each in [*range(-1, 100), *"abc"]}
    return [[ids[k] for k in keys] for keys in named.converted(*flags, source=source)[name]]


@pytest.mark.parametrize("filler", [0, -1, 99])
@pytest.mark.parametrize("on_the_left", [False, True])
def test_padding_is_refused_until_declared_and_goes_before_the_cut(refused, filler, on_the_left):
    lists = [[1, 2, 3], [2], [], [1, 2], [4, 3, 2, 1, 5]]
    fill = [[filler] * (5 - len(each)) for each in lists]
    padded = [f + e if on_the_left else e + f for f, e in zip(fill, lists, strict=True)]
    source, flags = log(5, seen=padded), [*HISTORY, "--max_length=seen=2"]
    assert f"--padding seen={filler} " in refused("convert", "table", source, *flags, "--output=x")
    assert stored(source, *flags, f"--padding=seen={filler}") == [each[-2:] for each in lists] * 5
    assert stored(source, *flags, "--padding=seen=none") == [each[-2:] for each in padded] * 5


def test_padding_in_the_features_file_in_text_and_by_place(refused):
    content = 'y,item,seen\n1,1,"[1.0, 0.0, 0.0]"\n0,2,2|1|0\n'
    Path("f.toml").write_text("padding = { Seen = 0 }")
    assert stored(save(content), *HISTORY, "--features=f.toml") == [[1], [2, 1]]
    assert "--padding seen=0" in refused("convert", "table", "input", *HISTORY[:3], "--output=x")
    got = converted("table", content, *HISTORY[:3], "--padding=3=0.0")
    assert got["list_0"] == [[key(1, 1)], [key(2, 1), key(1, 1)]]
    for flags in (HISTORY, HISTORY[:3]):
        message = refused("convert", "table", "input", *flags, "--padding=item=0", "--output=x")
        assert "not --multi_valued" in message


def test_padding_that_begins_after_the_first_chunk_is_seen(refused, monkeypatch):
    monkeypatch.setattr(columnar, "CHUNK_VALUES", 50)
    source = log(seen=[[1, 2, 3, 4]] * 100 + [[1, 2, 0, 0]])
    assert "--padding seen=0" in refused("convert", "table", source, *HISTORY, "--output=x")


@pytest.mark.parametrize(("shortest", "longest"), [(0, 9), (2, 2), (6, 6)])
def test_an_id_0_among_others_is_no_padding(shortest, longest):
    random = np.random.default_rng(0)
    lists = [random.integers(0, 3, n).tolist() for n in random.integers(shortest, longest + 1, 300)]
    assert stored(log(seen=lists), *HISTORY) == lists


@pytest.mark.parametrize(
    ("seen", "kinds", "flags"),
    [
        ([1, None, 3], ["a", "b", None], []),
        ([1, 2, 3], ["a", None, "c"], []),
        ("1|2|3", "a||c", ["--max_length", "seen=2", "kinds=2"]),
        ("1|NA|3", "|b|c", []),
        ([1, 2, 3], ["a", "c"], ["--max_length", "seen=2", "kinds=2"]),
        ([1, 0, 3], ["a", "b", "0"], ["--padding", "seen=0", "kinds=0"]),
    ],
)
def test_a_gap_in_one_of_two_paired_histories_is_refused(refused, seen, kinds, flags):
    whole = ("1|2", "a|b") if isinstance(seen, str) else ([1, 2], ["a", "b"])
    source = log(seen=[whole[0], whole[0], seen], kinds=[whole[1], whole[1], kinds])
    message = refused("convert", "table", source, *PAIRED, *flags, "--output=x")
    assert "kinds and seen are histories that go item by item, but in 1 of 3 rows" in message


def test_gaps_in_the_same_places_and_in_unrelated_lists_do_no_harm():
    source = log(seen=["1||3", "[ 1 22]", "1|2|"], kinds=["['a', None, 'c']", "['a' 'b']", "a|b"])
    assert stored(source, *PAIRED) == [[1, 3], [1, 22], [1, 2]]
    assert stored(source, *PAIRED, name="kinds", table="kind") == [["a", "c"], *[["a", "b"]] * 2]
    source = log(seen=[[1, None], [1, 2, 3]], kinds=[["a", "b"], ["a"]])
    assert stored(source, *PAIRED) == [[1], [1, 2, 3]]


@pytest.mark.parametrize("lists", ["1\x022\x023\tb\x02c", "1\x02\x023\ta\x02b\x02"])
def test_dins_lists_must_pair_up_before_they_are_cut(refused, lists):
    source = save(f"1\tu\t1\ta\t1\ta\n0\tu\t1\ta\t{lists}\n")
    assert "line 2, column 6" in refused("convert", "din", source, "--max_length=2", "--output=x")


@pytest.mark.parametrize(
    ("histories", "phrase"),
    [
        (["item_1|item_2", "item_2"], "none of its items, such as 'item_1', is ever a candidate"),
        (["001|002", "002"], "none of its items"),
        (["1#2", "2"], "If '#' parts the items"),
        (["1:5|2:3", "2:1"], "items such as '1:5' where a candidate is '1'"),
    ],
)
def test_a_history_that_cannot_meet_its_candidates_is_refused(refused, histories, phrase):
    rows = [[i % 2, 1 + i % 2, histories[i % 2]] for i in range(20)]
    command = ["convert", "table", save(as_text([["y", "item", "seen"], *rows])), *HISTORY]
    assert phrase in refused(*command, "--output=x")
    assert tool(*command, "--disjoint=seen", "--output=x") == 0


def test_a_late_meeting_a_few_rows_and_rows_to_score_are_not_refused(monkeypatch):
    monkeypatch.setattr(columnar, "CHUNK_VALUES", 50)
    assert len(stored(log(seen=[[2]] * 100, item=[1] * 99 + [2]), *HISTORY)) == 100
    assert len(stored(log(seen=[[2]] * 5), *HISTORY)) == 5
    assert len(stored(log(seen=[[2]] * 100), *HISTORY, "--no_labels")) == 100
