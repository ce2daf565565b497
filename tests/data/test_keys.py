"""One value has one key, and keys of two versions of the rules are never mixed."""

import datetime
import io
import unicodedata
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import farmhash
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import densedemo
from densedemo.data.batches.base import Peers
from densedemo.data.batches.fileset import open_files, open_shards
from densedemo.data.batches.opening import open_batches
from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.writer import write_samples
from densedemo.errors import DenseDemoError
from tests.data.test_convert import as_text, converted, save
from tests.support import data
from tests.support.checkpoints import manifest_of
from tests.support.data import tool

GUID = "{0f8fad5b-d9cb-469f-a165-70867728950e}"
# A cell, the text that is hashed, and the text that version 0.1.0 hashed if that is another.
VALUES = [
    ("260.0", "260", None),
    ("1.2345678E7", "12345678", "1.2345678E7"),
    ("1e+05", "100000", "1e+05"),
    ("-2.600000000000000000e+02", "-260", "-2.600000000000000000e+02"),
    ("0E-10", "0", "0E-10"),
    *((same, same, None) for same in ("12e45", "1E5", "007", "1.10", "1.5e-3", "NA", "Zoë", GUID)),
    ("2020-01-01 10:00:00.000", "2020-01-01 10:00:00", "2020-01-01 10:00:00.000"),
    ("2020-01-01T10:00:10.050+0100", "2020-01-01T10:00:10.05+0100", "2020-01-01T10:00:10.050+0100"),
    ("\xa0New\xa0York ", "New York", "New\xa0York"),
    ("\ufeffParis\u200b", "Paris", "\ufeffParis\u200b"),
    *(
        (unicodedata.normalize("NFD", word), word, unicodedata.normalize("NFD", word))
        for word in ("Zoë", "Việt", "한국", "ポ", "ᾅ")
    ),
]
LISTS = [
    *((null, [], [null]) for null in ("NA", "NULL", "null", "NaN", "None", "\\N", "<NA>", "N/A")),
    ("a|null|NA|b", ["a", "b"], ["a", "null", "NA", "b"]),
    ("[1.0, nan, None]", ["1"], ["1", "nan", "None"]),
    ("[ 1. nan  3.]", ["1", "3"], ["1. nan  3."]),
    ("[None, 'a']", ["a"], ["None", "'a'"]),
    ("['a' None 'b']", ["a", "b"], ["aNone", "b"]),
    ('["a",null]', ["a"], ["anull"]),
    ('{1,NULL,"b c"}', ["1", "b c"], ["{1", "NULL", '"b c"}']),
    ("1e+05|7", ["100000", "7"], ["1e+05", "7"]),
    ("12\xa07", ["12", "7"], ["12\xa07"]),
    ("EU|NA", ["EU", "NA"], None),
    ("['NA', 'null']", ["NA", "null"], None),
    ("Nan|none", ["Nan", "none"], None),
    ("(no genres listed)", ["(no genres listed)"], None),
    (GUID, [GUID], None),
]


def key(text, slot=0):
    return int(np.uint64(farmhash.Fingerprint64(f"{slot}:{text}")).view(np.int64))


def parquet(**columns):
    out = io.BytesIO()
    pq.write_table(pa.table(columns), out)
    return out.getvalue()


def keys_of(content, *flags):
    return [row[0][0] for row in converted("table", content, "--categorical=a", *flags)["keys"]]


def versions():
    return open_data_file("out.file").schema.key_versions


@pytest.mark.parametrize(("cell", "text", "released"), VALUES)
def test_a_value_has_one_key_and_keeps_its_old_one_on_request(here, cell, text, released):
    content = as_text([["n", "a"], [1, cell]])
    assert (keys_of(content), versions()) == ([key(text)], {2} if released else {1, 2})
    assert keys_of(content, "--key_version=1") == [key(released or text)]
    assert versions() == ({1} if released else {1, 2})


@pytest.mark.parametrize(("cell", "items", "released"), LISTS)
def test_a_list_has_no_nulls_and_keeps_its_old_keys_on_request(here, cell, items, released):
    content = as_text([["n", "a"], [1, cell]])
    for version, expected in ((2, items), (1, released or items)):
        got = converted("table", content, "--multi_valued=a", f"--key_version={version}")
        assert got["list_0"] == [list(map(key, expected))]
        assert versions() == ({version} if released else {1, 2})


