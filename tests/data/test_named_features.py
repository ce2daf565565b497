"""Named features: converting them, picking rows, and reading logs as they are."""

import gc
from pathlib import Path

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo.data.features import Feature, Hashed, Label, Number
from densedemo.data.format.datafile import open_data_file
from densedemo.data.samples import Bags
from tests.support import data, feed
from tests.support.tiers import on_native_kernels

GOLDEN = Path(__file__).parents[1] / "golden/v2/data.file"
EVERYTHING = [
    "--label=click,like",
    "--real_label=watched",
    "--categorical=video,user",
    "--multi_valued=seen,tags",
    "--share=video,seen",
    "--group=user",
    "--max_length",
    "seen=2",
    "--log=duration",
    "--edges",
    "price=1,2.5",
]


@pytest.fixture(autouse=True)
def log(here):
    feed.write(here)
    return feed.columns()


def key(table, value):
    return int(np.uint64(farmhash.Fingerprint64(f"{table}:{value}")).view(np.int64))


def by_name(path):
    samples, schema = data.read(path), open_data_file(str(path)).schema
    columns = schema.model_inputs(samples) | schema.label_columns(samples)
    return {
        name: [bag.tolist() for bag in np.split(c.keys, np.cumsum(c.lengths))[:-1]]
        if isinstance(c, Bags)
        else c.ravel().tolist()
        for name, c in columns.items()
    }


def converted(*flags, source="feed.parquet"):
    assert data.tool("convert", "table", source, *flags, "--output=out.file") == 0
    return by_name("out.file")


@pytest.mark.parametrize("stored", [False, True], ids=["converted now", "the golden file"])
def test_every_kind_of_column_is_what_the_manual_says(log, stored):
    got = by_name(GOLDEN) if stored else converted(*EVERYTHING)
    assert got["video"] == [key("video", each) for each in log["video"]]
    assert got["seen"] == [[key("video", each) for each in seen[-2:]] for seen in log["seen"]]
    assert got["tags"] == [[key("tags", each) for each in tags] for tags in log["tags"]]
    assert got["price"] == [0 if p is None else 1 + (p >= 1) + (p >= 2.5) for p in log["price"]]
    assert got["_group"] == [
        int(np.uint64(farmhash.Fingerprint64(u)).view(np.int64)) for u in log["user"]
    ]
    assert (got["click"], got["like"]) == (log["click"], log["like"])
    np.testing.assert_allclose(got["watched"], log["watched"], rtol=1e-6)
    np.testing.assert_allclose(
        got["duration"], np.sign(log["duration"]) * np.log1p(np.abs(log["duration"])), rtol=1e-6
    )


def test_a_list_that_is_written_newest_first_keeps_its_first_items(log):
    got = converted("--multi_valued=seen", "--max_length", "seen=2", "--newest_first=seen")
    assert got["seen"] == [[key("seen", each) for each in seen[:2][::-1]] for seen in log["seen"]]


@pytest.mark.parametrize("buckets", [[], ["--buckets_per_slot=5"]])
def test_other_columns_and_their_order_change_no_key(buckets):
    few = converted("--by_name", "--categorical=video", "--multi_valued=tags", *buckets)
    many = converted(
        "--label=like,click", "--categorical=user,topic,3", "--multi_valued=seen,tags", *buckets
    )
    assert few == {name: many[name] for name in few}


def test_flags_without_names_keep_their_keys_and_version_1(log):
    flags = [
        "--label=click",
        "--categorical=user,video",
        "--where=day>=2022-05-02",
        "--output=old.file",
    ]
    assert data.tool("convert", "table", "feed.parquet", *flags) == 0
    assert open_data_file("old.file").format == "densedemo version 1"
    assert data.read("old.file")["keys"][:, 1, 0].tolist() == [key(1, v) for v in log["video"][30:]]


