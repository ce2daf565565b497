import json
import os
import pickle
import struct
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.writer import write_samples
from densedemo.data.samples import Bags
from densedemo.data.schema import narrowest_type, positional_schema
from densedemo.errors import DenseDemoError
from densedemo.files import staged
from tests.support import data

SCHEMA = replace(positional_schema(2, 3, lists=1, floats=2), weights=True, key_type="int32")


@pytest.fixture(scope="module")
def full_file(tmp_path_factory):
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("format") / "all.file"
    lengths = random.integers(0, 4, 50)
    samples = {
        "keys": random.integers(-(2**31), 2**31, (50, 2, 3)),
        "floats": random.normal(size=(50, 2)).astype(np.float32),
        "labels": random.integers(0, 2, 50),
        "weights": random.random(50).astype(np.float32),
        "list_0": Bags(random.integers(0, 99, lengths.sum()), lengths),
    }
    halves = [np.arange(50) < 20, np.arange(50) >= 20]
    write_samples(path, SCHEMA, [{n: c[half] for n, c in samples.items()} for half in halves])
    return path, samples


def as_lists(column):
    if isinstance(column, Bags):
        return [bag.tolist() for bag in np.split(column.keys, np.cumsum(column.lengths))[:-1]]
    return column.tolist()


@pytest.mark.parametrize(
    "rows", [slice(0, 50), slice(7, 31), slice(9, 9), np.array([49, 0, 20, 20, 3])]
)
def test_every_column_comes_back(full_file, rows):
    path, samples = full_file
    got = open_data_file(str(path)).read(rows)
    assert got.keys() == samples.keys()
    for name, column in samples.items():
        assert as_lists(got[name]) == [as_lists(column)[i] for i in np.arange(50)[rows]]


@pytest.mark.parametrize(("nnz", "samples"), [(1, 200_000), (77, 9000), (20_000, 40)])
def test_rows_that_lie_far_apart_come_back_in_any_number_and_size(here, nnz, samples):
    """They pass through a pipe, which takes 1,024 ranges and 64 KB at a time."""
    random = np.random.default_rng(0)
    keys, lengths = (
        np.arange(samples * nnz).reshape(-1, 1, nnz),
        random.integers(0, 3, samples) * nnz,
    )
    bags, labels = Bags(-np.arange(lengths.sum()), lengths), random.integers(0, 2, samples)
    schema = positional_schema(1, nnz, lists=1)
    write_samples(here / "a.file", schema, [{"keys": keys, "labels": labels, "list_0": bags}])
    rows, ends = random.integers(0, samples, min(samples, 2500)), np.cumsum(lengths)
    got = open_data_file("a.file").read(rows)
    np.testing.assert_array_equal(got["keys"], keys[rows])
    np.testing.assert_array_equal(got["labels"], labels[rows])
    np.testing.assert_array_equal(got["list_0"].lengths, lengths[rows])
    items = [bags.keys[ends[row] - lengths[row] : ends[row]] for row in rows]
    np.testing.assert_array_equal(got["list_0"].keys, np.concatenate(items))


def test_the_bytes_are_as_documented(full_file):
    path, samples = full_file
    raw = path.read_bytes()
    magic, version, length, crc = struct.unpack_from("<8sIII", raw)
    header = json.loads(raw[20 : 20 + length])
    assert (magic, version, crc) == (b"\x89DDEMO\r\n", 1, zlib.crc32(raw[20 : 20 + length]))
    body = raw[header["body_offset"] :][: header["body_bytes"]]
    assert raw[-4:] == struct.pack("<I", zlib.crc32(body))
    assert header["checksums_crc32"] == zlib.crc32(raw[-4:])
    for name in ("keys", "floats", "labels", "weights"):
        info = header["arrays"][name]
        stored = np.ndarray(info["shape"], info["dtype"], body, info["offset"])
        np.testing.assert_array_equal(stored, samples[name])


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0, 255, "uint8"),
        (0, 256, "uint16"),
        (-1, 127, "int8"),
        (-1, 128, "int16"),
        (0, 2**32 - 1, "uint32"),
        (-1, 2**31 - 1, "int32"),
        (0, 2**32, "int64"),
    ],
)
def test_narrowest_type(low, high, expected):
    assert narrowest_type(low, high) == expected


