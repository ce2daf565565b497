"""A folder is a table, as Spark, Hive, DuckDB and pandas write it."""

import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support import lake, processes
from tests.support.lake import columns, converted, key

pytestmark = pytest.mark.usefixtures("here")
CONVERT = ["convert", "table", "--output=x", "--by_name"]
ODD = ["a/b=c", "50% off", "é ?", "a+b", None]


@pytest.fixture
def whole():
    return converted(lake.write("whole.parquet", lake.rows()))


def assert_has_odd_values(folder):
    found = columns(folder, "--categorical=odd", "--numeric=n")
    assert dict(zip(found["n"], found["odd"], strict=True)) == {
        n: key("odd", value or "") for n, value in enumerate(ODD)
    }


def test_duckdbs_and_pandass_folders(whole):
    import duckdb

    lake.write("odd.parquet", {"odd": ODD, "n": range(len(ODD))})
    duckdb.execute("set threads = 1")
    for name, column in (("whole", "day"), ("odd", "odd")):
        duckdb.execute(
            f"copy (from '{name}.parquet') to 'duck_{name}' (format parquet, partition_by {column})"
        )
        # pandas calls this for `partition_cols`.
        pq.write_to_dataset(
            pq.read_table(f"{name}.parquet"), f"arrow_{name}", [column], use_threads=False
        )
    for writer in ("duck", "arrow"):
        assert converted(f"{writer}_whole") == whole
        assert_has_odd_values(f"{writer}_odd")


SPARK = """
from pyspark.sql import SparkSession, functions
spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").config(
    "spark.driver.host", "127.0.0.1").config("spark.driver.bindAddress", "127.0.0.1").getOrCreate()
whole = spark.read.parquet("whole.parquet")
whole.write.partitionBy("day").parquet("parquet")
whole.where("day < '2000'").drop("day").write.parquet("parquet/day=2024-04-30")
whole.write.partitionBy("day").orc("orc")
spark.read.parquet("odd.parquet").write.partitionBy("odd").parquet("odd")
tags = functions.map_from_arrays("tags", "scores")
user = functions.struct("user").alias("s")
whole.where("size(tags) = 1").select(tags.alias("tags"), user).write.parquet("nested")
"""


@pytest.mark.release
def test_sparks_folders(whole):
    processes.require(shutil.which("java"), "Java")
    lake.write("odd.parquet", {"odd": ODD, "n": range(len(ODD))})
    processes.python("-c", SPARK, SPARK_LOCAL_IP="127.0.0.1", LC_ALL="C.UTF-8")
    assert Path("parquet/_SUCCESS").exists() and any(Path("parquet").rglob(".*.crc"))
    assert converted("parquet") == whole and converted("orc") == whole
    assert_has_odd_values("odd")
    ones = [row for row in lake.rows() if len(row["tags"]) == 1]
    assert columns("nested", "--multi_valued=tags", "--categorical=s.user") == {
        "s.user": [key("s.user", row["user"] or "") for row in ones],
        "tags": [[key("tags", row["tags"][0])] for row in ones],
        "tags.value": [row["scores"] for row in ones],
    }


def test_markers_checksums_and_empty_parts_are_passed_over(whole):
    day = Path(lake.write_days("log"), "day=2024-05-02")
    for name in (
        "_SUCCESS",
        ".part-0.parquet.crc",
        "_temporary/0/part-9.parquet",
        "_committed_1",
        "b._COPYING_",
    ):
        (day / name).parent.mkdir(parents=True, exist_ok=True)
        (day / name).write_text("not rows")
    (day / "part-1.parquet").touch()
    lake.write(day / "part-2.parquet", pq.read_table(day / "part-0.parquet", partitioning=None)[:0])
    lake.write(day / "part-3.parquet", {})
    for name in ("log", "log/", "log/day=*", "log/*/*", "log/day=2024-05-0{1..3}"):
        assert converted(name) == whole


