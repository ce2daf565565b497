"""MovieLens ratings, or any log of (user, item, rating, time), for the ncf model."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from densedemo import console
from densedemo.data.convert.chunk import NUMBER, Chunk
from densedemo.data.convert.conversion import Conversion, Options, Source
from densedemo.data.convert.layout import Hints
from densedemo.data.header import Header
from densedemo.data.samples import Samples
from densedemo.data.schema import Schema
from densedemo.errors import DenseDemoError

_RATING = np.dtype([("user", np.int64), ("item", np.int64), ("time", np.float64)])
_SORTED_AT_ONCE = 1 << 20
_NAMES = {
    "user": r"(user|customer|u)(id)?",
    "item": r"(movie|item|film|product|i)(id)?",
    "rating": r"ratings?|score|stars",
    "time": r".*(time|date|stamp).*|ts|(rated|created|updated)(at|on)",
}
_LARGEST_RATING = 10


@dataclass(frozen=True)
class _Columns:
    user: int
    item: int
    rating: int | None = None
    time: int | None = None


def convert(options: Options) -> Header:
    """Sorts through temporary files, so that memory follows the count of users and items alone."""
    conversion = Conversion(options, Hints(min_columns=2))
    parsers = [partial(_parse, _find_columns(source)) for source in conversion.sources]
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
        return conversion.write(schema, pairs, user_ids=users, item_ids=items)


def _parse(columns: _Columns, chunk: Chunk) -> Samples:
    ratings = np.zeros(len(chunk), _RATING)
    ratings["user"], ratings["item"] = chunk.integers(columns.user), chunk.integers(columns.item)
    if columns.rating is not None:
        chunk.numbers(columns.rating, blank=0)  # its value is unused, but a bad one is a bad row
    if columns.time is not None:
        ratings["time"] = chunk.times(columns.time)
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
        order = np.lexsort((ratings["time"], user))
        held_out.append(codes[order[np.diff(user[order], append=-1) != 0]])
        yield as_samples(np.setdiff1d(codes, held_out[-1]))
    yield as_samples(np.concatenate(held_out))


def _find_columns(source: Source) -> _Columns:
    names = [re.sub(r"[^a-z]", "", name.lower()) for name in source.header or []]
    named = {
        role: next((i for i, name in enumerate(names) if re.fullmatch(pattern, name)), None)
        for role, pattern in _NAMES.items()
    }
    for known, other in (("user", "item"), ("item", "user")):
        if (column := named[known]) is not None and named[other] is None:  # book_id beside user_id
            free = set(range(len(names))) - set(named.values())
            beside = [i for i in (column + 1, column - 1) if i in free]
            ids = [i for i in beside if names[i].endswith("id") and names[i] != "id"]
            named[other] = next(iter(ids or beside), None)
    if named["user"] is not None and named["item"] is not None:
        if named["time"] is None:
            console.warn(
                f"{source.path} has no column named as a time, so a user's last row is held out."
            )
        return _Columns(named["user"], named["item"], named["rating"], named["time"])
    return _columns_by_position(source)


def _columns_by_position(source: Source) -> _Columns:
    def holds_ratings(column: int) -> bool:
        cells = [row[column].replace(",", ".") for row in source.sample if row[column]]
        small = [c for c in cells if re.match(NUMBER, c) and float(c) <= _LARGEST_RATING]
        return len(small) >= 0.9 * len(cells)

    columns = list(range(source.width))
    if source.sample and not any(row[-1] for row in source.sample):
        columns.pop()  # a delimiter ends each line
    firsts = [row[0] for row in source.sample]
    one_too_many = len(columns) == 5 or (len(columns) == 4 and not holds_ratings(columns[2]))
    if one_too_many and len(set(firsts)) == len(firsts):
        columns.pop(0)  # row numbers
    has_time = len(columns) == 4 or (len(columns) == 3 and not holds_ratings(columns[2]))
    time = columns.pop() if has_time else None
    rating = columns.pop() if len(columns) == 3 and holds_ratings(columns[2]) else None
    if len(columns) != 2:
        raise DenseDemoError(
            f"{source.path} has {source.width} columns that are not user, item, rating and time. "
            "Add a header with the names userId, movieId and timestamp."
        )
    return _Columns(columns[0], columns[1], rating, time)
