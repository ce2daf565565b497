"""A cell is hashed as the text that it is, or refused: never as what a program would print for it."""

import json
import uuid
from itertools import accumulate
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.test_convert import as_text, converted, save
from tests.data.test_keys import key, keys_of, parquet
from tests.support import processes
from tests.support.data import tool

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2), pa.string()])
def test_bytes_that_are_no_text_are_a_bad_row_and_change_no_other_key(refused, kind):
    cells = [b"u1", b"c\xc3", "é".encode()]
    column = pa.array(cells).view(kind) if kind == pa.string() else pa.array(cells, kind)
    for flag, name, content in (
        ("--categorical=a", "keys", parquet(a=column)),
        ("--multi_valued=a", "list_0", parquet(a=pa.ListArray.from_arrays([0, 1, 2, 3], column))),
    ):
        message = refused("convert", "table", save(content), flag, "--output=x")
        assert "row 2, column 1 (a)" in message and "is not UTF-8 text" in message
        got = converted("table", content, flag, "--skip_bad_rows")[name]
        assert got in ([[key("u1")], [key("é")]], [[[key("u1")]], [[key("é")]]])


def test_a_bad_cell_in_a_row_that_is_left_out_is_no_fault():
    assert keys_of(parquet(a=[b"u1", b"\xff"], n=[1, 2]), "--where=n==1") == [key("u1")]


@pytest.mark.skipif(not hasattr(pa, "uuid"), reason="this pyarrow has no UUIDs")
def test_a_uuid_has_the_key_of_its_usual_text():
    value = uuid.UUID(int=2**127 + 5)
    assert keys_of(parquet(a=pa.array([value.bytes, None], pa.uuid()))) == [key(value), key("")]


@pytest.mark.parametrize(
    ("column", "phrase"),
    [
        ([{"id": 1}], "column 1 (a) has nested values"),
        ([[[1, 2], [3]]], "column 1 (a) has nested values"),
        ([[{"id": 1}]], "column 1 (a) has nested values"),
        (pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8())), "column 1 (a) has nested values"),
        (pa.array([2**62], pa.timestamp("ms")), "column 1 (a)"),
        ([["a\x01b"]], "row 1, column 1 (a)"),
    ],
)
def test_typed_cells_without_a_text_are_refused(refused, column, phrase):
    log = save(parquet(a=column))
    assert phrase in refused("convert", "table", log, "--multi_valued=a", "--output=x")


@pytest.mark.parametrize(
    ("cell", "phrase"),
    [
        *((cell, "--list_separator") for cell in ("1^2", "1\x022", "1:0.5|2:0.25", "[a:.5, b:1]")),
        *(
            (cell, "type names or parentheses")
            for cell in (
                *("[np.int64(1), np.int64(2)]", "[np.str_('a')]", "array([1, 2])", "c(1, 2)"),
                *("(1, 2)", "('a',)", "()", "set()", "[b'a', b'b']", "[Decimal('1')]"),
            )
        ),
        *(
            (cell, "a flat list")
            for cell in ("[[1, 2], [3]]", '[{"id": 1}]', '{"a": 1}', "[(1, 2)]", "{a -> 1}")
        ),
        *((cell, "cut short") for cell in ("[  0   1 ... 998 999]", "['a', ..., 'z']", "[1, 2, 3")),
        *((json.dumps(items), "backslashes") for items in (["café"], ['5" disk', "a"])),
        ("'a','b'", "its quotes"),
    ],
)
def test_a_list_in_a_spelling_that_would_be_misread_is_a_bad_row(refused, cell, phrase):
    rows = [["n", "a"], [1, "7"], [2, cell]]
    for content in (as_text(rows), parquet(n=[1, 2], a=["7", cell])):
        message = refused("convert", "table", save(content), "--multi_valued=a", "--output=x")
        assert "column 2 (a)" in message and phrase in message


@pytest.mark.parametrize(
    ("cell", "flags", "items"),
    [
        ("1^2", ["--list_separator=^"], ["1", "2"]),
        ("v:1.5|v:2.5", ["--list_separator=|"], ["v:1.5", "v:2.5"]),
        ("Up (2009)|(500) Days|Wait...", [], ["Up (2009)", "(500) Days", "Wait..."]),
        ("['f(x)', 'a ... b', '[REC]']", [], ["f(x)", "a ... b", "[REC]"]),
        ("genre:drama|12:30", [], ["genre:drama", "12:30"]),
    ],
)
def test_items_that_only_resemble_those_spellings_are_read(cell, flags, items):
    got = converted("table", as_text([["n", "a"], [1, cell]]), "--multi_valued=a", *flags)
    assert got["list_0"] == [list(map(key, items))]


