"""Cut, flipped and lying files are refused clearly or read rightly; released files open for good."""

import json
import shutil
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densedemo.checkpoint.format.manifest import MANIFEST, with_checksum
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.format.storage import DamagedError
from densedemo.data.format.datafile import open_data_file
from densedemo.data.format.writer import write_samples
from densedemo.data.schema import positional_schema
from densedemo.errors import DenseDemoError
from tests.support import checkpoints, data

GOLDEN = Path(__file__).parents[1] / "golden" / "v1"
DATA, CHECKPOINT = GOLDEN / "data.file", GOLDEN / "step-000000003"
PLACED = GOLDEN.with_name("v2") / CHECKPOINT.name  # the same steps, hashed over three workers
FLAGS = ["--model=dlrm", "--bottom_mlp=2", "--top_mlp=3,1", "--global_batch_size=4", "--steps=6"]
FLAGS += ["--learning_rate=0.05", f"--data_filename={DATA}"]


def read_data(path):
    file = open_data_file(str(path))
    columns = file.read(slice(0, file.samples), with_ids=True).items()
    return {
        n: c.tolist() if hasattr(c, "tolist") else [c.keys.tolist(), c.lengths.tolist()]
        for n, c in columns
    }


def read_checkpoint(path):
    checkpoint = Checkpoint.open(path)
    rows = [(n, keys.tolist(), [m.tolist() for m in ms]) for n, keys, ms in checkpoint.rows()]
    return checkpoint.manifest, rows, [(name, a.tolist()) for name, a in checkpoint.arrays()]


@st.composite
def spoiled(draw, original):
    """Half of the places lie among the first bytes, where the headers are."""
    place = st.integers(0, len(original) - 1) | st.integers(0, min(len(original) - 1, 60))
    if draw(st.booleans()):
        return original[: draw(place)]
    result = bytearray(original)
    for offset, bit in draw(st.sets(st.tuples(place, st.integers(0, 7)), min_size=1, max_size=3)):
        result[offset] ^= 1 << bit
    return bytes(result)


@settings(max_examples=600)
@given(spoiled(DATA.read_bytes()) if DATA.exists() else st.nothing())
def test_a_spoiled_data_file_is_refused_by_name(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "spoiled.file"
    path.write_bytes(content)
    with pytest.raises(DenseDemoError, match=r"spoiled\.file"):
        read_data(path)


@pytest.fixture(scope="module")
def copied_checkpoint(tmp_path_factory):
    return shutil.copytree(CHECKPOINT, tmp_path_factory.mktemp("spoiled") / CHECKPOINT.name)


@settings(max_examples=600)
@given(st.data())
def test_a_spoiled_checkpoint_is_refused_with_the_name_of_the_part(copied_checkpoint, draws):
    part = draws.draw(st.sampled_from(sorted(copied_checkpoint.iterdir())))
    original = part.read_bytes()
    part.write_bytes(draws.draw(spoiled(original)))
    try:
        with pytest.raises(DenseDemoError, match=part.name):
            read_checkpoint(copied_checkpoint)
    finally:
        part.write_bytes(original)


def assert_refused_cheaply(read, path, message):
    tracemalloc.start()
    try:
        with pytest.raises(DenseDemoError, match=message):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def with_value(tree, place, value):
    *parents, last = place
    for step in parents:
        tree = tree[step]
    tree[last] = value


def lying_data_file(place, value):
    """The golden file with one field of its header changed, under a right checksum."""
    original = DATA.read_bytes()
    (length,) = struct.unpack_from("<I", original, 12)
    header = json.loads(original[20 : 20 + length])
    with_value(header, place, value)
    text = json.dumps(header).encode().ljust(length)
    Path("lying.file").write_bytes(
        original[:16] + struct.pack("<I", zlib.crc32(text)) + text + original[20 + length :]
    )
    return "lying.file"


def lying_checkpoint(place, value, original=CHECKPOINT):
    shutil.copytree(original, "lying", dirs_exist_ok=True)
    manifest = checkpoints.manifest_of(original)
    del manifest["crc32"]
    with_value(manifest, place, value)
    Path("lying/checkpoint.json").write_bytes(with_checksum(manifest))
    return Path("lying")


@pytest.mark.parametrize("size", [2**23, 2**31, 10**15, 10**30, -1])
def test_absurd_sizes_under_a_right_checksum_are_refused_before_any_allocation(here, size):
    for place in [
        ("samples",),
        ("body_bytes",),
        ("body_offset",),
        ("schema", "slots"),
        ("schema", "lists"),
        ("arrays", "ids/text", "shape", 0),
    ]:
        assert_refused_cheaply(read_data, lying_data_file(place, size), "lying.file")
    for place in [
        ("tables", 0, "width"),
        ("tables", 0, "rows"),
        ("parts", 0, 0, "rows"),
        ("parts", 0, 0, "table"),
        ("arrays", 0, "shape", 0),
    ]:
        assert_refused_cheaply(read_checkpoint, lying_checkpoint(place, size), "lying/")


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        (("samples",), "12", "samples"),
        (("unknown",), 1, "unknown"),
        (("schema", "unknown"), 1, "unknown"),
        (("schema", "key_type"), "float32", "key_type"),
        (("schema", "key_type"), "\udcff", "makes no sense"),
        (("schema", "source"), [], "source"),
        (("schema", "key_ranges"), [[0, 1]], "one key range per slot"),
        (("shard",), {"set_id": "a", "index": 2, "count": 2}, "shard number"),
        (("arrays", "keys", "dtype"), "object", "dtype"),
        (("arrays", "keys", "shape"), [], "shape"),
        (("arrays", "keys", "offset"), -64, "offset"),
    ],
)
def test_a_wrong_field_of_a_header_is_named(here, place, value, named):
    with pytest.raises(DenseDemoError, match=f"lying.file is corrupt.*{named}"):
        open_data_file(lying_data_file(place, value))


