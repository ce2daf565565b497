"""The converted copies of logs that are read as they are."""

import gc
import os
import stat
from pathlib import Path

import numpy as np
import pytest

import densedemo
from densedemo import files
from densedemo.data.converters.cache import Cache
from densedemo.data.converters.cached_logs import ConvertedLog
from densedemo.data.converters.findings import Findings
from tests.support import data, lake


@pytest.fixture
def read_log(here, cluster, monkeypatch):
    monkeypatch.setenv("DENSEDEMO_CACHE", str(here / "cache"))
    Path("log.csv").write_text("y,user\n" + "".join(f"{i % 2},{i}\n" for i in range(100)))

    def read():
        reader = densedemo.Reader("log.csv", 100, features={"label": "y", "categorical": "user"})
        return np.ravel(next(reader.train())[0]["user"]).tolist()

    umask = os.umask(0)
    yield read
    os.umask(umask)


def test_only_its_user_can_read_a_copy(read_log):
    Path("cache/data").mkdir(parents=True)  # open to all
    read_log()
    (copy,) = Path("cache/data").glob("*.file")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (copy, copy.parent)] == [0o600, 0o700]


def test_another_users_folder_is_not_used(here, monkeypatch):
    monkeypatch.setenv("DENSEDEMO_CACHE", str(here))
    assert files.private_cache_dir("data") == here / "data"
    other = os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: other)
    assert files.private_cache_dir("data") == here / f"data-{other}"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: data.flip_bit(path, 30),
        lambda path: data.flip_bit(path, 4500),
        lambda path: os.truncate(path, 4500),
        lambda path: os.truncate(path, 0),
    ],
    ids=["header", "samples", "cut short", "emptied"],
)
def test_a_sound_copy_is_reused_and_a_damaged_one_made_again(read_log, capsys, damage):
    keys = read_log()
    (copy,) = Path("cache/data").glob("*.file")
    os.link(copy, "first")
    assert read_log() == keys and copy.samefile("first")
    damage(copy)
    assert read_log() == keys and not copy.samefile("first")
    assert "is damaged. It is made again" in capsys.readouterr().err


@pytest.fixture
def read_days(here, cluster, monkeypatch):
    """Returns a function that makes a Reader of the folder `log`, and tells which days it has converted."""
    monkeypatch.setenv("DENSEDEMO_CACHE", str(here / "cache"))
    converted, convert = [], ConvertedLog._convert

    def noting(self, file, *arguments):
        converted.append(dict(file.partition)["day"][-1])
        return convert(self, file, *arguments)

    monkeypatch.setattr(ConvertedLog, "_convert", noting)

    def read(folder="log", **options):
        converted.clear()
        reader = densedemo.Reader(folder, 10, features=lake.FEATURES, shuffle=True, **options)
        return reader, "".join(sorted(converted))

    return read


def test_a_new_day_is_the_only_one_that_is_converted(read_days):
    lake.write_days("log", lake.DAYS[:2])
    assert read_days(eval_where="day==2024-05-02")[1] == "12"
    lake.write_days("log", lake.DAYS[2:])
    reader, days = read_days(where="day>=2024-05-02", eval_where="day==2024-05-03")
    assert (days, reader.steps_per_epoch, reader.eval_samples) == ("3", 2, 20)
    reader, days = read_days()
    (joined,) = Path("cache/data").glob("joined-*.file")
    assert (days, joined.read_bytes()) == ("", lake.converted("log"))
    lake.write_days("log", lake.DAYS[:1], count=90)
    assert read_days()[1] == "1"


def test_a_config_may_skip_bad_rows_and_every_job_is_told(here, cluster, own_cache, capsys):
    lake.write("log/0", {"y": [0, 2, 1], "a": [1, 2, 3]})
    lake.write("log/1", {"y": [1], "a": [4], "new": [5]})
    features = {"label": "y", "categorical": "a,new"}
    with pytest.raises(densedemo.DenseDemoError, match="skip_bad_rows = true"):
        densedemo.Reader("log", 1, features=features)
    for _ in range(2):
        reader = densedemo.Reader("log", 1, features=features | {"skip_bad_rows": True})
        warnings = capsys.readouterr().err
        assert reader.steps_per_epoch == 3
        assert "Skipped 1 bad row" in warnings and "new is read as blank in 1 part" in warnings


def test_a_damaged_part_is_converted_again(read_days):
    lake.write_days("log")
    read_days(where="day==2024-05-02")
    data.flip_bit(next(Path("cache/data").glob("*.file")), 4500)
    assert read_days()[1] == "123"
    assert next(Path("cache/data").glob("joined-*.file")).read_bytes() == lake.converted("log")


def test_the_limit_evicts_the_longest_unused_and_nothing_that_is_held(
    read_days, monkeypatch, capsys
):
    lake.write_days("log")

    def use(day):
        days = read_days(where=f"day==2024-05-0{day}")[1]
        gc.collect()
        return days

    assert use(1) == "1"
    size = next(Path("cache/data").glob("*.file")).stat().st_size
    monkeypatch.setenv("DENSEDEMO_CACHE_GB", str(2.5 * size / 2**30))
    assert [use(day) for day in (2, 1, 3, 1, 2)] == ["2", "", "3", "", "2"]

    monkeypatch.setenv("DENSEDEMO_CACHE_GB", "0")
    other_job = Cache()
    about_to_be_used = other_job.entry("not yet made")
    other_job.hold([about_to_be_used])
    about_to_be_used.make(lambda path: path.write_text("rows") and Findings())
    running, _ = read_days()
    assert use(1) == "" and about_to_be_used.path.exists() and len(list(running.train())) == 6
    assert "Raise DENSEDEMO_CACHE_GB" in capsys.readouterr().err
    monkeypatch.setenv("DENSEDEMO_CACHE_GB", "much")
    with pytest.raises(densedemo.DenseDemoError, match="number of gigabytes"):
        read_days()


def test_a_log_that_was_refused_is_refused_again_from_the_cache(read_days):
    lake.write("log/day=2024-05-01/a", [row | {"seen": [99]} for row in lake.rows()])
    for _ in range(2):
        with pytest.raises(densedemo.DenseDemoError, match="ever a candidate"):
            read_days()