def test_a_file_by_place_gets_names_and_key_rules_as_it_is_opened():
    flags = ["--label=click", "--categorical=User,3", "--multi_valued=tags", "--numeric=price"]
    flags += ["--buckets_per_slot=9", "--key_version=1", "--padding=tags=a", "--output=a"]
    assert data.tool("convert", "table", "feed.parquet", *flags) == 0
    schema = open_data_file("a").schema
    assert schema.features == (
        Feature("slot_0", "slot_0", False, Hashed("0:", 2, 9, 0), "user"),
        Feature("slot_1", "slot_1", False, Hashed("1:", 2, 9, 1), "3"),
        Feature("list_0", "list_0", True, Hashed("2:", 2, 9, 2), "tags", padding="a"),
    )
    assert (schema.numbers, schema.labels) == (
        (Number("float_0", column="price"),),
        (Label("label"),),
    )
    assert schema.key_ranges == ((0, 9), (9, 18), (18, 27)) and schema.key_versions == {1, 2}


def test_a_label_may_have_a_comma_in_its_name():
    Path("a.csv").write_text('"clicked, or not",id\n1,5\n0,6\n')
    assert (
        data.tool(
            "convert", "table", "a.csv", "--label=clicked, or not", "--categorical=id", "--output=a"
        )
        == 0
    )
    assert data.read("a")["labels"].tolist() == [1, 0]


def test_a_toml_file_is_the_flags_in_any_of_their_forms():
    Path("f.toml").write_text(
        '\ufefflabel = "click, like"\r\nreal_label = ["watched"]\ncategorical = ["user", "video"]\n'
        'multi_valued = "tags,seen"\nshare = ["video", "seen"]\ngroup = "user"\nlog = "duration"\n'
        "max_length.seen = 2\n[edges]\nprice = [1, 2.5]\n"
    )
    assert converted("--features=f.toml") == converted(*EVERYTHING)
    assert {"click", "_group"}.isdisjoint(converted("--features=f.toml", "--no_labels"))


ROWS = """n,day,time,big,city,paid,y
0,20220503,2022-05-03 23:59:59,9007199254740992,Paris,true,1
1,20220504,2022-05-04 00:00:00,9007199254740993,New York,FALSE,0
2,20220504,2022-05-04T18:00:00.5,-2.5,R and B,1,1
3,20220505,2022-05-05 00:00:00,7.0,,0,
"""


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("day<=20220504", [0, 1, 2]),
        (" DAY = 20220504 ", [1, 2]),
        ("time<=2022-05-04", [0, 1, 2]),
        ("time==2022-05-04", [1, 2]),
        ("time > 2022-05-04 18:00:00 and day != 20220505", [2]),
        ("big>9007199254740992", [1]),
        ("big<-2.4", [2]),
        ("big==-2.50", [2]),
        ("city==New York", [1]),
        ("city=='R and B'", [2]),
        ('city!=""', [0, 1, 2]),
        ("paid==true", [0, 2]),
    ],
)
def test_where_picks_rows_and_ignores_the_faults_of_the_others(where, rows):
    Path("a.csv").write_text(ROWS)
    flags = ["--by_name", "--label=y", "--categorical=city", "--numeric=n", "--where", where]
    assert converted(*flags, source="a.csv")["n"] == rows


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--where=day<=20220504"], "row 1, column 1 (day): '2022-05-01' is not a number"),
        (["--where=duration<2022-05-04"], "is not a date such as"),
        (["--where=day!=20220504"], "row 1, column 1 (day): '2022-05-01' is not a number"),
        (["--where=price<3"], "(price): '' is not a number"),
        (["--where=user<u3"], "Text takes only == and !="),
        (['--where=price<""'], "needs a number, or a date"),
        (["--where=user==u1 or user==u2"], "joined by `and`"),
        (["--where=user"], "--where takes a column"),
        (["--where=dya==1"], "no column 'dya' for --where"),
        (["--where=day>2030-01-01"], "no good row with day>2030-01-01"),
        (["--label=click,watched"], "(watched): '"),
        (["--label=click,watched"], "--real_label"),
        (["--label=click,lkie"], "no column 'lkie' for --label"),
        (["--label=click,video"], "the label 'video' is also named as a feature"),
        (["--share=video,seen"], "--share names 'seen'"),
        (["--share=video"], "two or more"),
        (["--group=usr"], "no column 'usr' for --group"),
        (["--max_length=video=3"], "'video', which is not --multi_valued"),
        (["--max_length=50"], "the form history=50"),
        (["--edges=price=2,1"], "numbers that rise"),
        (["--log=video"], "two features would be called 'video'"),
        (["--features=absent.toml"], "cannot read absent.toml"),
        (["--features=feed.parquet"], "feed.parquet is not valid TOML, as a features file must be"),
        (["--features=typo.toml"], "unknown field `labels`"),
    ],
)
def test_a_wrong_column_or_flag_is_named(refused, flags, phrase):
    Path("typo.toml").write_text('labels = ["click"]')
    assert phrase in refused(
        "convert", "table", "feed.parquet", "--categorical=video", *flags, "--output=o"
    )


