"""Converts a log of events into one sequence of items for each user, for next-item models."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from densedemo import console
from densedemo.arrays import Array
from densedemo.data.converters.by_user import EventsByUser, FirstOfEach, by_user
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.event_columns import Roles, hints_for, is_header, roles_in_order
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.keys import hashed_keys, read_values
from densedemo.data.converters.pieces import Parser
from densedemo.data.features import Hashed
from densedemo.data.format.header import Header
from densedemo.data.names import key_prefix
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import ITEM_IDS, TIME_UNITS, sequence_schema
from densedemo.data.sources.chunk import Chunk, is_missing
from densedemo.data.texts import as_bags
from densedemo.errors import DenseDemoError

_IDS = ("user", "item")
_EVENT = np.dtype([("user", "i8"), ("item", "i8"), ("time", "i8"), ("fraction", "f8")])


@dataclass
class _Tally:
    """Counts the users to train on, to validate and to test, and those whose last item is a repeat."""

    trained: int = 0
    validated: int = 0
    tested: int = 0
    repeats: int = 0


def convert(
    options: Options,
    stated: Mapping[str, str],
    max_length: int,
    validation: bool,
    header: bool | None,
) -> Header:
    """Converts the logs, and returns the new file's header.

    Args:
        stated: the name or number of the "user", "item", "rating" or "time", where the user has stated it.
        validation: also hold out each user's item before the last.
        header: whether the files have one; None finds that out.
    """
    conversion = Conversion(options, replace(hints_for(stated), header=header, is_header=is_header))
    for source in conversion.sources:
        source.check_header_is_clear()
    roles = roles_in_order(conversion.sources, stated, ignored=("rating",))
    ids = {role: FirstOfEach("key") for role in _IDS}

    units = set(TIME_UNITS)  # those that all times so far may count

    def events() -> Iterator[Array]:
        for chunk in conversion.rows([Parser(partial(_parse, r), r.values()) for r in roles]):
            for role in _IDS:
                ids[role].add({"key": chunk["events"][role], "id": chunk[role]})
            if len(times := chunk["events"]["time"]):
                ends = int(times.min()), int(times.max())
                units.intersection_update(
                    u for u, span in TIME_UNITS.items() if all(t in span for t in ends)
                )
            yield chunk["events"]

    with by_user(events(), _EVENT, options.output) as grouped:
        users, items = (ids[role].result() for role in _IDS)
        held_out, tally = 1 + validation, _Tally()
        schema = sequence_schema(
            len(items["key"]), max_length, roles[0]["time"] is not None, held_out
        )
        arrays = items["key"], items["id"].lengths.astype(np.int64), items["id"].keys
        sequences = _sequences(grouped, users["id"], items["key"], held_out, tally)
        extras = dict(zip(ITEM_IDS.arrays, arrays, strict=True))
        unit = {"time_unit": units.pop()} if units else {}
        schema = replace(schema, id_column="user", source={**schema.source, **unit})
        written = conversion.write(schema, sequences, extras)
    _report(tally, written.samples, len(items["key"]), validation)
    return written


def _parse(roles: Roles, chunk: Chunk, _: Findings) -> Samples:
    """Returns a chunk's events, with the text of each one's user and item."""
    events, texts = np.zeros(len(chunk), _EVENT), {}
    for role in _IDS:
        column = roles[role]
        assert column is not None
        values = read_values(chunk, column)
        events[role] = hashed_keys(values, Hashed(key_prefix(role)))
        texts[role] = as_bags(values.dictionary_decode())
        is_blank = is_missing(chunk.text(column)) | (texts[role].lengths == 0)
        chunk.reject(is_blank, column, f"the id of the {role}")
    if roles["time"] is not None:
        events["time"], events["fraction"] = chunk.times(roles["time"])
    return {"events": events, **texts}


def _sequences(
    grouped: EventsByUser, user_ids: Bags, items: Array, held_out: int, tally: _Tally
) -> Iterator[Samples]:
    """Yields the users' items in the order of time. Of two rows with the same time, the later one is last."""
    for group in grouped.groups():
        events = group[np.lexsort((group["fraction"], group["time"], group["user"]))]
        users, lengths = np.unique(events["user"], return_counts=True)
        keys, ends = np.searchsorted(items, events["item"]), np.cumsum(lengths)
        copies = np.add.reduceat(keys == np.repeat(keys[ends - 1], lengths), ends - lengths)
        tally.trained += int(np.sum(lengths >= held_out + 2))
        tally.validated += int(np.sum(lengths >= 3))
        tally.tested += int(np.sum(lengths >= 2))
        tally.repeats += int(np.sum(copies > 1))
        yield {
            "keys": np.zeros((len(users), 0, 1), np.int64),
            "list_0": Bags(keys, lengths),
            "times": Bags(events["time"], lengths),
            "ids": user_ids.take(np.searchsorted(grouped.users, users)),
        }
    if not tally.tested:
        raise DenseDemoError("no user has two events, so there is no next item. Check --user.")


def _report(tally: _Tally, users: int, items: int, validation: bool) -> None:
    validated = f"{tally.validated:,} to validate on, " if validation else ""
    console.info(
        f"Of {users:,} users of {items:,} items, {tally.trained:,} have enough events to train on, "
        f"{validated}and {tally.tested:,} to test on."
    )
    if tally.repeats:
        console.warn(
            f"For {tally.repeats:,} users the last item is one that they have had before. A model ranks "
            "such items only with --sequence_include_seen."
        )
