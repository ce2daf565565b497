"""Converts MovieLens ratings, or any log of (user, item, rating, time), for the ncf model."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from densedemo.arrays import Array
from densedemo.data.converters.by_user import EventsByUser, by_user
from densedemo.data.converters.conversion import Conversion, Options
from densedemo.data.converters.event_columns import Roles, hints_for, roles_in_order
from densedemo.data.converters.findings import Findings
from densedemo.data.converters.pieces import Parser
from densedemo.data.format.header import Header
from densedemo.data.samples import Samples
from densedemo.data.schema import positional_schema
from densedemo.data.sources.chunk import Chunk

_RATING = np.dtype([("user", "i8"), ("item", "i8"), ("time", "i8"), ("fraction", "f8")])


def convert(options: Options, stated: Mapping[str, str]) -> Header:
    """Converts the logs, and returns the new file's header.

    `stated` has the name or number of the "user", "item", "rating" or "time", where the user has
    stated it.
    """
    conversion = Conversion(options, hints_for(stated))
    roles = roles_in_order(conversion.sources, stated)
    chunks = conversion.rows([Parser(partial(_parse, each), each.values()) for each in roles])
    with by_user((chunk["ratings"] for chunk in chunks), _RATING, options.output) as ratings:
        users, items = ratings.users, ratings.catalog["item"].copy()
        schema = positional_schema(2, 1, labels=False, source={"kind": "movielens"})
        schema = schema.with_ranges([(0, len(users)), (0, len(items))])
        pairs = _pairs(ratings, items)
        return conversion.write(schema, pairs, extras={"user_ids": users, "item_ids": items})


def _parse(roles: Roles, chunk: Chunk, _: Findings) -> Samples:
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


def _pairs(events: EventsByUser, items: Array) -> Iterator[Samples]:
    """Yields the distinct training pairs in order, and then each user's last pair.

    Of two rows with the same time, the later one is the last.
    """

    def as_samples(codes: Array) -> Samples:
        return {"keys": np.stack(np.divmod(codes, len(items)), axis=1)[:, :, None]}

    held_out = []
    for ratings in events.groups():
        user = np.searchsorted(events.users, ratings["user"])
        codes = user * len(items) + np.searchsorted(items, ratings["item"])  # one for each pair
        order = np.lexsort((ratings["fraction"], ratings["time"], user))
        held_out.append(codes[order[np.diff(user[order], append=-1) != 0]])
        yield as_samples(np.setdiff1d(codes, held_out[-1]))
    yield as_samples(np.concatenate(held_out))