@pytest.mark.parametrize(
    "kind", [pa.decimal128(38, 18), pa.decimal128(12, 0), pa.float32(), pa.float64(), pa.int32()]
)
def test_an_id_has_its_key_in_any_parquet_type(here, kind):
    ids = [0, 260, 12345678, -100000]
    column = pa.array(map(Decimal, ids) if pa.types.is_decimal(kind) else ids, kind)
    assert keys_of(parquet(a=column)) == list(map(key, ids))
    lists = pa.ListArray.from_arrays([0, 4], column)
    assert converted("table", parquet(a=lists), "--multi_valued=a")["list_0"] == [[*map(key, ids)]]


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_time_has_its_key_in_any_unit(here, unit):
    times = [datetime.datetime(2020, 1, 1, 10, 0, 0, micro) for micro in (0, 500_000)]
    got = keys_of(parquet(a=pa.array(times, pa.timestamp(unit))))
    assert got == [key("2020-01-01 10:00:00"), key("2020-01-01 10:00:00.5")]


def test_an_exponent_form_with_a_decimal_comma(here):
    assert keys_of("n;a\n1;1,2345678E7\n2;260,0\n") == [key(12345678), key(260)]


@pytest.mark.parametrize("flag", ["--categorical=a", "--multi_valued=a"])
@pytest.mark.parametrize("cell", ["1.23457E+11", "1.2345678901234568e+18"])
def test_an_id_that_has_lost_digits_is_refused(here, refused, flag, cell):
    message = refused("convert", "table", save(f"n,a\n1,7\n2,{cell}\n"), "--output=x", flag)
    assert f"line 3, column 2 (a): '{cell}' is not an id in full" in message


def test_ids_in_floats_that_are_too_short_are_refused(here, refused):
    content = parquet(a=[7, 2.0**60], b=[2.0**60, 7])
    message = refused("convert", "table", save(content), "--categorical=a", "--output=x")
    assert "row 2, column 1 (a)" in message and "its float is too short" in message
    assert keys_of(content, "--numeric=b", "--skip_bad_rows") == [key(7)]
    assert keys_of(content, "--key_version=1") == [key(7), key(2**60)]


def test_strings_in_a_parquet_list_are_values_and_its_nulls_are_not(here):
    got = converted("table", parquet(a=[["NA", None, "a|b"], None, ["null"]]), "--multi_valued=a")
    assert got["list_0"] == [[key("NA"), key("a|b")], [], [key("null")]]


def test_lists_of_one_item_serve_as_values(here, refused):
    flags = ["--label=y", "--categorical=a", "--numeric=x", "--weight=w"]
    columns = {"y": [[0.0], [1.0]], "a": [[5], [6]], "x": [[2.0], []], "w": [[1], [3]]}
    assert converted("table", parquet(**columns), *flags) == {
        "keys": [[[key(5)]], [[key(6)]]],
        "floats": [[2], [0]],
        "labels": [0, 1],
        "weights": [1, 3],
    }
    longer = save(parquet(**columns | {"y": [[0], [1, 0]]}))
    assert "'[1, 0]' is not a label" in refused("convert", "table", longer, "--output=x", *flags)


def test_a_row_of_nulls_is_a_sample_and_a_row_of_blanks_is_counted(here, capsys):
    columns, expected = {"a": ["x", None, "a"], "y": [1, None, 0]}, [key("x"), key(""), key("a")]
    assert keys_of(parquet(**columns)) == keys_of(parquet(a=columns["a"])) == expected
    assert keys_of("a,y\nx,1\n,\na,0\n", "--keep_blank_rows") == expected
    assert not capsys.readouterr().err
    assert (
        keys_of("a,y\nx,1\n,\na,0\n") == keys_of(parquet(**columns), "--label=y") == expected[::2]
    )
    assert capsys.readouterr().err.count("Left out 1 row of blanks") == 2


