"""Each converter gives the right values, and the same ones however the rows were saved."""

import csv
import gzip
import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from densedemo.data.batches.base import Peers
from densedemo.data.batches.fileset import open_files
from densedemo.data.converters import by_user
from densedemo.data.format.datafile import open_data_file
from densedemo.data.samples import Bags
from densedemo.data.sources import text
from densedemo.errors import DenseDemoError
from tests.support import data, processes
from tests.support.data import tool
from tests.support.tiers import case

CRITEO_NAMES = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
RATING_NAMES = ["userId", "movieId", "rating", "timestamp"]
TABLE_NAMES = ["Clicked", "user", "city", "price", "tags", "w", "note"]
TABLE_FLAGS = [
    "--label=clicked",
    "--categorical=user,city",
    "--numeric=price",
    "--multi_valued=tags",
    "--weight=w",
]
TABLE_ROWS = [
    [1, 260, "São Paulo", 1.5, "a|b c|7", 1.0, 'said "hi",\nleft'],
    [0, None, "NA", None, None, 0.5, '5" disk'],
    [0, 12345678901, "Washington, DC", -3.0, "7", 2.0, None],
    [1, 260, "260", 1e-3, "b c|a", 0.0, "x;y"],
]


def criteo_rows(count=12):
    random = np.random.default_rng(0)

    def cell(value):
        return None if random.random() < 0.15 else value

    return [
        [
            int(random.integers(2)),
            *(cell(int(n)) for n in random.integers(-2, 999, 13)),
            *(cell(f"{n:08x}") for n in random.integers(0, 2**32, 26)),
        ]
        for _ in range(count)
    ]


def rating_rows():
    """User 7's last film is 30, at a tie with 50 and in a later row. User 3 rates film 50 twice."""
    rows = [
        (7, 50, 4.0, 900),
        (3, 50, 3.5, 100),
        (7, 10, 1.0, 200),
        (3, 10, 5.0, 800),
        (7, 30, 2.0, 900),
    ]
    return [
        [u, i, r, 964_000_000 + t] for u, i, r, t in [*rows, (3, 50, 2.0, 300), (3, 99, 2.0, 150)]
    ]


def as_text(rows, delimiter=",", end="\n", **options):
    out = io.StringIO()
    csv.writer(
        out, delimiter="\x1f" if delimiter == "::" else delimiter, lineterminator=end, **options
    ).writerows(rows)
    return out.getvalue().replace("\x1f", "::")


def as_parquet(names, rows):
    out = io.BytesIO()
    pq.write_table(
        pa.table(dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))), out, 3
    )
    return out.getvalue()


def mapped(rows, kind, function):
    return [[function(cell) if isinstance(cell, kind) else cell for cell in row] for row in rows]


# Each takes the column names and the rows.
WITH_HEADER = {
    "tabs": lambda n, r: as_text([n, *r], "\t"),
    "semicolons and decimal commas": lambda n, r: as_text(
        [n, *mapped(r, float, lambda x: str(x).replace(".", ","))], ";"
    ),
    "double colons": lambda n, r: as_text([n, *r], "::"),
    "upper case": lambda n, r: as_text([[name.upper() for name in n], *r]),
    "index column": lambda n, r: as_text([["", *n], *([i, *row] for i, row in enumerate(r))]),
    "id column": lambda n, r: as_text([["Id", *n], *([f"r{i}", *row] for i, row in enumerate(r))]),
    "other order": lambda n, r: as_text([row[::-1] for row in [n, *r]]),
    "260.0": lambda n, r: as_text([n, *mapped(r, int, float)]),
    "all quoted": lambda n, r: as_text([n, *r], quoting=csv.QUOTE_ALL),
    "crlf and bom": lambda n, r: "\ufeff" + as_text([n, *r], end="\r\n"),
    "blank lines": lambda n, r: as_text([[], n, r[0], [], [" "], [""] * len(n), *r[1:], []]),
    "title": lambda n, r: "Export of 2024, part 1\n\n" + as_text([n, *r]),
    "padded title": lambda n, r: as_text([["Clicks", *[""] * (len(n) - 1)], n, *r], ";"),
    "no last line end": lambda n, r: as_text([n, *r]).rstrip("\n"),
    "joined files": lambda n, r: as_text([n, *r[:2], n, *r[2:]]),
    "gzip": lambda n, r: gzip.compress(as_text([n, *r]).encode()),
    "parquet": as_parquet,
    "parquet of floats": lambda n, r: as_parquet(n, mapped(r, int, float)),
}
WITHOUT_HEADER = {
    "bare tabs": lambda n, r: as_text(r, "\t"),
    "bare double colons": lambda n, r: as_text(r, "::"),
    "bare with index": lambda n, r: as_text([[i, *row] for i, row in enumerate(r)]),
    "bare with title": lambda n, r: "My export\n" + as_text(r, ";"),
    "bare with a last delimiter": lambda n, r: as_text([[*row, ""] for row in r], "\t"),
    "numbered header": lambda n, r: as_text([range(len(n)), *r]),
}


