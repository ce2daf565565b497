"""Turns a log's own ids into the keys that a Reader gives them, for files of vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from densedemo.data.convert import values
from densedemo.data.convert.keys import KeyMaker, Salt
from densedemo.data.convert.spelling import NEWEST, SPELLINGS
from densedemo.data.described.conversion import salt_of
from densedemo.data.names import folded
from densedemo.data.reader import Batches
from densedemo.errors import DenseDemoError

_SMALLEST_LIKELY_HASH = 2**44  # one hash in half a million is nearer to 0

# Takes ids. Gives their keys, and for each id whether it has one.
ToKeys = Callable[[pa.Array], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Keying:
    """How the ids of one slot or list become keys.

    Attributes:
        tables: the names that the built-in models give its tables.
        columns: the names that it has in the log and in a batch, folded.
        salt: equal for two that give an id the same key.
        key_range: of all its keys, unless they are hashes of 64 bits.
        to_keys: None if only its converter can make them.
    """

    tables: tuple[str, ...]
    columns: tuple[str, ...]
    salt: object
    key_range: tuple[int, int] | None
    to_keys: ToKeys | None

    @property
    def fills_64_bits(self) -> bool:
        return self.key_range is None

    def could_have_made(self, lowest: int, highest: int) -> bool:
        """Whether integers between these bounds may be its keys already."""
        if self.key_range:
            return self.key_range[0] <= lowest and highest < self.key_range[1]
        return could_be_hashes(lowest, highest)


def could_be_hashes(lowest: int, highest: int) -> bool:
    return max(-lowest, highest) >= _SMALLEST_LIKELY_HASH


def keyings_in(batches: Batches) -> list[Keying | None]:
    """For each slot, and then each list. None where the keys are the numbers that the user gave."""
    schema, source = batches.schema, batches.schema.source
    if named := schema.description:
        hashed = partial(_hashed, NEWEST, named.buckets)
        return [
            None
            if f.edges
            else Keying(
                (f.table, f"wide_{f.table}"),
                (folded(f.name), folded(f.column or f.name)),
                salt_of(f),
                (0, named.buckets) if named.buckets else None,
                partial(hashed, salt_of(f)),
            )
            for f in named.features
        ]
    slots = [f"slot_{i}" for i in range(schema.slots)] + schema.list_names
    if batches.raw_ids:
        sides = {name.removesuffix("_ids"): ids for name, ids in batches.raw_ids.items()}
        return [
            Keying(
                (slot, f"wide_{slot}", side, f"{side}_mf", f"{side}_mlp"),
                (side, f"{side}_id"),
                side,
                (0, len(sides[side])),
                partial(_numbered, sides[side]),
            )
            for slot, side in zip(slots, ("user", "item"), strict=True)
        ]
    if "keys" not in source:
        return [None] * len(slots)
    buckets, found = source.get("buckets_per_slot"), list[Keying | None]()
    columns = [*source.get("categorical", []), *source.get("multi_valued", [])] or slots
    for i, (slot, column) in enumerate(zip(slots, columns, strict=True)):
        salt, versions = KeyMaker(NEWEST, buckets, None).by_place(i), schema.key_versions
        key_range = (salt.first_key, salt.first_key + buckets) if buckets else None
        to_keys = partial(_hashed, max(versions), buckets, salt) if versions else None
        found.append(Keying((slot, f"wide_{slot}"), (folded(column),), salt, key_range, to_keys))
    return found


def keying_for(batches: Batches, table: str, column: str) -> Keying | None:
    """That of the data's column which a file's column of ids stands for. None if ids are keys."""
    keyings = [keying for keying in keyings_in(batches) if keying]
    if not keyings:
        return None
    candidates = (
        [keying for keying in keyings if table in keying.tables]
        or [keying for keying in keyings if folded(column) in keying.columns]
        or keyings
    )
    if len({keying.salt for keying in candidates}) > 1:
        names = ", ".join(keying.columns[0] for keying in candidates)
        raise DenseDemoError(
            f"each column of {batches.name} gives an id another key, and it is not known which one "
            f"table {table!r} is for. Name the file's column {column!r} after one of {names}, or "
            "`key` if it holds keys."
        )
    return candidates[0]


def _hashed(
    version: int, buckets: int | None, salt: Salt, ids: pa.Array
) -> tuple[np.ndarray, np.ndarray]:
    texts = values.respell(pc.utf8_trim_whitespace(ids.cast(pa.string())), SPELLINGS[version])
    return KeyMaker(version, buckets, None).hash(texts, salt), np.ones(len(ids), bool)


def _numbered(known: np.ndarray, ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    places = pc.index_in(ids.cast(pa.string()), pa.array(known).cast(pa.string()))
    return places.fill_null(0).to_numpy().astype(np.int64), values.as_mask(places.is_valid())
