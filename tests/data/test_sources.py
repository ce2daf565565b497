"""One log gives the same samples from every kind of source."""

import csv
import datetime
import decimal
import gzip
import uuid
import zlib
from pathlib import Path

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.orc
import pytest

from densedemo.data.converters import fingerprint
from tests.support import lake
from tests.support.lake import columns, converted, key

pytestmark = pytest.mark.usefixtures("here")


def write_csv(records):
    with open("log.csv", "w", newline="", encoding="utf-8") as file:
        cells = ([lake.as_text(cell) for cell in record.values()] for record in records)
        csv.writer(file).writerows([list(records[0]), *cells])
    return ["log.csv"]


def write_hive(records):
    lines = ("\x01".join(lake.as_text(c, "\x02", "\\N") for c in r.values()) for r in records)
    Path("000000_0").write_text("\n".join(lines) + "\n", "utf-8")
    return ["000000_0", f"--column_names={','.join(records[0])}"]


def write_orc(records):
    pyarrow.orc.write_table(pa.Table.from_pylist(records), "log.orc")
    return ["log.orc"]


WRITERS = {
    "csv": write_csv,
    "hive": write_hive,
    "orc": write_orc,
    "folder": lambda _: [lake.write_days("log")],
    "tfrecord": lambda records: [lake.write_tfrecord("log", records)],
    "tfrecord-gzip": lambda records: [lake.write_tfrecord("log", records, "GZIP")],
    "tfrecord-zlib": lambda records: [lake.write_tfrecord("log", records, "ZLIB")],
}


@pytest.mark.parametrize("kind", WRITERS)
def test_every_source_gives_the_file_that_parquet_does(kind):
    assert converted(*WRITERS[kind](lake.rows())) == converted(
        lake.write("log.parquet", lake.rows())
    )


def test_fingerprints_are_farmhashs_at_every_length():
    random = np.random.default_rng(0)
    texts = [bytes(random.integers(1, 128, n % 80, np.uint8)).decode() for n in range(20_000)]
    hashes = fingerprint.of_texts(pa.array(["skipped", *texts, "é"])[1:])
    assert hashes.view(np.uint64).tolist() == list(map(farmhash.Fingerprint64, [*texts, "é"]))


ID = uuid.UUID("0189f7e4-7c3a-7bcd-9ef0-0123456789ab")
NOON = datetime.datetime(2024, 5, 1, 12, 0, 0, 500_000)
# Each of DuckDB's types, with a value and the text that is hashed for it, on any version of pyarrow.
TYPES = {
    "UUID": (ID, str(ID)),
    "TINYINT": (-7, "-7"),
    "UBIGINT": (2**64 - 1, str(2**64 - 1)),
    "DOUBLE": (260.0, "260"),
    "FLOAT": (0.1, "0.1"),
    "DECIMAL(9, 2)": (decimal.Decimal("12.50"), "12.50"),
    "BOOLEAN": (True, "true"),
    "DATE": (NOON.date(), "2024-05-01"),
    "TIME": (NOON.time(), "12:00:00.5"),
    "TIMESTAMP": (NOON, "2024-05-01 12:00:00.5"),
    "JSON": ('"a"', '"a"'),
    "BLOB": (b"abc", "abc"),
}


@pytest.mark.parametrize("kind", TYPES)
def test_a_typed_value_has_the_key_of_its_usual_text(kind):
    import duckdb

    value, text = TYPES[kind]
    select = f"select a, [a, null] as b, {{'c': a}} as s from (select ?::{kind} as a union all select null)"
    duckdb.execute(f"copy ({select}) to 'log.parquet'", [value])
    assert columns("log.parquet", "--categorical=a,s.c", "--multi_valued=b") == {
        "a": [key("a", text), key("a", "")],
        "s.c": [key("s.c", text), key("s.c", "")],
        "b": [[key("b", text)], []],
    }


@pytest.mark.parametrize("write", [lambda records: [lake.write("log", records)], write_orc])
def test_fields_of_structs_and_of_lists_of_structs_are_columns(write, refused):
    place = {"city": "Oslo", "geo": {"zip": 7, "lat": 0.5}}
    visits = [{"shop": "a", "spent": 1.5}, None, {"shop": "b", "spent": 2.0}]
    log = write([{"user": place, "visits": visits}, {"user": None, "visits": None}])
    flags = ["--categorical=User.City,user.geo.zip", "--numeric=user.geo.lat"]
    flags += ["--multi_valued=visits.shop", "--list_weights=visits.shop=visits.spent"]
    assert columns(*log, *flags) == {
        "User.City": [key("user.city", "Oslo"), key("user.city", "")],
        "user.geo.zip": [key("user.geo.zip", 7), key("user.geo.zip", "")],
        "user.geo.lat": [0.5, 0],
        "visits.shop": [[key("visits.shop", "a"), key("visits.shop", "b")], []],
        "visits.spent": [[1.5, 2], []],
    }
    assert (
        len(columns(*log, "--categorical=user.city", "--where=user.geo.zip==7")["user.city"]) == 1
    )
    assert "such as user.city" in refused(
        "convert", "table", *log, "--categorical=user", "--output=x"
    )


