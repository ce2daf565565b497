"""The pieces of a log are converted apart, and no result shows how many took part."""

import sys
from pathlib import Path

import pyarrow as pa
import pytest

from densedemo.data.converters import pieces
from densedemo.data.format import segments
from tests.support import data, lake, processes
from tests.support.lake import converted

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(autouse=True)
def a_piece_for_each_row_group(monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_VALUES", 1)
    monkeypatch.setattr(segments, "_LARGE_ARRAY", 100)


@pytest.mark.parametrize(
    "flags", [[], ["--buckets_per_slot=9", "--id_column=user", "--group=user"]]
)
def test_the_bytes_do_not_depend_on_the_pieces_or_the_threads(monkeypatch, flags):
    expected = converted(lake.write("one", lake.rows()), *flags)
    lake.write("many", lake.rows(), row_group_size=7)
    cores = pa.cpu_count()
    try:
        for threads in (1, 5):
            pa.set_cpu_count(threads)
            assert converted("many", *flags) == expected
    finally:
        pa.set_cpu_count(cores)


def test_a_log_of_lists_alone_is_joined_too():
    lake.write("log", {"a": [[1], [], [2, 3]]}, row_group_size=1)
    assert list(map(len, lake.columns("log", "--multi_valued=a")["a"])) == [1, 0, 2]


def convert(table, *flags):
    return data.tool(
        "convert", "table", lake.write("log", table, row_group_size=3), "--output=x", *flags
    )


@pytest.mark.parametrize(
    ("table", "flags", "phrase"),
    [
        ({"a": ["x,y"] * 3 + ["x,y|z"]}, [], "would part the items"),
        ({"a": [[i, 5 if i % 2 else 9, 9, 9] for i in range(10, 40)]}, [], "look padded"),
        (
            {"a": [["p"]] * 30, "b": ["q"] * 30, "y": [1] * 30},
            ["--categorical=b", "--share=b,a", "--label=y"],
            "ever a candidate",
        ),
    ],
)
def test_what_no_piece_shows_alone_is_refused(capsys, table, flags, phrase):
    assert convert(table, "--multi_valued=a", *flags) == 1
    assert phrase in capsys.readouterr().err


def test_a_history_may_meet_its_candidates_in_another_piece():
    table = {"a": [["p"]] * 30, "b": ["q"] * 29 + ["p"], "y": [1] * 30}
    table["a"][-3:] = [["r"]] * 3
    assert convert(table, "--multi_valued=a", "--categorical=b", "--share=b,a", "--label=y") == 0


def test_counts_and_key_versions_are_those_of_all_pieces(capsys):
    table = {"a": ["x"] * 8 + ["1e+05"], "y": [0, 2, 0] * 3}
    assert convert(table, "--categorical=a", "--label=y", "--skip_bad_rows") == 0
    output = capsys.readouterr()
    assert (
        "Skipped 3 bad rows. The first: log, row 2" in output.err
        and "--key_version=1" in output.out
    )


@pytest.mark.slow
def test_ranks_of_mpiexec_write_the_same_bytes_or_one_error():
    expected = converted(lake.write_days("log"))
    launch = processes.launcher("run_sok_mpi", 3)
    convert = [sys.executable, "-m", "densedemo", "convert", "table", "--features=lake.toml"]
    done = processes.run([*launch, *convert, "log", "--output=mpi.file"])
    assert Path("mpi.file").read_bytes() == expected and done.stdout.count("Wrote") == 1

    lake.write("log/day=2024-05-04/bad", [lake.rows()[1] | {"click": 5}])
    done = processes.run([*launch, *convert, "log", "--output=bad.file"], check=False)
    processes.assert_one_clear_error(done, "day=2024-05-04/bad, row 1", "'5' is not a label")
    assert not Path("bad.file").exists()

    # Ranks with commands of their own convert apart, and so does a command that one rank alone starts.
    own = 'exec "$@" log/*0$((OMPI_COMM_WORLD_RANK + 1)) --output=$OMPI_COMM_WORLD_RANK.file'
    only = '[ $OMPI_COMM_WORLD_RANK = 0 ] && "$@" log/*01 --output=only.file; true'
    for script in (own, only):
        processes.run(
            [*processes.launcher("run_sok_mpi", 2), "sh", "-c", script, "-", *convert], timeout=60
        )
    assert [len(data.read(f"{name}.file")["keys"]) for name in (0, 1, "only")] == [20] * 3