def save(content, name="input"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def converted(kind, content, *flags):
    assert tool("convert", kind, save(content), "--output=out.file", *flags) == 0
    return {
        name: [bag.tolist() for bag in np.split(c.keys, np.cumsum(c.lengths))[:-1]]
        if isinstance(c, Bags)
        else c.tolist()
        for name, c in data.read("out.file").items()
    }


def expected_criteo(rows, labelled=True):
    keys = [
        [[s << 40 | (int(id_, 16) + 1 if id_ else 0)] for s, id_ in enumerate(row[14:])]
        for row in rows
    ]
    columns = {"keys": keys, "floats": [[n or 0 for n in row[1:14]] for row in rows]}
    return columns | ({"labels": [row[0] for row in rows]} if labelled else {})


@pytest.fixture(params=[*WITH_HEADER, *WITHOUT_HEADER])
def saved(request, here):
    return (WITH_HEADER | WITHOUT_HEADER)[request.param]


def test_criteo_as_saved(saved):
    assert converted("criteo", saved(CRITEO_NAMES, criteo_rows())) == expected_criteo(criteo_rows())


def test_criteo_without_labels_as_saved(saved):
    content = saved(CRITEO_NAMES[1:], [row[1:] for row in criteo_rows()])
    assert converted("criteo", content) == expected_criteo(criteo_rows(), labelled=False)


def test_movielens_as_saved(saved):
    # Users 3 and 7 become 0 and 1; films 10, 30, 50 and 99 become 0 to 3.
    training, held_out = [(0, 2), (0, 3), (1, 0), (1, 2)], [(0, 0), (1, 1)]
    got = converted("movielens", saved(RATING_NAMES, rating_rows()))
    assert got == {"keys": [[[user], [item]] for user, item in training + held_out]}
    assert open_data_file("out.file").array("item_ids").tolist() == [10, 30, 50, 99]


@pytest.fixture(scope="module")
def expected_table(cluster):
    """The keys come from TensorFlow's own fingerprint, which a served model will compute."""
    import tensorflow as tf

    def key(slot, value):
        return int(
            tf.bitcast(tf.fingerprint([f"{slot}:{'' if value is None else value}"]), tf.int64)[0]
        )

    return {
        "keys": [[[key(0, row[1])], [key(1, row[2])]] for row in TABLE_ROWS],
        "floats": [[float(np.float32(row[3] or 0))] for row in TABLE_ROWS],
        "labels": [row[0] for row in TABLE_ROWS],
        "weights": [row[5] for row in TABLE_ROWS],
        "list_0": [
            [key(2, tag) for tag in row[4].split("|")] if row[4] else [] for row in TABLE_ROWS
        ],
    }


@pytest.mark.parametrize("how", WITH_HEADER)
def test_table_as_saved(here, expected_table, how):
    assert (
        converted("table", WITH_HEADER[how](TABLE_NAMES, TABLE_ROWS), *TABLE_FLAGS)
        == expected_table
    )


@pytest.mark.parametrize("header", [[], [TABLE_NAMES]])
def test_table_columns_by_number(here, expected_table, header):
    flags = ["--label=1", "--categorical=2-3", "--numeric=4", "--multi_valued=5", "--weight=6"]
    assert converted("table", as_text(header + TABLE_ROWS), *flags) == expected_table


@pytest.mark.parametrize(
    "spell", [str, ";".join, ", ".join, list, lambda tags: str(np.array(tags))]
)
def test_lists_as_people_write_them(here, expected_table, spell):
    rows = [[*row[:4], spell(row[4].split("|") if row[4] else []), *row[5:]] for row in TABLE_ROWS]
    content = as_parquet(TABLE_NAMES, rows) if spell is list else as_text([TABLE_NAMES, *rows])
    assert converted("table", content, *TABLE_FLAGS) == expected_table


def test_lists_of_numbers_with_spaces_or_a_chosen_separator(here):
    def lists(cell, *flags):
        return converted("table", f"y,ids\n1,{cell}\n", "--label=y", "--multi_valued=ids", *flags)[
            "list_0"
        ]

    assert (
        lists("1|22") == lists("1 22") == lists("[ 1 22]") == lists("1.0/22", "--list_separator=/")
    )
    assert len(lists("1|22")[0]) == 2


def test_records_survive_chunk_boundaries(here, expected_table, monkeypatch, refused):
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 7)
    content = as_text([TABLE_NAMES, *TABLE_ROWS]).replace('"5"" disk"', '5" disk')
    assert converted("table", content, *TABLE_FLAGS) == expected_table
    bad = save(content + "\n1,2,x,cheap,,1,\n")
    assert "line 8, column 4 (price): 'cheap'" in refused(
        "convert", "table", bad, "--output=x", *TABLE_FLAGS
    )


