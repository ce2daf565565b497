"""Columns go by their whole names or by flags, and the converter asks where two fit."""

import pyarrow as pa
import pytest

from densedemo.data.format.datafile import open_data_file
from tests.data.test_convert import (
    CRITEO_NAMES,
    as_text,
    converted,
    criteo_rows,
    expected_criteo,
    save,
)
from tests.data.test_keys import parquet
from tests.support.data import tool

# One user's rows. Item 10 is the latest by `time`, and 11 by `other`.
COLUMNS = {
    "user": [1, 1, 1],
    "item": [10, 11, 12],
    "rating": [4, 4, 5],
    "time": [1600000300, 1600000200, 1600000100],
    "other": ["1990-01-01", "1999-01-01", "1995-01-01"],
    "row": [1, 2, 3],
    "blank": ["", "", ""],
}


def log(header, order):
    rows = zip(*(COLUMNS[name] for name in order.split()), strict=True)
    return as_text([header.split(), *rows] if header else rows)


def held_out(content, *flags):
    ((_,), (item,)) = converted("movielens", content, *flags)["keys"][-1]
    file = open_data_file("out.file")
    assert (file.array("user_ids").tolist(), file.array("item_ids").tolist()) == ([1], [10, 11, 12])
    return 10 + item


@pytest.mark.parametrize(
    ("header", "order"),
    [
        ("userId movieId release_date rating timestamp", "user item other rating time"),
        ("user_id:token item_id:token timestamp:float rating:float", "user item time rating"),
        ("item_id:token user_id:token timestamp:float", "item user time"),
        ("movie movieId userId rated_at", "other item user time"),
        ("id wine user stars time", "row item user rating time"),
        ("item user rating time", "row item user rating time"),  # as R writes it
        ("item user rating time", "item user rating time blank"),
    ],
)
def test_ratings_go_by_their_header(here, header, order):
    assert held_out(log(header, order)) == 10


@pytest.mark.parametrize(
    ("header", "order", "complaint", "flags"),
    [
        ("user item date timestamp", "user item other time", "date (3), timestamp (4)", "--time=4"),
        ("user item watch_time", "user item time", "--time=none", "--time=watch_time"),
        ("user customer item time", "user row item time", "with --user", "--user=user"),
        ("user visit_id wine time", "user row item time", "with --item", "--item=wine"),
        ("a b time rating", "user item time rating", "--user and --item", "--user=a --item=b"),
        ("", "user item rating time row row", "--user=1", "--user=1 --item=2 --time=4"),
        ("Nutzer Titel Zeit", "user item time", "--user and --item", "--user=1 --item=2 --time=3"),
        ("", "row item time rating", "--user=1", None),
        (
            "user item rating time",
            "user item rating time row row",
            "4 names for 6 columns",
            "--user=1 --item=2 --time=4",
        ),
    ],
)
def test_ratings_in_doubt_get_advice_that_works(here, refused, header, order, complaint, flags):
    content = log(header, order)
    assert complaint in refused("convert", "movielens", save(content), "--output=x")
    assert not flags or held_out(content, *flags.split()) == 10


def test_the_chosen_columns_are_printed(here, capsys):
    content = log("user item release_date", "user item other")
    assert held_out(content, "--time=none") == 12
    assert "user = user (1); item = item (2); rating = none; time = none" in capsys.readouterr().out
    converted("table", content, "--categorical=ITEM,1")
    assert "categorical = item (2), user (1)" in capsys.readouterr().out
    converted("criteo", as_text(criteo_rows()))
    assert "no header: label = column 1; counts = column 2 to column 14" in capsys.readouterr().out


def test_logs_with_and_without_times_are_not_put_in_one_order(here):
    names = save(log("", "user item rating time"), "a"), save(log("user item", "user item"), "b")
    assert tool("convert", "movielens", *names, "--output=x") == 1
    assert tool("convert", "movielens", *names, "--output=x", "--time=none") == 0


@pytest.mark.parametrize(
    "times",
    [
        ["2020-01-01 10:00:00.900", "2020-01-01 10:00:00.100", "2020-01-01 10:00:00"],
        ["2020-01-01T10:00:00.000000002Z", "2020-01-01T11:00:00.000000001+01:00", "2020-01-01"],
        ["2020-01-01 10:00:00,5", "2020-01-01 10:00", "2020-01-01 10:00:00.25 UTC"],
        ["1600000000.000000002", "1600000000.000000001", "1600000000"],
        ["1600000000000000002", "1600000000000000001", "1.6e18"],
        pa.array([1600000000000000002, 1600000000000000001, 0], pa.timestamp("ns", "UTC")),
    ],
)
def test_fractions_of_a_second_decide(here, times):
    assert held_out(parquet(user=COLUMNS["user"], item=COLUMNS["item"], time=times)) == 10


def test_a_date_that_does_not_exist_is_a_bad_row(here, refused):
    name = save("user,item,time\n1,2,2020-01-01\n1,3,2020-13-01\n")
    assert "line 3, column 3 (time)" in refused("convert", "movielens", name, "--output=x")


def test_ratings_with_ids_in_exponent_form(here):
    assert held_out("user,item,time\n1,1e+01,3\n1.0,1.1E1,2\n1,12,1\n") == 10


def test_criteo_goes_by_typed_names(here):
    rows = [[f"{name}:token" for name in CRITEO_NAMES], *criteo_rows()]
    assert converted("criteo", as_text(row[::-1] for row in rows)) == expected_criteo(rows[1:])


@pytest.mark.parametrize("names", [["click", "label"], ["is_weekend", "outcome"]])
def test_criteo_asks_which_of_two_is_the_label(here, refused, names):
    rows = criteo_rows()
    content = as_text([names + CRITEO_NAMES[1:], *([1 - row[0], *row] for row in rows)])
    assert "--label_column" in refused("convert", "criteo", save(content), "--output=x")
    assert converted("criteo", content, f"--label_column={names[1]}") == expected_criteo(rows)


def test_criteo_does_not_go_by_place_against_its_header(here, refused):
    order = [0, 2, 1, *range(3, 40)]
    names = [name.replace("I13", "extra") for name in CRITEO_NAMES]
    content = as_text([row[i] for i in order] for row in [names, *criteo_rows()])
    assert "--numeric" in refused("convert", "criteo", save(content), "--output=x")
    assert converted("criteo", content, "--numeric=3,2,4-14") == expected_criteo(criteo_rows())


def test_a_number_must_pick_the_same_column_in_each_file(here, refused):
    names = save("u,i\n1,2\n", "a"), save("i,u\n2,1\n", "b")
    message = refused("convert", "table", *names, "--output=x", "--categorical=1,2")
    assert "u (1) in a and i (1) in b" in message
