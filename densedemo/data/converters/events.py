"""Turns a log of events into DIN's samples: each event and a negative, with what came before."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from densedemo.arrays import Array
from densedemo.data.converters.by_user import by_user
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.event_columns import Roles, find_roles, hints_for, is_header
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.keys import hashed_keys, read_values
from densedemo.data.converters.pieces import Parser
from densedemo.data.features import Hashed
from densedemo.data.format.header import Header
from densedemo.data.format.writer import check_data_output, write_samples
from densedemo.data.names import key_prefix
from densedemo.data.samples import Bags, Samples, ranges, slices
from densedemo.data.schema import Schema, history_schema
from densedemo.data.sources.chunk import Chunk, is_missing
from densedemo.data.sources.source import Source, announce
from densedemo.errors import DenseDemoError
from densedemo.files import check_writable, refuse_overwrite, staged
from densedemo.hashing import random_bits, salt

_IDS = ("user", "item", "category")
_EVENT = np.dtype([*((name, "i8") for name in (*_IDS, "time")), ("fraction", "f8")])
_KEYS_AT_ONCE = 1 << 21


def convert(
    options: Options,
    columns: Mapping[str, str],
    max_length: int,
    eval_output: str | None,
    header: bool | None,
) -> Header:
    """Converts logs of events, and returns the header of the file to train on.

    Args:
        columns: the name or number of the "user", "item", "time" or "category", where stated.
        eval_output: a file for the samples of each user's last moment.
        header: whether the files have one; None finds that out.
    """
    hints = replace(hints_for(columns), header=header, is_header=is_header)
    conversion = Conversion(options, hints)
    if eval_output:
        refuse_overwrite(eval_output, (file.path for file in conversion.log.files))
        check_data_output(eval_output)
        check_writable(eval_output)
    roles = [_roles_in(source, columns) for source in conversion.sources]
    listed = [{role: [i] for role, i in matched.items() if i is not None} for matched in roles]
    announce(conversion.sources, listed)
    schema = history_schema(max_length, options.buckets, categories="category" in columns)
    schema = _with_columns(schema, conversion.sources[0], roles[0])
    chunks = conversion.rows([Parser(partial(_parse, each), each.values()) for each in roles])
    with by_user((chunk["events"] for chunk in chunks), _EVENT, options.output) as events:

        def samples(held_out: bool) -> Iterator[Samples]:
            count = 0
            for group in events.groups():
                timeline = _Timeline(group, events.catalog, schema)
                chosen = timeline.has_history & ((timeline.is_last & bool(eval_output)) == held_out)
                places = np.flatnonzero(chosen)
                count += len(places)
                for rows in slices(0, len(places), max(_KEYS_AT_ONCE // (2 * max_length), 1)):
                    yield timeline.samples(places[rows], max_length)
            if not count:
                raise DenseDemoError(
                    f"no user has events at {2 + bool(eval_output)} different times, so there is no "
                    "sample with a history to train on. Check --user and --time."
                )

        if not eval_output:
            return conversion.write(schema, samples(False))
        with staged(eval_output) as path:
            written = conversion.write(schema, samples(False))
            write_samples(path, written.schema, samples(True))
        return written


def _roles_in(source: Source, columns: Mapping[str, str]) -> Roles:
    source.check_header_is_clear()
    roles = find_roles(source, {role: c for role, c in columns.items() if role != "category"})
    if roles["time"] is None and "time" not in columns:
        raise DenseDemoError(
            f"a history needs the time of each event, and {source.path} has no column known as one. "
            "Name it with --time, or pass --time=none if the rows are in order."
        )
    if category := columns.get("category"):
        roles["category"] = source.find_column("category", category)
    return roles | {"rating": None}


def _with_columns(schema: Schema, source: Source, roles: Roles) -> Schema:
    """Returns the schema with the column of each feature. A history is in no column of the log."""

    def column(index: int) -> str:
        """Returns a column's name, which also finds it in a log of another order, or else its number."""
        name = source.name_of(index)
        is_usable = name and not name.isdecimal() and (source.header or []).count(name) <= 1
        return name if is_usable else str(index + 1)

    columns = {role: column(i) for role, i in roles.items() if i is not None}
    features = tuple(replace(f, column=columns.get(f.name, "")) for f in schema.features)
    return replace(schema, features=features)