def test_a_mark_is_not_a_separator_in_one_row_and_a_character_in_another(refused):
    content = as_text([["n", "a"], [1, "Toys, Games|Books"], [2, "Toys, Games"]])
    message = refused("convert", "table", save(content), "--multi_valued=a", "--output=x")
    assert "',' would part the items of 'Toys, Games'" in message
    got = converted("table", content, "--multi_valued=a", "--list_separator=|")
    assert got["list_0"][1] == [key("Toys, Games")]


def zeros(*lengths):
    ends = [0, *accumulate(lengths)]
    return pa.ListArray.from_arrays(ends, pa.repeat(pa.scalar(0, pa.int8()), ends[-1]))


def test_the_longest_list_is_read_and_one_more_item_is_refused(refused):
    flags = ["--multi_valued=a", "--max_length=a=2"]
    assert list(map(len, converted("table", parquet(a=zeros(2**20, 1)), *flags)["list_0"])) == [
        2,
        1,
    ]
    for content in (parquet(a=zeros(2**20 + 1, 1)), "n,a\n1," + "7|" * 2**20 + "7\n"):
        assert "limit of 1,048,576 items" in refused(
            "convert", "table", save(content), *flags, "--output=x"
        )


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"label = " + b"[" * 5000 + b"]" * 5000, "not valid TOML, as a features file must be"),
        (b'label = "y"\ngroup = "caf\xe9"', "line 2 is not UTF-8"),
        (b'categorical = "a"\nencoding = "ansi"', "an encoding that Python knows"),
    ],
    ids=["nested", "not UTF-8", "unknown encoding"],
)
def test_a_bad_features_file_gets_one_line(refused, content, phrase):
    features = save(content, "f.toml")
    assert phrase in refused(
        "convert", "table", save("a\n1\n"), "--features", features, "--output=x"
    )


def test_the_largest_max_length_keeps_all():
    got = converted("table", "n,a\n1,7|8\n", "--multi_valued=a", f"--max_length=a={2**32}")
    assert len(got["list_0"][0]) == 2


CAPPED = """
import json, resource, sys, psutil
from densedemo import cli
cli.main("convert table small --multi_valued=a --output=x".split())  # Arrow reserves its memory
room = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
for flags in json.loads(sys.argv[1]):
    cli.main(["convert", "table", *flags.split(), "--output=x"])
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


@pytest.mark.slow
def test_small_files_that_unpack_to_gigabytes_are_refused_under_a_cap():
    save(parquet(a=zeros(2)), "small")
    save(parquet(a=zeros(50_000_000)), "one")
    save(parquet(a=zeros(*[1] * 100_000, 50_000_000)), "hidden")
    repeated = pa.DictionaryArray.from_arrays([0] * 1000, ["x" * (2**24 + 1)])
    pq.write_table(pa.table({"a": repeated}), "word", compression="zstd", store_schema=False)
    with Path("log.csv").open("wb") as file:
        file.truncate(2 << 30)
    save("a." * 400_000 + "a = 1", "deep.toml")
    cases = {
        "one --multi_valued=a --max_length=a=50": "limit of 1,048,576 items",
        "hidden --multi_valued=a --max_length=a=50": "limit is 1,024 for each byte",
        "word --categorical=a": "limit of 16,777,216 bytes",
        "small --features=log.csv": "limit of 1,048,576 bytes",
        "small --features=deep.toml": "nested too deeply",
    }
    lines = processes.python("-c", CAPPED, json.dumps(list(cases)), timeout=120).stdout.splitlines()
    errors = [line for line in lines if "[ERROR]" in line]
    for error, phrase in zip(errors, cases.values(), strict=True):
        assert phrase in error
    (peak_kb,) = (int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    assert peak_kb < 400 << 10


def test_a_long_word_that_every_row_repeats_is_unpacked_a_few_rows_at_a_time():
    from densedemo.data.sources.columnar import ParquetSource
    from densedemo.data.sources.listing import find_logs

    repeated = pa.DictionaryArray.from_arrays([0] * 200, ["x" * 2**20])
    pq.write_table(pa.table({"a": repeated}), "word", store_schema=False)
    chunk, _ = next(ParquetSource(*find_logs(["word"])).chunks([0]))
    assert 0 < len(chunk) <= 64


def test_the_features_file_names_the_encoding():
    save('categorical = "größe"\nencoding = "cp1252"', "f.toml")
    for name, encoding, flags in (("a", "cp1252", []), ("b", "utf-8", ["--encoding=utf-8"])):
        log = save("größe,n\ngroß,1\n".encode(encoding))
        assert tool("convert", "table", log, "--features=f.toml", *flags, f"--output={name}") == 0
    assert Path("a").read_bytes() == Path("b").read_bytes()
