"""Finds the ids that a table's keys stand for. Nothing here imports TensorFlow."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from densedemo.arrays import Array
from densedemo.checkpoint import provenance
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.converters.conversion import Options
from densedemo.data.converters.raw_ids import ids_in_logs
from densedemo.data.features import Bucketized
from densedemo.data.renumbering import has_item_ids
from densedemo.data.schema import ITEM_IDS, Schema
from densedemo.data.texts import as_texts
from densedemo.errors import DenseDemoError

_BY_KEY = "--by_key writes the keys alone, which --initial_table and load_table take."
_RENUMBERING_LAYERS = ("StringLookup", "IntegerLookup", "TextVectorization", "Hashing")


def ids_for(checkpoint: Checkpoint, table: str, logs: Options | None) -> pa.Table | None:
    """Returns the columns `key` and `id` for a table, or None if its keys stand for nothing else."""
    if numbered := dict(checkpoint.arrays("data/")):
        return _numbered(numbered, table)
    schema = provenance.schema_of(checkpoint)
    if logs is not None and not schema:
        raise DenseDemoError(
            f"{checkpoint.path} does not say how its keys were made. Save it with `data=`."
        )
    if logs and logs.inputs and schema:
        return ids_in_logs(logs, schema, table)
    if schema and schema.kind == "criteo":
        raise DenseDemoError(
            f"the keys of table {table!r} are not the log's ids, but made of a column's number and an "
            f"id. {_BY_KEY}"
        )
    if logs is not None or (schema and schema.is_converted and not _has_buckets(schema, table)):
        raise DenseDemoError(
            f"the keys of table {table!r} are hashes, so --raw_ids needs the logs that have the ids. "
            f"Name them: --raw_ids LOG. {_BY_KEY}"
        )
    if _makes_keys(checkpoint):
        raise DenseDemoError(
            f"the model of {checkpoint.path} hashes or renumbers its inputs, so the keys of table "
            f"{table!r} need not be your ids. Call its layers on the ids to get their vectors. {_BY_KEY}"
        )
    return None


def _numbered(ids: dict[str, Array], table: str) -> pa.Table:
    """Returns the ids of sequences' items, or of a MovieLens table, whose name must say whose they are."""
    if has_item_ids(ids):
        texts = as_texts(ITEM_IDS.texts_in(ids))
        return pa.table({"key": np.arange(len(texts)), "id": texts})
    marks = {"user": ("user", "slot_0"), "item": ("item", "slot_1")}
    sides = [side for side in marks if any(mark in table for mark in marks[side])]
    if len(sides) != 1:
        raise DenseDemoError(
            f"the name of table {table!r} does not say whether it has users or items, and its keys "
            f"are not their ids. {_BY_KEY}"
        )
    known = ids[f"{sides[0]}_ids"]
    return pa.table({"key": np.arange(len(known)), "id": known})


def _has_buckets(schema: Schema, table: str) -> bool:
    """Returns whether the table's keys are the buckets of a number, which has no ids."""
    return any(isinstance(f.rule, Bucketized) and table in f.model_tables for f in schema.features)


def _makes_keys(checkpoint: Checkpoint) -> bool:
    """Returns whether a program's model takes strings, or has a layer that gives ids other numbers."""
    manifest = checkpoint.manifest
    arrays = (info.name for info in manifest.arrays if not info.name.endswith("/boundaries"))
    noted = _values_in([manifest.notes.get("keras"), manifest.notes.get("inputs")])
    return any(name.startswith("vocabularies/") for name in arrays) or any(
        value in ("string", *_RENUMBERING_LAYERS) for value in noted
    )


def _values_in(nest: object) -> Iterator[object]:
    if isinstance(nest, dict | list):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from _values_in(item)
    else:
        yield nest