@pytest.mark.parametrize("name", ["class:token_seq", "class", "2"])
def test_recboles_sequences_split_at_spaces(here, name):
    content = "item_id:token\tclass:token_seq\n1\tRed Green\n2\tGreen\n"
    got = converted("table", content, f"--multi_valued={name}")["list_0"]
    assert got == [[key("Red"), key("Green")], [key("Green")]]
    assert open_data_file("out.file").schema.source["spaced_lists"] == [0]
    got = converted("table", content, f"--multi_valued={name}", "--key_version=1")["list_0"]
    assert got == [[key("Red Green")], [key("Green")]]


@pytest.fixture
def files(here):
    """`old.file` is as version 0.1.0 wrote it, `new.file` has a mended key, and `plain.file` none."""
    for name, cell, version in (("old", "1e+05", 1), ("new", "1e+05", 2), ("plain", "7", 2)):
        rows = save(as_text([["y", "a"], [1, cell], [0, 3]]))
        flags = ["--label=y", "--categorical=a", f"--key_version={version}"]
        assert tool("convert", "table", rows, f"--output={name}.file", *flags) == 0
    schema, samples = open_data_file("old.file").schema, data.read("old.file")
    source = {k: v for k, v in schema.source.items() if k not in ("key_versions", "spaced_lists")}
    write_samples(Path("old.file"), replace(schema, source=source), [samples])


def test_the_converter_says_where_the_versions_differ(here, capsys):
    keys_of("n,a\n1,7\n2,1e+05\n")
    assert "reads '1e+05' in column 2 (a), where this file has '100000'" in capsys.readouterr().out


def test_files_of_two_versions_are_not_read_together(files):
    Path("copy.file").write_bytes(Path("plain.file").read_bytes())
    for name, shared in (("old", {1}), ("new", {2}), ("plain", {1, 2})):
        assert open_files(["copy.file", f"{name}.file"], Peers()).schema.key_versions == shared
    for index, name in enumerate(("plain", "old", "new")):
        Path(f"shard_{index}.file").symlink_to(f"{name}.file")
    for mix in (
        lambda: open_files(["[nop]*.file"], Peers()),
        lambda: open_shards("shard_", Peers()),
        lambda: open_batches(["plain.file", "old.file"], None, Peers(), 2, eval_files=["new.file"]),
    ):
        with pytest.raises(DenseDemoError, match=r"version 1 and .* version 2.*--key_version=1"):
            mix()


def test_a_checkpoint_keeps_its_version_through_data_that_fits_both(files, train, refused, capsys):
    def run(name, *flags):
        small = ["--global_batch_size=2", "--dense_units=2", "--num_dense_layers=1"]
        return train(*small, "--run_eagerly", f"--data_filename={name}.file", *flags)

    run("old", "--checkpoint_dir=first")
    run("plain", "--checkpoint_dir=second", "--init_from=first")
    run("plain", "--checkpoint_dir=second", "--resume", "--epochs=2")
    for folder in ("first", "second"):
        message = refused("predict", folder, "--data_filename=new.file", "--output=s.csv")
        assert "new.file again with --key_version=1" in message
        assert tool("inspect", folder) == 0 and "--key_version 1\n" in capsys.readouterr().out
    assert (
        tool("predict", "second", "--data_filename", "old.file", "plain.file", "--output=s.csv")
        == 0
    )
    for name, *flags in (
        ("new", "--init_from=second"),
        ("new", "--initial_weights=second"),
        ("plain", "--checkpoint_dir=second", "--resume", "--eval_filename=new.file"),
    ):
        with pytest.raises(DenseDemoError, match=r"the checkpoint .* has keys of version 1"):
            run(name, *flags)


def test_a_program_that_restores_without_naming_its_data_is_warned(files, cluster):
    import keras

    keys = keras.Input((1, 1), dtype="int64")
    model = keras.Model(keys, densedemo.Embedding(densedemo.Table("t", 1))(keys))
    densedemo.save("first", model, None, data=densedemo.Reader("old.file", 2))
    plain = densedemo.Reader("plain.file", 2)
    densedemo.restore("first", model, None)
    second = densedemo.save("second", model, None, data=plain)
    assert manifest_of(second)["notes"]["data"]["schema"]["source"]["key_versions"] == [1]
    with pytest.warns(UserWarning, match=r"new\.file again with --key_version=1"):
        densedemo.Reader("new.file", 2)