def as_lists(batches):
    import tensorflow as tf

    return [
        [t.numpy().tolist() for t in tf.nest.flatten(b, expand_composites=True)] for b in batches
    ]


@on_native_kernels
def test_a_log_that_is_read_as_it_is_gives_the_batches_of_its_conversion(engine, here, monkeypatch):
    monkeypatch.setenv("DENSEDEMO_CACHE", str(here / "cache"))
    tests = {"where": "day<2022-05-03", "eval_where": "day>=2022-05-03"}
    for name, test in tests.items():
        assert (
            data.tool(
                "convert",
                "table",
                "feed.parquet",
                "--features=feed.toml",
                "--where",
                test,
                "--output",
                name,
            )
            == 0
        )
    straight = densedemo.Reader("feed.parquet", 16, features="feed.toml", shuffle=True, **tests)
    files = densedemo.Reader("where", 16, eval_files="eval_where", shuffle=True)
    assert (straight.steps_per_epoch, straight.eval_samples) == (3, 30)
    assert as_lists(straight.train(epochs=2)) == as_lists(files.train(epochs=2))
    assert as_lists(straight.evaluation()) == as_lists(files.evaluation())
    assert straight.batches.order == files.batches.order
    x, y = next(straight.train())
    assert set(y) == {"click", "like"} and (x["video"].shape, x["duration"].shape) == (
        [16],
        [16, 1],
    )

    pq.write_table(pa.table(feed.columns(40)), "feed.parquet")
    newer = densedemo.Reader("feed.parquet", 10, features="feed.toml")
    assert newer.steps_per_epoch == 4 and len(list(here.glob("cache/data/*.file"))) == 3
    del straight
    gc.collect()
    monkeypatch.setenv("DENSEDEMO_CACHE_GB", "0")
    densedemo.Reader("feed.parquet", 10, features="feed.toml")
    assert len(list(here.glob("cache/data/*.file"))) == 1
    with pytest.raises(densedemo.DenseDemoError, match="converted already"):
        densedemo.Reader("where", 16, where="day<2022-05-03")


@on_native_kernels
def test_files_whose_features_differ_are_not_read_together(engine):
    with pytest.raises(
        densedemo.DenseDemoError, match=r"'topic' is ids of topic in feed.file, but.*11 buckets"
    ):
        densedemo.Reader(["feed.file", "feed_buckets.file"])


def test_shards_keep_names_labels_and_groups():
    assert (
        data.tool("split-data", "--filename=feed.file", "--split_num=2", "--save_prefix=part") == 0
    )
    first, second = by_name("part0.file"), by_name("part1.file")
    assert {name: first[name] + second[name] for name in first} == by_name("feed.file")


DIN = "0\tA1\t0061\tToys, Games\t007\x0212\tBooks\x02Kids' Books\n1\tA1\t12\tKids' Books\t\t\n"