def test_parts_may_differ_in_order_widths_and_later_columns(capsys):
    lake.write("log/part-2", {"a": pa.array([1], pa.int8()), "y": [0], "s": [{"b": 1}]})
    later = {"s": [{"new": "x", "b": 2}], "y": [True], "v": [[1.0, 2.0]], "A": [2**40], "l": [[5]]}
    lake.write("log/part-10", later)
    flags = ["--label=y", "--categorical=a,s.new", "--vector=v", "--multi_valued=l"]
    assert columns("log", *flags) == {
        "a": [key("a", 1), key("a", 2**40)],
        "s.new": [key("s.new", ""), key("s.new", "x")],
        "l": [[], [key("l", 5)]],
        "v": [[0, 0], [1, 2]],
        "y": [0, 1],
    }
    assert "Column v is read as blank in 1 part without it" in capsys.readouterr().err


def test_what_is_no_table_is_refused(refused):
    lake.write_days("log")
    assert "no column 'usr'" in refused(*CONVERT, "log", "--categorical=usr")
    assert "no column 'dy'" in refused(*CONVERT, "log", "--categorical=user", "--where=dy>1")
    assert "no good row with day>2030-01-01" in refused(
        *CONVERT, "log", "--categorical=user", "--where=day>2030-01-01"
    )
    assert "named twice" in refused(*CONVERT, "log", "log/*01", "--categorical=user")
    Path("log/notes.csv").write_text("what,when\nloaded,1\n")
    assert "hardly a part" in refused(*CONVERT, "log", "--categorical=user")
    lake.write("log/_delta_log/0.checkpoint.parquet", {"a": [1]})
    assert "Delta Lake" in refused(*CONVERT, "log", "--categorical=user")
    Path("none/_SUCCESS").parent.mkdir()
    Path("none/_SUCCESS").touch()
    assert "holds no file with rows" in refused(*CONVERT, "none", "--categorical=user")


def test_a_day_that_where_leaves_out_is_not_read(refused):
    lake.write_days("log")
    expected = converted(lake.write("kept.parquet", lake.rows()[20:40]))
    for day in ("01", "03"):
        os.truncate(f"log/day=2024-05-{day}/part-0.parquet", 99)
    assert converted("log", "--where=day>2024-05-01 and day!=2024-05-03") == expected
    assert "cut short" in refused(*CONVERT, "log", "--categorical=user")


def test_a_path_wins_over_a_files_own_column_only_below_the_named_folder():
    lake.write("log/day=1/a", {"day": [1, 2, 2], "n": [0, 1, 2]})
    lake.write("log/day=2/a", {"n": [3]})
    for name, day, rows in [
        ("log", 1, [0, 1, 2]),
        ("log", 2, [3]),
        ("log/*", 1, [0]),
        ("log/*/a", 2, [1, 2, 3]),
    ]:
        found = columns(name, "--categorical=day", "--numeric=n", f"--where=day=={day}")
        assert found == {"day": [key("day", day)] * len(rows), "n": rows}


@pytest.mark.parametrize(
    ("log", "inside", "kind"),
    [
        ("_delta_log/0.json", "", "Delta Lake"),
        (".hoodie/hoodie.properties", "", "Hudi"),
        ("_spark_metadata/0", "", "Spark stream"),
        ("metadata/v1.metadata.json", "/data", "Iceberg"),
    ],
)
def test_no_way_of_naming_a_table_with_deleted_rows_gets_past(refused, log, inside, kind):
    lake.write(f"t/{log}", {})
    for part in ("day=1/a", "day=1/b"):
        lake.write(f"t{inside}/{part}.parquet", {"a": [1]})
    for name in ("", "/day=*", "/day=1", "/**/*.parquet"):
        assert kind in refused(*CONVERT, f"t{inside}{name}", "--categorical=a")
    assert columns(f"t{inside}/day=1/a.parquet", "--categorical=a") == {"a": [key("a", 1)]}


def test_zeros_before_a_number_count_only_in_quotes():
    for n, hour in enumerate(["01", "1", "07", "10"]):
        lake.write(f"log/hour={hour}/a", {"n": [n], "h": [int(hour)]})
    for where, rows in {
        "hour==1": [0, 1],
        "hour==7": [2],
        "hour!=01": [2, 3],
        'hour=="01"': [0],
        "h==07": [2],
    }.items():
        assert columns("log", "--categorical=h", "--numeric=n", f"--where={where}")["n"] == rows


