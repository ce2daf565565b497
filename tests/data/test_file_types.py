"""Compressions, encodings and formats are read, or refused by name."""

import bz2
import io
import struct
from pathlib import Path

import pyarrow as pa
import pyarrow.orc
import pytest
from xopen import xopen

from densedemo.data.sources import text
from tests.data.test_convert import as_text, converted, save
from tests.data.test_keys import key, keys_of, versions
from tests.support import data, processes
from tests.support.data import tool

WORDS = {
    "utf-8": ["é", "Ã©"],
    "utf-16": ["😊", "上海"],
    "cp1252": ["São Paulo"],
    "cp1251": ["Москва", "Казань"],
    "cp932": ["東京", "大阪", "スポーツ"],
    "gb18030": ["北京", "上海", "广州"],
}


def table(words):
    return as_text([["a", "y"], *([word, 1] for word in words)])


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz", "zst"])
def test_compressed_text_is_read_whole_or_refused(here, refused, compression):
    ids = list(range(0, 9000, 7))
    with xopen(f"x.{compression}", "wt", compresslevel=1, threads=0) as file:
        file.write(table(ids))
    packed = Path(f"x.{compression}").read_bytes()
    assert keys_of(packed + packed) == 2 * list(map(key, ids))
    zeroed = packed[:99] + bytes(20) + packed[119:]
    for damaged in [packed[:-20]] + [zeroed] * (compression != "zst"):  # its checksum is optional
        message = refused("convert", "table", save(damaged), "--output=x", "--categorical=a")
        assert "cut short or corrupt" in message


def test_the_content_decides_and_not_the_name(here):
    name = save("ORCID,y\n7,1\n", "unpacked.csv.gz")
    assert tool("convert", "table", name, "--output=x", "--categorical=orcid") == 0
    assert data.read("x")["keys"].ravel().tolist() == [key(7)]


@pytest.mark.parametrize("encoding", WORDS)
def test_text_is_utf_8_unless_its_encoding_is_named(here, refused, encoding):
    content = bz2.compress(table(WORDS[encoding]).encode(encoding), 1)
    assert keys_of(content, f"--encoding={encoding}") == list(map(key, WORDS[encoding]))
    assert versions() == ({1, 2} if encoding in ("utf-8", "utf-16", "cp1252") else {2})
    if encoding != "utf-8":
        message = refused("convert", "table", save(content), "--output=x", "--categorical=a")
        assert f"line {1 if encoding == 'utf-16' else 2}:" in message and "--encoding" in message


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-16-le", b"\0\xd8")])
def test_a_late_bad_byte_is_found_in_its_line(here, refused, monkeypatch, encoding, bad):
    monkeypatch.setattr(text, "_SAMPLE_CHARACTERS", 50)
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 500)
    content = table(range(3000)).encode(encoding) + bad + ",1\n7,1\n".encode(encoding)
    flags = ["--categorical=a", f"--encoding={encoding}", "--skip_bad_rows", "--output=x"]
    assert "line 3002: it is not" in refused("convert", "table", save(content), *flags)


@pytest.mark.parametrize(("words", "stray"), [(["Zoë"], b"caf\xe9"), (WORDS["cp932"], b"\xe6\x9d")])
def test_mixed_encodings_are_refused(here, refused, words, stray):
    content = table(words).encode() + stray + b",1\n"
    message = refused("convert", "table", save(content), "--output=x", "--categorical=a")
    assert f"line {len(words) + 2}: it is not utf-8" in message and "--encoding" in message
    as_released = keys_of(content, "--encoding=latin-1", "--key_version=1")
    assert as_released[:-1] == list(map(key, words))


def test_version_1_gives_the_garbled_keys_that_it_trained_on(here):
    content = table(WORDS["cp932"]).encode("cp932")
    garbled = ["\u201cŒ\u2039ž", "\u2018å\x8dã", "ƒXƒ|\x81[ƒc"]
    assert keys_of(content, "--encoding=cp932", "--key_version=1") == list(map(key, garbled))


def test_a_stated_encoding_overrules(here, refused, capsys):
    for encoding in ("cp1250", "utf-16-le"):
        assert keys_of(table(["Łódź"]).encode(encoding), f"--encoding={encoding}") == [key("Łódź")]
    command = ["convert", "table", save(table(["é"]).encode("cp1252")), "--categorical=a"]
    assert "is not utf-8 text" in refused(*command, "--output=x", "--encoding=utf8")
    with pytest.raises(SystemExit):
        tool(*command, "--output=x", "--encoding=ansi")
    assert "an encoding that Python knows" in capsys.readouterr().err


def test_orc_is_read_stripe_by_stripe(here, refused):
    out, rows = io.BytesIO(), range(3000)
    columns = {"y": [i % 2 for i in rows], "a": rows, "tags": [[i] * (i % 3) or None for i in rows]}
    pyarrow.orc.write_table(pa.table(columns), out, stripe_size=1024, batch_size=500)
    assert pyarrow.orc.ORCFile(out).nstripes > 1
    flags = ["--label=y", "--categorical=a", "--multi_valued=tags"]
    assert converted("table", out.getvalue(), *flags) == {
        "keys": [[[key(i)]] for i in rows],
        "labels": columns["y"],
        "list_0": [[key(i, 1)] * (i % 3) for i in rows],
    }
    cut = save(out.getvalue()[:-9])
    assert "ORC file input is cut short" in refused("convert", "table", cut, "--output=x", *flags)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("1 3:1 9:1\n0 4:1 9:1\n", "libsvm"),
        ("-1 qid:3 1:0.5 2:1e-3 # a comment\n", "libsvm"),
        (struct.pack("<QI", 4, 0x5FBC1F42) + b"\n\x02\n\x00" + bytes(4), "TFRecord"),
        ('{"a": 1, "y": 0}\n', "JSON"),
        (b"Obj\x01\x04\x14avro.codec", "Avro"),
        (table([1]).encode("utf-16-le"), "--encoding=utf-16-le"),
    ],
)
def test_other_formats_are_named(here, refused, content, name):
    assert name in refused("convert", "table", save(content), "--output=x", "--categorical=1")


def test_a_long_line_within_the_limit_is_read(here):
    history = "|".join(["1234567"] * 200_000)
    got = converted("table", f"y,h\n1,{history}\n0,7\n", "--multi_valued=h")["list_0"]
    assert list(map(len, got)) == [200_000, 1]


def test_too_many_columns_are_refused(here, refused):
    message = refused("convert", "table", save("1," * 100_001), "--output=x", "--categorical=1")
    assert "limit of 100,000" in message


CAPPED = """
import resource, sys, psutil
from densedemo import cli
from densedemo.commands import convert
room = psutil.Process().memory_info().vms + (300 << 20)
resource.setrlimit(resource.RLIMIT_AS, (room, room))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
sys.exit(cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize(("start", "flags"), [("", []), ("a,y\n1,0\n", ["--encoding=utf-8"])])
def test_a_line_of_500_mb_is_refused_in_little_time_and_memory(here, start, flags):
    save(bz2.compress(start.encode()) + bz2.compress(b"x,y " * 250_000) * 500)
    command = ["convert", "table", "input", "--output=x", "--categorical=a", *flags]
    done = processes.python("-c", CAPPED, *command, check=False, timeout=60)
    line = start.count("\n") + 1
    processes.assert_one_clear_error(done, f"line {line}:", "limit of 16,777,216 characters")