def test_movielens_sorts_in_runs_and_reads_dates(here, monkeypatch):
    random = np.random.default_rng(0)
    rows = [[u, i, 3, 964_000_000 + t] for u, i, t in random.integers(0, [30, 50, 10**6], (500, 3))]
    whole = converted("movielens", as_text(rows))
    monkeypatch.setattr(by_user, "_SORTED_AT_ONCE", 40)
    dated = [[*row[:3], str(np.datetime64(int(row[3]), "s"))] for row in rows]
    assert converted("movielens", as_text([RATING_NAMES, *dated])) == whole


def test_movielens_follows_other_names(here):
    rows = [[item, user, rating, time] for user, item, rating, time in rating_rows()]
    renamed = converted(
        "movielens", as_text([["book_id", "user_id", "rating", "unix_timestamp"], *rows])
    )
    assert renamed == converted("movielens", as_text(rating_rows()))


def test_first_rows_with_gaps_or_a_last_delimiter_are_data(here):
    flags = ["--categorical=1,2", "--numeric=3"]
    assert converted("table", "u,c,p\na,b,NA\nc,d,NA\ne,f,1\n", *flags)["floats"] == [[0], [0], [1]]
    assert converted("table", "y,a\n1,x,\n0,z,\n", "--label=y", "--categorical=a")["labels"] == [
        1,
        0,
    ]


def test_files_with_other_columns_are_not_read_together(here):
    for order in ("p,q", "q,p"):
        tool(
            "convert",
            "table",
            save("a,p,q\nx,1,2\n"),
            "--categorical=a",
            f"--numeric={order}",
            f"--output={order}",
        )
    with pytest.raises(DenseDemoError, match="do not mean the same"):
        open_files(["p,q", "q,p"], Peers())


def test_buckets_fold_keys_into_a_stated_range(here):
    raw = np.array(expected_criteo(criteo_rows())["keys"])[:, :, 0] % 2**40
    got = np.array(converted("criteo", as_text(criteo_rows()), "--buckets_per_slot=10")["keys"])
    np.testing.assert_array_equal(got[:, :, 0], np.arange(26) * 10 + raw % 10)
    assert open_data_file("out.file").schema.key_ranges[-1] == (250, 260)


def test_files_converted_apart_agree_with_files_converted_together(here):
    rows = criteo_rows()
    names = [
        save(as_text(rows[:5], "\t"), "day_2"),
        save(as_parquet(CRITEO_NAMES, rows[5:]), "day_10"),
    ]
    assert tool("convert", "criteo", "day_*", "--output=all.file") == 0
    apart = [key for name in names for key in converted("criteo", Path(name).read_bytes())["keys"]]
    assert data.read("all.file")["keys"].tolist() == apart
    assert open_data_file("all.file").schema.key_ranges is None


