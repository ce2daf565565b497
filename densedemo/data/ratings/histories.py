"""Turns a log of events into DIN's samples: each event and a negative, with what came before."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from densedemo.data.convert.chunk import Chunk, is_missing
from densedemo.data.convert.columns import Source, announce, check_header_is_clear, find_column
from densedemo.data.convert.conversion import Conversion, Options
from densedemo.data.convert.keys import KeyMaker, Salt
from densedemo.data.convert.spelling import NEWEST
from densedemo.data.described.conversion import schema_for
from densedemo.data.description import Description, history_samples
from densedemo.data.header import Header
from densedemo.data.names import key_prefix
from densedemo.data.outputs import check_data_output
from densedemo.data.paths import expand
from densedemo.data.ratings.by_user import by_user
from densedemo.data.ratings.rating_columns import Roles, find_roles, hints_for, names_user_and_item
from densedemo.data.samples import Bags, Samples, slices
from densedemo.data.writer import write_samples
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
    header: bool | None = None,
) -> Header:
    """`columns` has the name or number of the "user", "item", "time" or "category", where stated.

    With `eval_output`, the samples of each user's last moment go there. `header` says whether the
    files have one.
    """
    hints = replace(hints_for(columns), header=header, is_header=names_user_and_item)
    conversion, has_category = Conversion(options, hints), "category" in columns
    if eval_output:
        refuse_overwrite(eval_output, expand(options.inputs))
        check_data_output(eval_output)
        check_writable(eval_output)
    roles = [_roles_in(source, columns) for source in conversion.sources]
    announce(
        conversion.sources, [{r: [i] for r, i in each.items() if i is not None} for each in roles]
    )
    named = _description(conversion.sources[0], roles[0], max_length, options.buckets, has_category)
    catalog = np.zeros(0, _EVENT)  # each item's first event, by key

    def noting_items() -> Iterator[np.ndarray]:
        nonlocal catalog
        parsers = [partial(_parse, each) for each in roles]
        for chunk in conversion.rows(parsers, [each.values() for each in roles]):
            known = np.concatenate([catalog, chunk["events"]])
            catalog = known[np.unique(known["item"], return_index=True)[1]]
            yield chunk["events"]

    with by_user(noting_items(), _EVENT, options.output) as events:

        def samples(held_out: bool) -> Iterator[Samples]:
            count = 0
            for group in events.groups():
                timeline = _Timeline.of(group, catalog, named)
                chosen = timeline.has_history & ((timeline.is_last & bool(eval_output)) == held_out)
                places = np.flatnonzero(chosen)
                count += len(places)
                for some in slices(0, len(places), max(_KEYS_AT_ONCE // (2 * max_length), 1)):
                    yield timeline.samples(places[some], max_length)
            if not count:
                raise DenseDemoError(
                    f"no user has events at {2 + bool(eval_output)} different times, so there is no "
                    "sample with a history to train on. Check --user and --time."
                )

        if not eval_output:
            return conversion.write(schema_for(named), samples(False))
        with staged(eval_output) as path:
            written = conversion.write(schema_for(named), samples(False))
            write_samples(path, written.schema, samples(True))
        return written


def _roles_in(source: Source, columns: Mapping[str, str]) -> Roles:
    check_header_is_clear(source)
    roles = find_roles(source, {role: c for role, c in columns.items() if role != "category"})
    if roles["time"] is None and "time" not in columns:
        raise DenseDemoError(
            f"a history needs the time of each event, and {source.path} has no column known as one. "
            "Name it with --time, or pass --time=none if the rows are in order."
        )
    category = columns.get("category")
    return roles | {
        "rating": None,
        "category": find_column(source, "category", category) if category else None,
    }


def _description(
    source: Source, roles: Roles, max_length: int, buckets: int | None, categories: bool
) -> Description:
    """A history is in no column of the log."""

    def column(index: int) -> str:
        """Its name, which also finds it in a log of another order; or else its number."""
        name = source.header[index] if source.header else ""
        is_usable = name and not name.isdecimal() and (source.header or []).count(name) == 1
        return name if is_usable else str(index + 1)

    named = history_samples(max_length, buckets, categories)
    columns = {role: column(i) for role, i in roles.items() if i is not None}
    features = [replace(each, column=columns.get(each.name, "")) for each in named.features]
    return replace(named, features=tuple(features))


def _parse(roles: Roles, chunk: Chunk) -> Samples:
    events, keys = np.zeros(len(chunk), _EVENT), KeyMaker(NEWEST, None, None)
    for role in _IDS:
        if (column := roles[role]) is not None:
            events[role] = keys.of_values(chunk, column, Salt(key_prefix(role)))
            if role != "category":
                chunk.reject(is_missing(chunk.text(column)), column, f"the id of the {role}")
    if roles["time"] is None:
        events["fraction"] = np.nan  # equal to no other, so that each row is a moment of its own
    else:
        events["time"], events["fraction"] = chunk.times(roles["time"])
    return {"events": events}


@dataclass(frozen=True)
class _Timeline:
    """Some users' events, by user and then by time. Events of one moment do not see each other."""

    named: Description
    events: np.ndarray
    negatives: np.ndarray  # for each event, an item that its user never had; else its own
    user_start: np.ndarray  # for each event, the place of its user's first
    moment_start: np.ndarray  # and of the first at the same time
    is_last: np.ndarray

    @classmethod
    def of(cls, events: np.ndarray, catalog: np.ndarray, named: Description) -> "_Timeline":
        events = events[np.lexsort((events["fraction"], events["time"], events["user"]))]
        places = np.arange(len(events))
        new_user, new_time, new_fraction = (
            np.append(True, events[name][1:] != events[name][:-1])
            for name in ("user", "time", "fraction")
        )
        user_start, moment_start = (
            np.maximum.accumulate(places * is_new)
            for is_new in (new_user, new_user | new_time | new_fraction)
        )
        users = np.cumsum(new_user) - 1
        is_last = moment_start == moment_start[np.append(new_user[1:], True)][users]
        bits = random_bits(
            (places - user_start + events["user"]).view(np.uint64), salt("negatives")
        )
        items = _unseen_items(
            users, np.searchsorted(catalog["item"], events["item"]), len(catalog), bits
        )
        return cls(named, events, catalog[items], user_start, moment_start, is_last)

    @property
    def has_history(self) -> np.ndarray:
        return self.moment_start > self.user_start

    def samples(self, chosen: np.ndarray, max_length: int) -> Samples:
        """A negative and a positive for each of these events, as in the authors' files."""
        places, labels = np.repeat(chosen, 2), np.tile([False, True], len(chosen))
        rows = np.where(labels, self.events[places], self.negatives[places])
        exists = labels | (rows["item"] != self.events["item"][places])
        places, labels, rows = places[exists], labels[exists], rows[exists]
        rows["user"], ends = self.events["user"][places], self.moment_start[places]
        lengths = np.minimum(ends - self.user_start[places], max_length)
        earlier = self.events[
            np.repeat(ends - np.cumsum(lengths), lengths) + np.arange(lengths.sum())
        ]

        def keys(records: np.ndarray, table: str) -> np.ndarray:
            return records[table] % self.named.buckets if self.named.buckets else records[table]

        singles = np.stack([keys(rows, each.table) for each in self.named.singles], axis=1)
        lists = {
            f"list_{i}": Bags(keys(earlier, f.table), lengths)
            for i, f in enumerate(self.named.lists)
        }
        return {
            "keys": singles[:, :, None],
            "labels": labels[:, None],
            "groups": rows["user"],
            **lists,
        }


def _unseen_items(users: np.ndarray, items: np.ndarray, count: int, bits: np.ndarray) -> np.ndarray:
    """For each event, one of `count` items that its user has no event with; if there is none, its own."""
    pairs = np.unique(users * count + items)
    starts = np.searchsorted(pairs, np.arange(users[-1] + 2) * count)
    unseen = (count - np.diff(starts))[users]
    drawn = (bits >> np.uint64(1)).astype(np.int64) % np.maximum(unseen, 1)
    # Without the user's seen items below it, a pair's code counts the unseen ones.
    codes = pairs - (np.arange(len(pairs)) - starts[pairs // count])
    seen_below = np.searchsorted(codes, users * count + drawn, "right") - starts[users]
    return np.where(unseen > 0, drawn + seen_below, items)