def test_a_map_is_a_list_with_weights():
    maps = pa.array([[("a", 0.5), ("b", 2)], None, [("b", 1)]], pa.map_(pa.string(), pa.float32()))
    lake.write("log", {"before": [{"x": 1, "y": 2}] * 3, "tags": maps}, row_group_size=2)
    expected = {
        "tags": [[key("tags", "a"), key("tags", "b")], [], [key("tags", "b")]],
        "tags.value": [[0.5, 2], [], [1]],
    }
    assert columns("log", "--multi_valued=tags") == expected
    assert columns("log", "--multi_valued=tags", "--list_weights=tags=tags") == expected
    assert list(columns("log", "--multi_valued=tags.key")) == ["tags.key"]


def test_a_feature_that_only_late_records_have_is_found(refused):
    lake.write_tfrecord("log", [{"a": 1}] * 300 + [{"a": 1, "late": "x"}])
    assert columns("log", "--categorical=late")["late"] == [key("late", "")] * 300 + [
        key("late", "x")
    ]
    assert "no column 'never'" in refused(
        "convert", "table", "log", "--categorical=never", "--output=x"
    )


def test_a_late_feature_is_found_in_any_letter_case():
    lake.write_tfrecord("log", [{"n": 1}] * 300 + [{"n": 1, "City": "Rome"}])
    assert columns("log", "--categorical=city")["city"][-1] == key("city", "Rome")


def test_damaged_tfrecords_are_refused(refused):
    import tensorflow as tf

    whole = Path(lake.write_tfrecord("log", [{"a": i} for i in range(900)])).read_bytes()
    packed = gzip.compress(whole)
    flipped = whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:]
    for damaged in (whole[:-3], whole + whole[:5], flipped, packed[:-900], packed[:-4]):
        Path("log").write_bytes(damaged)
        assert "cut short or corrupt" in refused(
            "convert", "table", "log", "--categorical=a", "--output=x"
        )
    Path("log").write_bytes(packed + packed)
    assert len(columns("log", "--categorical=a")["a"]) == 1800
    lake.write_tfrecord("log", [{"a": 1}, {"a": "one"}])
    assert "type differs" in refused("convert", "table", "log", "--categorical=a", "--output=x")
    with tf.io.TFRecordWriter("log") as writer:
        writer.write(b"\n\xff\xff")
    assert "no tf.train.Example" in refused(
        "convert", "table", "log", "--categorical=a", "--output=x"
    )


def test_hives_text_has_no_quotes_no_header_and_arrays_of_known_items(refused):
    Path("log").write_text('"x\x01Toys, Games\n\\N\x01a\x02\\N\x02b\n')
    assert columns("log", "--categorical=1", "--multi_valued=2") == {
        "column_1": [key("column_1", '"x'), key("column_1", "")],
        "column_2": [
            [key("column_2", "Toys, Games")],
            [key("column_2", "a"), key("column_2", "b")],
        ],
    }
    flags = ["convert", "table", "log", "--output=x"]
    assert "gives 3 names" in refused(*flags, "--column_names=a,b,c", "--categorical=a")
    Path("log").write_text("1\x01a,b\n0\x01c\x02d\n")
    assert "would cut the one item" in refused(*flags, "--multi_valued=2", "--list_separator=,")
    Path("log").write_text("1\x01a,b\n")
    assert "may be an array of one item or a string" in refused(*flags, "--multi_valued=2")
    for separator, items in {",": ["a", "b"], "\x02": ["a,b"]}.items():
        assert columns("log", "--multi_valued=2", f"--list_separator={separator}") == {
            "column_2": [[key("column_2", item) for item in items]]
        }
    Path("log").write_bytes(zlib.compress(b"1\x01a\n"))
    assert "Hadoop's deflate" in refused(*flags, "--categorical=2")
    Path("log").write_text("1\x01a\x030.5\n")
    assert "Save a map" in refused(*flags, "--multi_valued=2")
