"""Vectors, crosses, the weights of lists, unknown labels and booleans, as they are converted."""

import hashlib
import itertools
import math
import struct
from pathlib import Path

import farmhash
import numpy as np
import pytest

from densedemo.data.converters import crosses
from densedemo.data.format.datafile import open_data_file
from tests.support import data, lake
from tests.support.lake import columns, key

pytestmark = pytest.mark.usefixtures("here")
CONVERT = ["convert", "table", "log", "--output=x"]


def crossed(name, *keys):
    """As docs/features.md defines it."""
    seed = hashlib.sha256(f"{name}:".encode()).digest()[:8]
    hashed = farmhash.Fingerprint64(seed + struct.pack(f"<{len(keys)}q", *keys))
    return int(np.uint64(hashed).view(np.int64))


@pytest.mark.parametrize("buckets", [None, 1000])
def test_a_cross_has_a_key_for_each_combination(monkeypatch, buckets):
    monkeypatch.setattr(crosses, "_KEYS_AT_ONCE", 7)
    rows = lake.rows()
    flags = ["--multi_valued=tags,seen", "--max_length=seen=2", "--edges=price=5,10"]
    flags += [
        "--cross=user,price",
        "--cross=tags,user,seen",
        *[f"--buckets_per_slot={buckets}"] * bool(buckets),
    ]
    found = columns(lake.write("log", rows), *flags)
    assert list(found) == ["price", "user_x_price", "seen", "tags", "tags_x_user_x_seen"]

    def fold(hashed):
        return hashed % buckets if buckets else hashed

    for i, row in enumerate(rows):
        user, price = key("user", row["user"] or ""), row["price"]
        bucket = 0 if price is None else 1 + (price >= 5) + (price >= 10)
        assert found["user_x_price"][i] == fold(crossed("user_x_price", user, bucket))
        members = (
            [key("tags", t) for t in row["tags"]],
            [user],
            [key("seen", s) for s in row["seen"][-2:]],
        )
        expected = [
            fold(crossed("tags_x_user_x_seen", *keys)) for keys in itertools.product(*members)
        ]
        assert found["tags_x_user_x_seen"][i] == expected


def test_weights_stay_with_their_items():
    Path("log").write_text("a,w\nx||y|0|z,1|2|3|4|5\n\"['p', 'q']\",\"[0.5, 1e-2]\"\n,\n")
    found = columns(
        "log", "--multi_valued=a", "--list_weights=a=w", "--padding=a=0", "--max_length=a=2"
    )
    assert found["a"] == [[key("a", "y"), key("a", "z")], [key("a", "p"), key("a", "q")]]
    assert found["w"] == [[3, 5], [0.5, np.float32(0.01)]]
    found = columns(
        "log", "--multi_valued=a", "--list_weights=a=w", "--newest_first=a", "--padding=a=0"
    )
    assert found["w"][0] == [5, 3, 1]


def test_vectors_and_booleans_as_people_write_them():
    cells = [
        '"[0.5, -1, 2]",true',
        "[ 0.5 -1.   2. ],False",
        "0.5|-1|2,yes",
        '"{0.5,-1,2}",',
        ",1",
        "0.5||2,0",
    ]
    Path("log").write_text("a,v,b\n" + "".join(f"1,{cell}\n" for cell in cells))
    found = columns("log", "--categorical=a", "--vector=v", "--numeric=b")
    assert found["v"] == [[0.5, -1, 2]] * 4 + [[0, 0, 0], [0.5, 0, 2]] and found["b"] == [
        1,
        0,
        1,
        0,
        1,
        0,
    ]


def test_a_blank_label_is_unknown_where_there_are_several(capsys, refused):
    lake.write("log", {"a": [1, 2, 3, None], "y": [0, 1, None, None], "t": [None, 2.5, None, None]})
    found = columns("log", "--categorical=a", "--label=y", "--real_label=t")
    np.testing.assert_array_equal(
        [found["y"], found["t"]], [[0, 1, math.nan], [math.nan, 2.5, math.nan]]
    )
    assert "Label t is unknown in 2 of 3 samples" in capsys.readouterr().out
    assert data.tool("inspect", "columns.file") == 0
    assert "y: mean 0.5, t: mean 2.5" in capsys.readouterr().out
    assert "'' is not a label" in refused(*CONVERT, "--categorical=a", "--label=y")
    assert "no row has any label" in refused(
        *CONVERT, "--categorical=a", "--label=y", "--real_label=t", "--where=a==3"
    )


def test_only_a_file_that_needs_it_has_version_3():
    lake.write("log", lake.rows())
    for version, flags in [
        (2, ["--label=click,member", "--numeric=price"]),
        (3, ["--label=click,buy"]),
        (3, ["--vector=picture"]),
        (3, ["--cross=user,item"]),
        (3, ["--multi_valued=tags", "--list_weights=tags=scores"]),
    ]:
        columns("log", "--categorical=user", *flags)
        assert open_data_file("columns.file").header.version == version


def test_shards_keep_all_columns():
    lake.converted(lake.write("log", lake.rows()))
    assert (
        data.tool("split-data", "--filename=out.file", "--split_num=2", "--save_prefix=part") == 0
    )
    whole, last = data.read("out.file"), data.read("part1.file")
    assert (
        last["weights_2"].keys.tolist() == whole["weights_2"].take(np.arange(30, 60)).keys.tolist()
    )
    np.testing.assert_array_equal(last["labels"], whole["labels"][30:])


@pytest.mark.parametrize(
    ("table", "flags", "phrase"),
    [
        (
            {"v": [[1.0, 2], [1, 2], [1]]},
            ["--vector=v"],
            "row 3, column 2 (v): '1' is not a vector of 2",
        ),
        ({"v": [[1.0], [math.inf], [1]]}, ["--vector=v"], "a list of finite numbers"),
        ({"v": ["1|2", "1|b", ""]}, ["--vector=v"], "a list of finite numbers"),
        ({"v": ["", "", ""]}, ["--vector=v"], "its length is not known"),
        ({}, ["--vector=v"], "no column 'v' for --vector"),
        (
            {"l": [[1]] * 3, "w": [[1.0], [1, 2], []]},
            ["--multi_valued=l", "--list_weights=l=w"],
            "counts differ",
        ),
        (
            {"l": [[1]] * 3, "w": [[1.0], [-1], [1]]},
            ["--multi_valued=l", "--list_weights=l=w"],
            "0 or more",
        ),
        (
            {"l": [[1]] * 3, "w": [[1.0], [None], [1]]},
            ["--multi_valued=l", "--list_weights=l=w"],
            "0 or more",
        ),
        ({"w": [[1.0]] * 3}, ["--list_weights=a=w"], "not --multi_valued"),
        ({}, ["--cross=a,a"], "two or more different"),
        ({"n": [1.0] * 3}, ["--numeric=n", "--cross=a,n"], "Give it --edges"),
        ({"y": [1] * 3}, ["--label=y", "--cross=a,y"], "also named as a feature"),
        ({"l": [[1, 2]] * 3}, ["--cross=a,l"], "name lists with --multi_valued"),
        (
            {"l": [list(range(200))] * 3, "m": [list(range(99))] * 3},
            ["--multi_valued=l,m", "--cross=l,m"],
            "16,384",
        ),
    ],
)
def test_what_cannot_be_read_is_named(refused, table, flags, phrase):
    lake.write("log", {"a": [1, 2, 3]} | table)
    assert phrase in refused(*CONVERT, "--categorical=a", *flags)
