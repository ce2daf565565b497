"""MovieLens ratings, or any log of (user, item, rating, time), for the ncf model."""

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from densedemo.data.convert.chunk import Chunk
from densedemo.data.convert.columns import announce
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.layout import Hints
from densedemo.data.convert.rating_columns import Roles, find_roles
from densedemo.data.header import Header
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

_RATING = np.dtype([("user", "i8"), ("item", "i8"), ("time", "i8"), ("fraction", "f8")])
_SORTED_AT_ONCE = 1 << 20


def convert(options: Options, columns: Mapping[str, str] | None = None) -> Header:
    """`columns` has the name or number of the "user", "item", "rating" or "time", where stated.

    Sorts through temporary files, so that memory follows the count of users and items alone.
    """
    conversion = Conversion(options, Hints(min_columns=2))
    roles = [find_roles(source, columns or {}) for source in conversion.sources]
    listed = [{role: [] if i is None else [i] for role, i in each.items()} for each in roles]
    announce(conversion.sources, listed)
    if len({each["time"] is None for each in roles}) > 1:
        raise DenseDemoError(
            "only some of the inputs have a time, so their rows cannot be put in order. Name it "
            "with --time, or pass --time=none."
        )
    parsers = [partial(_parse, each) for each in roles]
    folder = Path(options.output).expanduser().resolve().parent
    with tempfile.TemporaryFile(dir=folder) as raw, tempfile.TemporaryFile(dir=folder) as grouped:
        users = items = counts = np.zeros(0, np.int64)
        for chunk in conversion.rows(parsers):
            ratings = chunk["ratings"]
            raw.write(ratings.tobytes())
            users, places = np.unique(np.concatenate([users, ratings["user"]]), return_inverse=True)
            counts = np.bincount(places, np.concatenate([counts, np.ones(len(ratings))]))
            items = np.union1d(items, ratings["item"])
        sizes = _group_by_users(raw, grouped, users, counts.astype(np.int64))
        schema = Schema(2, 1, labels=False, source={"kind": "movielens"})
        schema = schema.with_ranges([(0, len(users)), (0, len(items))])
        pairs = _pairs(grouped, sizes, users, items)
        return conversion.write(schema, pairs, extras={"user_ids": users, "item_ids": items})


def _parse(roles: Roles, chunk: Chunk) -> Samples:
    ratings = np.zeros(len(chunk), _RATING)
    for role, column in roles.items():
        if column is None:
            continue
        if role == "rating":
            chunk.numbers(column, blank=0)  # its value is unused, but a bad one is a bad row
        elif role == "time":
            ratings["time"], ratings["fraction"] = chunk.times(column)
        else:
            ratings[role] = chunk.integers(column)
    return {"ratings": ratings}


def _read(file: IO[bytes], count: int) -> np.ndarray:
    return np.frombuffer(file.read(count * _RATING.itemsize), _RATING)


def _group_by_users(
    raw: IO[bytes], grouped: IO[bytes], users: np.ndarray, counts: np.ndarray
) -> list[int]:
    """Copies ratings, in order, into groups of consecutive users. Returns the groups' sizes."""
    group_of_user = (np.cumsum(counts) - counts) // _SORTED_AT_ONCE
    sizes = np.bincount(group_of_user, counts).astype(np.int64)
    next_place = np.cumsum(sizes) - sizes
    raw.seek(0)
    while len(ratings := _read(raw, _SORTED_AT_ONCE)):
        groups = group_of_user[np.searchsorted(users, ratings["user"])]
        order = np.argsort(groups, kind="stable")
        numbers, starts = np.unique(groups[order], return_index=True)
        for number, part in zip(numbers, np.split(ratings[order], starts[1:]), strict=True):
            grouped.seek(next_place[number] * _RATING.itemsize)
            grouped.write(part.tobytes())
            next_place[number] += len(part)
    return [size for size in sizes.tolist() if size]


def _pairs(
    grouped: IO[bytes], sizes: list[int], users: np.ndarray, items: np.ndarray
) -> Iterator[Samples]:
    """Distinct training pairs in order, then each user's last item. At equal times the later row wins."""

    def as_samples(codes: np.ndarray) -> Samples:
        return {"keys": np.stack(np.divmod(codes, len(items)), axis=1)[:, :, None]}

    held_out = []
    grouped.seek(0)
    for size in sizes:
        ratings = _read(grouped, size)
        user = np.searchsorted(users, ratings["user"])
        codes = user * len(items) + np.searchsorted(items, ratings["item"])  # one for each pair
        order = np.lexsort((ratings["fraction"], ratings["time"], user))
        held_out.append(codes[order[np.diff(user[order], append=-1) != 0]])
        yield as_samples(np.setdiff1d(codes, held_out[-1]))
    yield as_samples(np.concatenate(held_out))
