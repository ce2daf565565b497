"""Each feature gets the column that the user meant, and a header is never a sample."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from densedemo.data.batches.base import Peers
from densedemo.data.batches.fileset import open_files
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.table import like
from densedemo.data.format.datafile import open_data_file
from densedemo.errors import DenseDemoError
from tests.data import test_named_features as named
from tests.data.test_convert import converted, save
from tests.data.test_keys import key, parquet
from tests.support.data import tool

pytestmark = pytest.mark.usefixtures("here")


def first_keys(content, *flags):
    return [row[0][0] for row in converted("table", content, *flags)["keys"]]


def test_digits_that_are_a_name_and_a_number_are_not_guessed(refused):
    content = "0,1,2\n1,u,i\n0,v,j\n"
    for more in ([], ["--by_name"]):
        message = refused("convert", "table", save(content), "--categorical=2", *more, "--output=x")
        assert "Write column_3 or column_2" in message
    assert first_keys(content, "--categorical=column_2") == [key("u"), key("v")]
    assert first_keys(content, "--label=0", "--categorical=2") == [key("i"), key("j")]


@pytest.mark.parametrize("name", ["1-2", "a,b"])
def test_a_name_that_looks_like_several_columns_is_one(name):
    got = converted("table", f'a,b,"{name}"\n1,2,3\n', f"--numeric={name}", "--categorical=a")
    assert got["floats"] == [[3]]


def test_columns_of_one_name_keep_their_places_in_parquet():
    columns = [[1], [2], [3], [{"c": 4}], [5]]
    pq.write_table(pa.table(columns, names=["a", "n", "a", "b", "b.c"]), "log")
    got = converted("table", Path("log").read_bytes(), "--numeric=3,2,1,5", "--categorical=n")
    assert got["floats"] == [[3, 2, 1, 5]]


@pytest.mark.parametrize(
    ("header", "flags", "phrase"),
    [
        ("u,y,x,x", "--numeric=3,4", "both of x (3), x (4) would be called"),
        ("u,y,x,X", "--numeric=x --log=X", "both of x (3), X (4) would be called"),
        ("u,y:float,a,b", "--label=y --numeric=y:float", "also named as a feature"),
    ],
)
def test_two_columns_do_not_become_one_feature(refused, header, flags, phrase):
    command = ["convert", "table", save(f"{header}\n1,1,2,3\n"), "--by_name", "--categorical=u"]
    assert phrase in refused(*command, *flags.split(), "--output=x")


def test_a_value_that_equals_a_wanted_name_makes_no_header(refused):
    log = save("id,kind\n1,user\n2,item\n3,user\n")
    assert "Its columns are: id, kind" in refused(
        "convert", "table", log, "--categorical=item", "--output=x"
    )


@pytest.mark.parametrize("new", ["item,user\ni,u\n", "id,Item,y,User\n7,i,1,u\n"])
def test_a_log_to_score_is_matched_by_name_though_training_went_by_number(new):
    named.converted(
        "--by_name", "--label=1", "--categorical=2,3", source=save("y,user,item\n1,a,b\n")
    )
    schema = open_data_file("out.file").schema
    like(Options([save(new)], "new.file"), schema).convert()
    got = named.by_name("new.file")
    assert (got["user"], got["item"]) == ([named.key("user", "u")], [named.key("item", "i")])
    assert ("y" in got) == ("y" in new)
    with pytest.raises(DenseDemoError, match="no column 'item'"):
        like(Options([save("y,user,city\n1,u,Paris\n")], "other.file"), schema).convert()
    like(Options([save("1,u,i\n")], "bare.file"), schema).convert()
    assert named.by_name("bare.file")["item"] == got["item"]


def test_files_whose_numbers_picked_other_columns_are_not_read_together():
    for name, header in (("a", "user,item"), ("b", "item,user"), ("c", "User,Item")):
        log = save(f"{header}\n1,2\n")
        assert tool("convert", "table", log, "--categorical=1,2", f"--output={name}") == 0
    assert open_files(["a", "c"], Peers()).sizes == [1, 1]
    with pytest.raises(
        DenseDemoError, match="b has the columns item, user, where a has user, item"
    ):
        open_files(["a", "b"], Peers())


@pytest.mark.parametrize("header", ["0\t1\t2\t3\t4\t5\n", ""])
def test_dins_files_under_the_numbers_that_pandas_writes(header):
    assert tool("convert", "din", save(header + named.DIN), "--output=a") == 0
    assert named.by_name("a")["item"] == [named.key("item", "0061"), named.key("item", 12)]


@pytest.mark.parametrize(
    ("flags", "phrase"), [("", "--user and --item"), ("--user=Nutzer --item=Titel", "Zeit (3)")]
)
def test_a_header_in_unknown_words_is_not_read_by_place(refused, flags, phrase):
    log = save("Titel,Nutzer,Zeit\n10,1,1600000000\n")
    assert phrase in refused("convert", "movielens", log, *flags.split(), "--output=x")


EVENTS = [("u1", "a"), ("u1", "b"), ("u2", "c"), ("u2", "a"), ("u3", "17"), ("u3", "b")]


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        ("user_id,item_id,timestamp", ""),
        ("wer,was,wann", "--user=wer --item=was --time=wann"),
        ("wer,was,wann", "--user=1 --item=2 --time=3"),
        ("user_id,item_id", "--time=none"),
        ("wer,was", "--user=wer --item=was --time=none"),
        ("wer,was", "--user=1 --item=2 --time=none --header=yes"),
        ("", "--time=none"),
    ],
)
def test_events_with_words_for_ids_lose_no_row_and_gain_none(header, flags):
    def samples(lines, *flags):
        assert tool("convert", "din", save("\n".join(lines)), "--events", *flags, "--output=o") == 0
        return named.by_name("o")

    dated = [f"{user},{item},2024-03-0{i + 1} 10:00:00" for i, (user, item) in enumerate(EVENTS)]
    rows = dated if header.count(",") == 2 else map(",".join, EVENTS)
    got = samples([header, *rows], *flags.split())
    assert got == samples(dated)
    firsts = [[named.key("item", item)] for item in ("a", "c", "17")]
    assert sorted(got["item_history"][1::2]) == sorted(firsts)


def test_rows_of_words_alone_leave_the_header_to_the_user(refused):
    content = "wer,was\nu1,a\nu2,b\n"
    for command in (["table", "--categorical=1"], ["din", "--events", "--time=none"]):
        assert "--header=yes" in refused("convert", *command, save(content), "--output=x")
    assert first_keys(content, "--categorical=1", "--header=yes") == [key("u1"), key("u2")]
    assert first_keys(content, "--categorical=1", "--header=no")[0] == key("wer")


def test_unnamed_columns_may_hold_anything():
    odd = {
        "cut": pa.array([b"tea", b"caf\xc3"]).view(pa.string()),
        "far": pa.array([{"t": 0}, {"t": 2**60}], pa.struct([("t", pa.timestamp("us"))])),
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "long": pa.array([[0] * (2**20 + 1), []], pa.list_(pa.int8())),
    }
    content = parquet(**odd, user=[1, 1], item=[5, 6])
    assert first_keys(content, "--categorical=item") == [key(5), key(6)]
    assert converted("movielens", content)["keys"] == [[[0], [0]], [[0], [1]]]