@pytest.mark.parametrize(
    ("rows", "flags"),
    [
        (["a,b,c", "d,,", "e,f,g"], ["--categorical=y,u,t"]),
        (["1,u1,a", "0,u2,b", "1,u4,a;b"], ["--label=y", "--categorical=u,t"]),
        (["1\1a\1null", "0\1b\1p\2q", "1\1c\1a, b"], ["--label=y", "--multi_valued=t"]),
    ],
)
def test_text_gives_the_same_however_it_is_divided(rows, flags):
    Path("whole").write_text("\n".join(rows))
    expected = columns("whole", "--column_names=y,u,t", *flags)
    assert len(expected["t"]) == len(rows)
    for cut in (1, 2):
        Path(f"log{cut}").mkdir()
        for number, part in enumerate((rows[:cut], rows[cut:])):
            Path(f"log{cut}/{number}").write_text("\n".join(part))
        assert columns(f"log{cut}", "--column_names=y,u,t", *flags) == expected


def test_padding_is_judged_on_the_whole_log():
    lists = [[1, 0, 2], [3, 4]] * 11_000
    lake.write("log/0", {"l": lists})
    lake.write("log/1", {"l": [[5, 0, 0]] * 10_010})
    assert len(columns("log", "--multi_valued=l")["l"]) == 32_010


def test_a_row_whose_only_value_is_in_its_path_is_a_sample():
    lake.write("log/day=1/a", {"y": [None, 1], "z": [None, 0]})
    assert len(columns("log", "--categorical=day", "--label=y,z")["day"]) == 2


def test_only_the_columns_and_row_groups_that_are_needed_are_read(refused):
    table = {"n": range(30), "s": [{"unused": i, "used": i} for i in range(30)]}
    footer = pq.read_metadata(lake.write("log", table, row_group_size=10, use_dictionary=False))
    content = bytearray(Path("log").read_bytes())
    for group, leaf in [(0, 0), (0, 2), (1, 1), (2, 0), (2, 2)]:
        start = footer.row_group(group).column(leaf).data_page_offset
        content[start : start + 20] = bytes(20)
    Path("log").write_bytes(content)
    for where, rows in {"n>=12 and n<20": range(12, 20), "n==15": [15]}.items():
        found = columns("log", "--categorical=s.used", f"--where={where}")
        assert found == {"s.used": [key("s.used", i) for i in rows]}
    assert "corrupt" in refused(*CONVERT, "log", "--categorical=s.used")


def test_statistics_never_change_which_rows_pass():
    random = np.random.default_rng(0)
    numbers = np.sort(random.integers(0, 6, 40))
    table = {
        "id": range(40),
        "n": pa.array(numbers, mask=np.arange(40) == 9),
        "text": [str(10**n) for n in numbers],
        "time": np.datetime64("2024-05-01T00:00", "ms") + numbers * np.timedelta64(10, "h"),
    }
    lake.write("with", table, row_group_size=4)
    lake.write("without", table, row_group_size=4, write_statistics=False)
    values = {"n": ["1", "2.5"], "text": ["200", "100"], "time": ["2024-05-02", "2024-05-01 20:00"]}
    for column, (first, second) in values.items():
        tests = [f"{column}{op}{first}" for op in ("<", ">=", "!=")]
        for where in [
            *tests,
            *(f"{column}{op}{second}" for op in ("<=", ">")),
            f"{column}=={min(first, second)}",
        ]:
            flags = ["--categorical=id", f"--where={where}", "--skip_bad_rows"]
            assert columns("with", *flags) == columns("without", *flags), where


def test_a_bad_row_is_named_by_its_place_in_its_part(refused):
    lake.write("log/day=1/a", {"n": range(30), "y": [0] * 25 + [2] * 5}, row_group_size=10)
    message = refused(*CONVERT, "log", "--categorical=day", "--label=y", "--where=n>=20")
    assert "log/day=1/a, row 26, column 2 (y): '2' is not a label" in message