def test_the_files_of_dins_authors(refused):
    Path("train").write_text(DIN)
    assert data.tool("convert", "din", "train", "--output=a") == 0
    got = by_name("a")
    assert got["label"] == [0, 1] and got["item"] == [key("item", "0061"), key("item", 12)]
    assert got["item_history"] == [[key("item", "007"), got["item"][1]], []]
    assert got["category_history"] == [[key("category", "Books"), got["category"][1]], []]
    assert got["category"][0] == key("category", "Toys, Games")
    Path("train").write_text(DIN + "1\tA2\t5\tBooks\t1\x022\tBooks\n")
    assert "line 3, column 6" in refused("convert", "din", "train", "--output=b")
    assert "--events" in refused("convert", "din", "feed.parquet", "--output=b")
    Path("train").write_text("yes!\tA2\tB5\tBooks\tB1\tBooks\n" + DIN)
    assert "begins with 'yes!'" in refused("convert", "din", "train", "--output=b")
    rows = "".join(f"{line}\t\n" for line in ["Label\tu\ti\tc\tis\tcs", *DIN.split("\n")[:2]])
    Path("train").write_text(rows)
    assert data.tool("convert", "din", "train", "--output=c") == 0 and by_name("c") == got


def test_events_become_samples_with_no_future_in_any_history(monkeypatch):
    from densedemo.data.converters import by_user

    monkeypatch.setattr(by_user, "_SORTED_AT_ONCE", 30)
    events = np.random.default_rng(0).integers(0, [9, 25, 8], (120, 3)).tolist()
    rows = (f"{user},{item},{1_600_000_000 + time},g{item % 4}" for user, item, time in events)
    Path("log.csv").write_text("\n".join(["userId,movieId,timestamp,genre", *rows]))
    flags = [
        "--events",
        "--category=genre",
        "--max_length=4",
        "--output=train",
        "--eval_output=test",
    ]
    assert data.tool("convert", "din", "log.csv", *flags) == 0
    users, items = ({key(table, n): n for n in range(25)} for table in ("user", "item"))
    for part in ("train", "test"):
        expected, got, positives = [], by_name(part), []
        for user, item, time in events:
            own = sorted((e for e in events if e[0] == user), key=lambda event: event[2])
            before = [event[1] for event in own if event[2] < time]
            if before and (time == own[-1][2]) == (part == "test"):
                expected.append((user, item, before[-4:]))
        for i, label in enumerate(got["label"]):
            user, item, history = (
                users[got["user"][i]],
                items[got["item"][i]],
                [items[k] for k in got["item_history"][i]],
            )
            assert got["category"][i] == key("category", f"g{item % 4}")
            assert got["category_history"][i] == [
                key("category", f"g{each % 4}") for each in history
            ]
            assert label == any(event[:2] == [user, item] for event in events)
            positives += [(user, item, history)] * int(label)
        assert sorted(positives) == sorted(expected) and len(got["label"]) == 2 * len(expected) > 0


def test_generated_histories_are_ragged_and_in_range():
    flags = [
        "--table_sizes=50,40,3",
        "--history_length=6",
        "--global_batch_size=100",
        "--iter_num=1",
    ]
    assert data.tool("gen-data", *flags) == 0
    got = by_name("data.file")
    assert set(map(len, got["item_history"])) == set(range(1, 7))
    assert list(map(len, got["item_history"])) == list(map(len, got["category_history"]))
    assert max(map(max, got["category_history"])) == 2 and 40 <= max(got["user"]) < 50


def test_the_order_of_conditions_does_not_matter_and_one_that_does_nothing_warns(capsys):
    Path("a.csv").write_text("y,city,n\n1,a,1\n0,b,\n1,c,5\n")
    flags = ["--by_name", "--label=y", "--categorical=city", "--numeric=n"]
    assert converted(*flags, "--where=n<3", '--where=n!=""', source="a.csv")["n"] == [1]
    assert "left out no row" not in capsys.readouterr().err
    assert len(converted(*flags, "--where=city!=a,b", source="a.csv")["n"]) == 3
    assert "--where city!=a,b left out no row" in capsys.readouterr().err