def _parse(roles: Roles, chunk: Chunk, _: Findings) -> Samples:
    """Returns a chunk's events. Their hashes are not folded yet, so that users and items stay apart."""
    events = np.zeros(len(chunk), _EVENT)
    for role in _IDS:
        if (column := roles.get(role)) is not None:
            events[role] = hashed_keys(read_values(chunk, column), Hashed(key_prefix(role)))
            if role != "category":
                chunk.reject(is_missing(chunk.text(column)), column, f"the id of the {role}")
    if roles["time"] is None:
        events["fraction"] = np.nan  # equal to no other, so that each row is a moment of its own
    else:
        events["time"], events["fraction"] = chunk.times(roles["time"])
    return {"events": events}


class _Timeline:
    """Some users' events, by user and then by time. Events of one moment do not see each other.

    Attributes:
        user_start, moment_start: for each event, the place of its user's first, and of the first at
            the same time.
        has_history, is_last: whether each event comes after its user's first moment, and at the last.
        negatives: for each event, an item that its user never had; else its own.
    """

    def __init__(self, events: Array, catalog: Array, schema: Schema) -> None:
        self.schema = schema
        self.events = events = events[
            np.lexsort((events["fraction"], events["time"], events["user"]))
        ]
        places = np.arange(len(events))
        new_user, new_time, new_fraction = (
            np.append(True, events[name][1:] != events[name][:-1])
            for name in ("user", "time", "fraction")
        )
        self.user_start = np.maximum.accumulate(places * new_user)
        self.moment_start = np.maximum.accumulate(places * (new_user | new_time | new_fraction))
        users, user_ends = np.cumsum(new_user) - 1, np.append(new_user[1:], True)
        self.has_history = self.moment_start > self.user_start
        self.is_last = self.moment_start == self.moment_start[user_ends][users]
        counters = (places - self.user_start + events["user"]).view(np.uint64)
        bits = random_bits(counters, salt("negatives"))
        items = np.searchsorted(catalog["item"], events["item"])
        self.negatives = catalog[_unseen_items(users, items, len(catalog), bits)]

    def samples(self, chosen: Array, max_length: int) -> Samples:
        """Returns a negative and a positive sample for each of these events, as in the files of DIN's
        authors.
        """
        places, labels = np.repeat(chosen, 2), np.tile([False, True], len(chosen))
        rows = np.where(labels, self.events[places], self.negatives[places])
        exists = labels | (rows["item"] != self.events["item"][places])
        places, labels, rows = places[exists], labels[exists], rows[exists]
        rows["user"] = self.events["user"][places]
        ends = self.moment_start[places]
        lengths = np.minimum(ends - self.user_start[places], max_length)
        earlier = self.events[ranges(ends - lengths, lengths)]
        singles = [f.hashing.fold(rows[f.table]) for f in self.schema.single_features]
        keys = np.stack(singles, axis=1)[:, :, None]
        samples: Samples = {"keys": keys, "labels": labels[:, None], "groups": rows["user"]}
        for name, feature in zip(self.schema.list_names, self.schema.list_features, strict=True):
            samples[name] = Bags(feature.hashing.fold(earlier[feature.table]), lengths)
        return samples


def _unseen_items(users: Array, items: Array, count: int, bits: Array) -> Array:
    """Draws for each event one of `count` items that its user never had, or its own if there is none."""
    pairs = np.unique(users * count + items)
    starts = np.searchsorted(pairs, np.arange(users[-1] + 2) * count)
    unseen = (count - np.diff(starts))[users]
    drawn = (bits >> np.uint64(1)).astype(np.int64) % np.maximum(unseen, 1)
    # Without the user's seen items below it, a pair's code counts the unseen ones.
    codes = pairs - (np.arange(len(pairs)) - starts[pairs // count])
    seen_below = np.searchsorted(codes, users * count + drawn, "right") - starts[users]
    return np.where(unseen > 0, drawn + seen_below, items)