@given(st.data())
def test_any_flipped_bit_or_cut_is_refused(full_file, choices):
    path, _ = full_file
    broken = path.with_name("broken.file")
    broken.write_bytes(path.read_bytes())
    size = path.stat().st_size
    offset = choices.draw(st.integers(0, 900) | st.integers(4096, size - 1))
    if choices.draw(st.booleans()):
        data.flip_bit(broken, offset, choices.draw(st.integers(0, 7)))
    else:
        os.truncate(broken, offset)
    with pytest.raises(DenseDemoError, match=r"broken\.file.*(corrupt|cut short|empty|pickle)"):
        data.read(broken)


def test_a_block_is_checked_when_it_is_read_and_not_before(here):
    path = data.write_numbered("big.file", 0, 400_000)  # 8 bytes a key: four blocks
    data.flip_bit(path, 4096 + 8 * 200_000)
    file = open_data_file(path)
    assert file.read(slice(0, 100))["keys"].max() == 99
    for rows in (slice(100_000, 300_000), np.array([5, 200_000])):
        with pytest.raises(DenseDemoError, match="fail their checksum"):
            file.read(rows)


def test_a_header_that_claims_absurd_sizes_is_refused(here):
    raw = bytearray((here / data.write_numbered("a.file", 0, 5)).read_bytes())
    text = raw[20:4096].rstrip().replace(b"[5, 1, 1]", b"[5000000000000, 1, 1]").ljust(4076)
    raw[16:4096] = struct.pack("<I", zlib.crc32(text)) + text
    (here / "a.file").write_bytes(raw)
    with pytest.raises(DenseDemoError, match="keys lies outside the file"):
        open_data_file("a.file")


def test_a_failed_write_keeps_the_old_file(here):
    (here / "a.file").write_text("old")
    with pytest.raises(DenseDemoError, match="No space left"), staged("a.file") as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert [(path.name, path.read_text()) for path in here.iterdir()] == [("a.file", "old")]


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("layout", ["c", "fortran", "transposed", "strided", "big-endian"])
def test_tutorial_pickles_load(here, protocol, layout):
    keys = np.random.default_rng(0).integers(0, 900, (6, 4, 3))
    stored = {
        "c": keys,
        "fortran": np.asfortranarray(keys),
        "transposed": np.ascontiguousarray(keys.transpose(1, 0, 2)).transpose(1, 0, 2),
        "strided": np.repeat(keys, 2, axis=2)[:, :, ::2],
        "big-endian": keys.astype(">i8"),
    }[layout]
    samples = data.read(data.write_pickle("a.file", stored, [0, 1, 1, 0, 1, 0], protocol))
    np.testing.assert_array_equal(samples["keys"], keys)
    assert samples["labels"].tolist() == [0, 1, 1, 0, 1, 0]


def test_pickles_of_numpy_1_load(here):
    data.write_pickle("a.file", np.arange(4).reshape(2, 2, 1), [0, 1], protocol=3)
    raw = (here / "a.file").read_bytes()
    assert b"numpy._core" in raw
    (here / "a.file").write_bytes(raw.replace(b"numpy._core", b"numpy.core"))
    assert data.read("a.file")["keys"].ravel().tolist() == [0, 1, 2, 3]


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize("keys", [MakesAFolder(), np.array([[[MakesAFolder()]]]), [[[1]]]])
def test_a_pickle_of_anything_else_is_refused_and_not_run(here, keys):
    with pytest.raises(DenseDemoError, match="Only the tutorial's files"):
        open_data_file(data.write_pickle("a.file", keys, [0]))
    assert not (here / "made").exists()


def test_other_files_get_a_clear_error(here):
    data.write_pickle("cut.file", np.zeros((9, 2, 2), np.int64), [0] * 9)
    os.truncate("cut.file", 200)
    (here / "text.file").write_text("1,2,3\n")
    (here / "empty.file").touch()
    (here / "model.file").write_bytes(pickle.dumps({"a": 1}))
    expected = {
        "cut.file": "cut short",
        "text.file": "densedemo convert",
        "empty.file": "is empty",
        "model.file": "Only the tutorial's files",
        "none.file": "does not exist",
        ".": "is a folder",
    }
    for name, phrase in expected.items():
        with pytest.raises(DenseDemoError, match=phrase):
            open_data_file(name)