@pytest.mark.parametrize(
    ("place", "value", "named"),
    [
        (("step",), 1.5, "step"),
        (("step",), -1, "step"),
        (("parts",), [], "parts"),
        (("notes",), None, "notes"),
        (("tables", 0, "unknown"), 1, "tables have unknown fields"),
        (("tables", 0, "state"), [2, 2], "state"),
        (("arrays", 0, "dtype"), "object", "dtype"),
    ],
)
def test_a_wrong_field_of_a_manifest_is_named(here, place, value, named):
    with pytest.raises(DamagedError, match=f"checkpoint.json makes no sense.*{named}"):
        Checkpoint.open(lying_checkpoint(place, value))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("owners", [0, 3]),
        ("owners", [1, 1]),
        ("owners", [2, 0]),
        ("owners", [0]),
        ("placement", "whole"),
        ("placement", "other"),
    ],
)
def test_owners_that_do_not_fit_the_pieces_are_refused(here, field, value):
    with pytest.raises(DamagedError, match=r"checkpoint\.json makes no sense"):
        Checkpoint.open(lying_checkpoint(("tables", 0, field), value, PLACED))


def test_names_that_are_not_unicode_open(here):
    """Python gives a byte of a file's name or a flag that is not UTF-8 as a lone surrogate."""
    name = "caf\udce9"
    schema = positional_schema(1, 1, source={name: name})
    write_samples(Path("a.file"), schema, [schema.no_samples()])
    assert open_data_file("a.file").schema == schema
    assert open_data_file(lying_data_file(("schema", "id_column"), name)).schema.id_column == name
    manifest = Checkpoint.open(lying_checkpoint(("tables", 0, "name"), name)).manifest
    assert manifest.tables[0].name == name
    manifest = Checkpoint.open(lying_checkpoint(("notes", "extra"), {name: name})).manifest
    assert manifest.notes["extra"] == {name: name}


def test_headers_are_written_byte_for_byte_as_in_the_golden_files():
    assert Checkpoint.open(PLACED).manifest.encode() == (PLACED / MANIFEST).read_bytes()
    assert DATA.read_bytes().startswith(open_data_file(str(DATA)).header.encode())


def test_a_newer_version_is_named_and_never_passed_over(here, train):
    for step in (3, 4):
        shutil.copytree(CHECKPOINT, f"ckpt/step-{step:09d}")
    Path("ckpt/step-000000004/checkpoint.json").write_bytes(with_checksum({"version": 3, "new": 1}))
    with pytest.raises(DenseDemoError, match=r"format version 3.*Upgrade"):
        train(*FLAGS, "--checkpoint_dir=ckpt", "--resume")


@pytest.mark.parametrize("saved", [CHECKPOINT, PLACED], ids=["version 1", "version 2"])
def test_the_files_of_every_version_open_whole(here, train, saved):
    expected = json.loads((GOLDEN / "expected.json").read_text())
    assert read_data(DATA) == expected["samples"]
    shutil.copytree(saved, "ckpt" / Path(saved.name))
    record = train(*FLAGS, "--checkpoint_dir=ckpt", "--resume")
    np.testing.assert_allclose(record["losses"], expected["losses"][3:], rtol=1e-5)
    train(*FLAGS, "--steps=0", "--init_from", saved, "--checkpoint_dir=copy")
    checkpoints.assert_identical(checkpoints.newest("copy"), saved)
    assert data.tool("inspect", DATA, saved) == 0