@pytest.mark.parametrize(
    ("column", "cell", "complaint"),
    [
        (0, 2, "column 1 (label): '2' is not a label"),
        (0, None, "column 1 (label): '' is not a label"),
        (3, "12x", "column 4 (I3): '12x' is not a finite number"),
        (3, "3.157", "column 4 (I3): '3.157' is not clear: the point may mark thousands"),
        (3, "inf", "column 4 (I3): 'inf' is not a finite number"),
        (20, "1.23E+45", "column 21 (C7): '1.23E+45' is not an id"),
        (20, "123456789", "column 21 (C7): '123456789' is not an id"),
        (slice(30, None), [], "column 31: the row has 30 columns, not 40"),
    ],
)
def test_a_bad_row_is_located_or_counted(here, refused, capsys, column, cell, complaint):
    rows = criteo_rows()
    rows[6][column] = cell
    content = "Title\n" + as_text([CRITEO_NAMES, *rows[:3], [], *rows[3:]])
    assert f"input, line 10, {complaint}" in refused(
        "convert", "criteo", save(content), "--output=x"
    )
    assert converted("criteo", content, "--skip_bad_rows") == expected_criteo(rows[:6] + rows[7:])
    assert "Skipped 1 bad row." in capsys.readouterr().err


def test_inputs_that_cannot_be_converted(here, refused):
    whole, table = as_text(criteo_rows()), as_text([TABLE_NAMES, *TABLE_ROWS])
    late_labels = as_text([[None, *row[1:]] for row in criteo_rows(300)]) + whole
    cases = [
        ("criteo", "", [], "is empty"),
        ("criteo", as_text([CRITEO_NAMES]), [], "no good row"),
        ("criteo", table, [], "convert table"),
        ("criteo", gzip.compress(whole.encode())[:-200], [], "cut short"),
        ("criteo", as_parquet(CRITEO_NAMES, criteo_rows())[:-9], [], "cut short"),
        ("criteo", as_text([row[:-1] for row in criteo_rows()]), [], "a column is missing"),
        ("criteo", late_labels, [], "line 301, column 1"),
        ("criteo", as_text([[i, *r[1:]] for i, r in enumerate(criteo_rows(2))]), [], "--labels=no"),
        ("movielens", "1,2,3,4\n1,two,3,4\n", [], "line 2, column 2: 'two' is not a whole number"),
        ("table", table, ["--label=click", "--categorical=user"], "Its columns are: Clicked, user"),
        ("table", table, ["--label=clicked", "--categorical=clicked"], "also named as a feature"),
        ("table", table, ["--categorical=user", "--weight=price"], "'' is not a finite number"),
        (
            "table",
            "a;x\nu;1,5\nv;1.200\n",
            ["--categorical=a", "--numeric=x"],
            "may mark thousands",
        ),
        (
            "table",
            "a,x\nu,1\n",
            ["--label=y", "--categorical=a", "--numeric=x"],
            "leave out --label",
        ),
        ("table", table + '1,"2\n', TABLE_FLAGS, "line 7: the row never ends"),
        (
            "table",
            'a\tb\n1\t"Al\n2\tx\n3\t12" single\n',
            ["--categorical=b"],
            "line 2: the row never",
        ),
        ("table", b"PK\x03\x04 and so on", TABLE_FLAGS, "save it as CSV"),
    ]
    for kind, content, flags, phrase in cases:
        assert phrase in refused("convert", kind, save(content), "--output=x", *flags)
    assert "also an input" in refused("convert", "criteo", save(whole), "--output=input")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [case("criteo", release=True), "table"])
def test_ten_times_the_rows_take_no_more_memory(here, kind):
    flags = ["--label=1", "--numeric=2-5", "--categorical=15-18", "--multi_valued=19"] * (
        kind == "table"
    )
    peaks = []
    for copies in (50, 500):
        save(as_text(criteo_rows(1000)) * copies)
        peaks.append(
            processes.peak_private_mb(
                "-m", "densedemo", "convert", kind, "input", "--output=x", *flags
            )
        )
        assert open_data_file("x").samples == 1000 * copies
    assert peaks[1] < min(1.25 * peaks[0], 500)
