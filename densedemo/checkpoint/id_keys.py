"""Turns a log's own ids into the keys that a Reader gives them, for files of vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches
from densedemo.data.converters.keys import keys_of_ids, places_of_ids
from densedemo.data.features import Feature, Hashed, Hexadecimal, KeyRule, Renumbered
from densedemo.data.names import folded
from densedemo.errors import DenseDemoError

_SMALLEST_LIKELY_HASH = 2**44  # one hash in half a million is nearer to 0

# Takes ids. Gives their keys, and for each id whether it has one.
ToKeys = Callable[[pa.Array], tuple[Array, Array]]


@dataclass(frozen=True)
class Keying:
    """How the ids of one feature become keys.

    Attributes:
        tables: the names that the built-in models give its tables.
        columns: the names that it has in the log and in a batch, folded.
        rule: it is equal for two features that give an id the same key.
        key_range: of all its keys, unless they are hashes of 64 bits.
        to_keys: None if only its converter can make them.
    """

    tables: tuple[str, ...]
    columns: tuple[str, ...]
    rule: KeyRule
    key_range: tuple[int, int] | None
    to_keys: ToKeys | None

    @property
    def fills_64_bits(self) -> bool:
        return self.key_range is None

    def could_have_made(self, lowest: int, highest: int) -> bool:
        """Returns whether integers between these bounds may be its keys already."""
        if self.key_range:
            return self.key_range[0] <= lowest and highest < self.key_range[1]
        return could_be_hashes(lowest, highest)


def could_be_hashes(lowest: int, highest: int) -> bool:
    """Returns whether integers between these bounds are large enough to be 64-bit hashes."""
    return max(-lowest, highest) >= _SMALLEST_LIKELY_HASH


def keyings_in(batches: Batches) -> list[Keying | None]:
    """Returns the keying of each feature, or None for one whose keys stand for no other ids."""
    return [_keying_of(feature, batches) for feature in batches.schema.features]


def is_renumbered(batches: Batches, table: str) -> bool:
    """Returns whether a table's keys are the places of known ids, which hold only for these batches' file."""
    keyings = [keying for keying in keyings_in(batches) if keying]
    rules = {keying.rule for keying in [k for k in keyings if table in k.tables] or keyings}
    return len(rules) == 1 and isinstance(rules.pop(), Renumbered)


def keying_for(batches: Batches, table: str, column: str) -> Keying | None:
    """Returns the keying of the feature that a file's column of ids is for, or None if ids are keys."""
    keyings = [keying for keying in keyings_in(batches) if keying]
    if not keyings:
        return None
    candidates = (
        [keying for keying in keyings if table in keying.tables]
        or [keying for keying in keyings if folded(column) in keying.columns]
        or keyings
    )
    if len({keying.rule for keying in candidates}) > 1:
        names = ", ".join(keying.columns[0] for keying in candidates)
        raise DenseDemoError(
            f"each column of {batches.name} gives an id another key, and it is not known which one "
            f"table {table!r} is for. Name the file's column {column!r} after one of {names}, or "
            "`key` if it holds keys."
        )
    return candidates[0]


def _keying_of(feature: Feature, batches: Batches) -> Keying | None:
    rule, title = feature.rule, batches.schema.title_of(feature)
    if isinstance(rule, Renumbered):
        known = batches.raw_ids[rule.array]
        of_ncf = f"{title}_mf", f"{title}_mlp"
        tables = (*feature.model_tables, title, *of_ncf)
        columns = title, f"{title}_id"
        return Keying(tables, columns, rule, (0, len(known)), partial(places_of_ids, rule, known))
    if not isinstance(rule, Hashed | Hexadecimal):
        return None
    columns = folded(title), folded(feature.column or feature.name)
    to_keys = partial(keys_of_ids, rule) if isinstance(rule, Hashed) else None
    return Keying(feature.model_tables, columns, rule, rule.key_range, to_keys)
