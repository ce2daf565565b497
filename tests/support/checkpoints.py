"""Reads a checkpoint as docs/checkpoint-format.md describes it, with none of the package."""

import json
import math
import zlib
from pathlib import Path

import numpy as np

GOLDEN, MIX_1, MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def newest(folder):
    return max(Path(folder).glob("step-*"))


def steps_in(folder):
    return [manifest_of(path)["step"] for path in sorted(Path(folder).glob("step-*"))]


def manifest_of(path):
    return json.loads((Path(path) / "checkpoint.json").read_text())


def owners_of(keys, table, workers):
    first, last = table.get("owners") or (0, workers - 1)
    count, places = last + 1 - first, []
    for key in keys.tolist():
        x = key // count * GOLDEN
        for shift, factor in ((32, MIX_1), (29, MIX_2)):
            x = (x + 2**63) % 2**64 - 2**63
            x = (x ^ x >> shift) * factor
        turn = (x % 2**64 >> 32) * count >> 32
        places.append(first + (key + turn * (table.get("placement") == "hashed")) % count)
    return np.array(places)


def contents(path):
    """Every array by name. A table gives `<name>/keys`, ascending, `<name>/values` and its state."""
    manifest, arrays, pieces = manifest_of(path), {}, {}
    with open(Path(path) / "arrays.bin", "rb") as file:
        for info in manifest["arrays"]:
            data = file.read(math.prod(info["shape"]) * np.dtype(info["dtype"]).itemsize)
            assert zlib.crc32(data) == info["crc32"]
            arrays[info["name"]] = np.frombuffer(data, info["dtype"]).reshape(info["shape"])
    for rank, part in enumerate(manifest["parts"]):
        with open(Path(path) / f"rows-{rank:05d}.bin", "rb") as file:
            for piece in part:
                table, rows = manifest["tables"][piece["table"]], piece["rows"]
                found = {"keys": np.fromfile(file, "<i8", rows)}
                assert (owners_of(found["keys"], table, len(manifest["parts"])) == rank).all()
                for name, width in {"values": table["width"], **table["state"]}.items():
                    found[name] = np.fromfile(file, "<f4", rows * width).reshape(rows, width)
                assert zlib.crc32(b"".join(a.tobytes() for a in found.values())) == piece["crc32"]
                pieces.setdefault(table["name"], []).append(found)
    for table, found in pieces.items():
        order = np.argsort(np.concatenate([piece["keys"] for piece in found]))
        for name in found[0]:
            arrays[f"{table}/{name}"] = np.concatenate([piece[name] for piece in found])[order]
    return arrays


def assert_identical(path, other):
    ours, theirs = contents(path), contents(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []


def assert_close(path, other):
    """Up to float rounding, relative to each array's largest value."""
    ours, theirs = contents(path), contents(other)
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        if expected.dtype.kind == "f":
            slack = 2e-4 * np.abs(expected).max()
            np.testing.assert_allclose(ours[name], expected, rtol=0, atol=slack, err_msg=name)
        else:
            np.testing.assert_array_equal(ours[name], expected, err_msg=name)
