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


def hash_of(key):
    x = (key * GOLDEN + 1) % 2**64
    for shift, factor in ((30, MIX_1), (27, MIX_2), (31, 1)):
        x = (x ^ x >> shift) * factor % 2**64
    return x


def contents(path):
    """Every array by name. A table gives `<name>/keys`, ascending, `<name>/values`, its state and its marks.

    The keys that wait for its rows are a table `<name>/waiting`.
    """
    arrays = {}
    with open(Path(path) / "arrays.bin", "rb") as file:
        for info in manifest_of(path)["arrays"]:
            data = file.read(math.prod(info["shape"]) * np.dtype(info["dtype"]).itemsize)
            assert zlib.crc32(data) == info["crc32"]
            arrays[info["name"]] = np.frombuffer(data, info["dtype"]).reshape(info["shape"])
    for table, found in _pieces(Path(path)).items():
        order = np.argsort(np.concatenate([piece["keys"] for piece in found]))
        for name in found[0]:
            arrays[f"{table}/{name}"] = np.concatenate([piece[name] for piece in found])[order]
    return arrays


def _pieces(path):
    manifest, pieces = manifest_of(path), {}
    for rank, part in enumerate(manifest["parts"]):
        with open(path / f"rows-{rank:05d}.bin", "rb") as file:
            for piece in part:
                table, rows, waits = (
                    manifest["tables"][piece["table"]],
                    piece["rows"],
                    piece.get("waiting"),
                )
                found = {"keys": np.fromfile(file, "<i8", rows)}
                assert (owners_of(found["keys"], table, len(manifest["parts"])) == rank).all()
                for name, width in (
                    {} if waits else {"values": table["width"], **table["state"]}.items()
                ):
                    found[name] = np.fromfile(file, "<f4", rows * width).reshape(rows, width)
                if table.get("lifetimes"):
                    found["marks"] = np.fromfile(file, "<u4", rows * 2).reshape(rows, 2)
                assert zlib.crc32(b"".join(a.tobytes() for a in found.values())) == piece["crc32"]
                pieces.setdefault(table["name"] + "/waiting" * bool(waits), []).append(found)
    if parent := manifest.get("parent"):
        older = _pieces(path.resolve().with_name(parent["name"]))
        for table in manifest["tables"]:
            own = pieces.get(table["name"], [])
            keys = np.concatenate([np.zeros(0, np.int64), *(piece["keys"] for piece in own)])
            if found := own + [
                _left_of(piece, table, keys) for piece in older.get(table["name"], [])
            ]:
                pieces[table["name"]] = found
    return pieces


def _left_of(piece, table, replaced):
    left, lifetimes = ~np.isin(piece["keys"], replaced), table["lifetimes"]
    for i, mark in enumerate(piece.get("marks", [])):
        by_count = lifetimes["evict"] == "lfu"
        left[i] &= table["clock"] + 1 - int(mark[0]) <= (lifetimes["expire_after"] or math.inf)
        for _, high, low in lifetimes["cuts"]:
            left[i] &= (
                int(mark[int(by_count)]) << 64 | hash_of(int(piece["keys"][i])) >= high << 48 | low
            )
            mark[1] >>= by_count
    return {name: array[left] for name, array in piece.items()}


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
