"""What each converter does to a row, in stock TensorFlow ops, so that a served model takes raw values."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo.data.convert import criteo, spelling
from densedemo.data.convert.spelling import LIST_SEPARATOR, MISSING, Rewrite, Spelling
from densedemo.data.description import Description, Feature
from densedemo.data.names import identifier, key_prefix
from densedemo.data.schema import Schema
from densedemo.serving.tracing import traced_once

_CODE_POINTS = 1 << 21


@dataclass(frozen=True)
class Inputs:
    """A signature's inputs, and the way from them to what the model takes."""

    specs: dict[str, tf.TensorSpec]
    prepare: Callable[[Mapping[str, tf.Tensor]], Any]
    variables: tuple[tf.Variable, ...] = ()
    strict: bool = True  # whether a key outside a fixed table is an error
    columns: Mapping[str, str] = field(
        default_factory=dict
    )  # the column of each input that has another name


def raw_inputs(schema: Schema, raw_ids: Mapping[str, np.ndarray]) -> Inputs | None:
    """None if no converter made the data."""
    kind = schema.source.get("kind")
    if kind == "described" and schema.description:
        return described_inputs(schema.description)
    if kind == "movielens":
        return _movielens(raw_ids)
    return _criteo(schema) if kind == "criteo" else _table(schema) if kind == "table" else None


def _vectors(dtype: tf.DType, names: list[str]) -> dict[str, tf.TensorSpec]:
    return {name: tf.TensorSpec([None], dtype, name) for name in names}


def _movielens(raw_ids: Mapping[str, np.ndarray]) -> Inputs:
    """An unknown id becomes the key -1, which reads an initial value."""
    known = {
        side: tf.Variable(raw_ids[f"{side}_ids"], trainable=False) for side in ("user", "item")
    }

    def keys_of(ids: tf.Tensor, ordered: tf.Variable) -> tf.Tensor:
        places = tf.minimum(tf.searchsorted(ordered, ids, out_type=tf.int64), ordered.shape[0] - 1)
        return tf.where(
            tf.equal(tf.gather(ordered, places), ids), places, tf.constant(-1, tf.int64)
        )

    def prepare(columns: Mapping[str, tf.Tensor]) -> Any:
        return {
            "keys": _slots([keys_of(columns[side], ordered) for side, ordered in known.items()])
        }

    return Inputs(_vectors(tf.int64, list(known)), prepare, tuple(known.values()), strict=False)


def _criteo(schema: Schema) -> Inputs:
    counts = [f"I{i + 1}" for i in range(criteo.FLOATS)]
    names, buckets = [f"C{i + 1}" for i in range(criteo.SLOTS)], schema.source["buckets_per_slot"]

    def prepare(columns: Mapping[str, tf.Tensor]) -> Any:
        ids = _hexadecimal(tf.stack([columns[name] for name in names], axis=1)) + 1
        slots = tf.range(criteo.SLOTS, dtype=tf.int64)
        keys = slots * buckets + ids % buckets if buckets else slots * 2**criteo.SLOT_SHIFT + ids
        return {"keys": keys[:, :, tf.newaxis], "floats": _floats([columns[n] for n in counts])}

    return Inputs(_vectors(tf.float32, counts) | _vectors(tf.string, names), prepare)


def _hexadecimal(cells: tf.Tensor) -> tf.Tensor:
    """-1 for a blank."""
    cells, digits = tf.strings.lower(_respell(cells, rules=spelling.SPELLINGS[1])), criteo.ID_DIGITS
    blank = tf.strings.regex_full_match(cells, "|".join(map(re.escape, MISSING)))
    bad = ~(blank | tf.strings.regex_full_match(cells, f"[0-9a-f]{{1,{digits}}}"))
    complaint = [f"not an id of up to {digits} hexadecimal digits:", tf.boolean_mask(cells, bad)]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(bad), complaint)]):
        padded = tf.strings.substr(tf.strings.join(["0" * digits, cells]), -digits, digits)
    codes = tf.cast(tf.io.decode_raw(padded, tf.uint8, fixed_length=digits), tf.int64)
    values = tf.where(codes >= ord("a"), codes - ord("a") + 10, codes - ord("0"))
    ids = tf.reduce_sum(values * [16**place for place in reversed(range(digits))], axis=-1)
    return tf.where(blank, tf.constant(-1, tf.int64), ids)


def _table(schema: Schema) -> Inputs:
    source, taken = schema.source, set[str]()
    rules = spelling.SPELLINGS[max(schema.key_versions)]
    singles, lists, numbers = (
        [_input_name(column, taken) for column in source[role]]
        for role in ("categorical", "multi_valued", "numeric")
    )

    def by_place(values: tf.Tensor, slot: int) -> tf.Tensor:
        buckets = source["buckets_per_slot"]
        return _hash(values, tf.constant(f"{slot}:"), buckets=buckets) + slot * (buckets or 0)

    def prepare(columns: Mapping[str, tf.Tensor]) -> Any:
        keys = [
            by_place(_respell(columns[name], rules=rules), slot)
            for slot, name in enumerate(singles)
        ]
        samples = tf.shape(columns[(singles + lists)[0]])[0]
        x = {"keys": _slots(keys) if keys else tf.zeros([samples, 0, 1], tf.int64)}
        for i, name in enumerate(lists):
            spaced = i in source.get("spaced_lists", ())
            padding = source["padding"][i] if "padding" in source else None
            items = _split(
                columns[name],
                rules=rules,
                separator=source["list_separator"],
                spaced=spaced,
                padding=padding,
            )
            x[f"list_{i}"] = items.with_values(by_place(items.values, len(singles) + i))
        return x | ({"floats": _floats([columns[name] for name in numbers])} if numbers else {})

    return Inputs(_vectors(tf.string, singles + lists) | _vectors(tf.float32, numbers), prepare)


def described_inputs(named: Description) -> Inputs:
    rules, names = spelling.SPELLINGS[spelling.NEWEST], input_names(named.meanings())

    def keys_of(feature: Feature, cells: tf.Tensor) -> Any:
        prefix = tf.constant(key_prefix(feature.table))
        if feature.edges:
            below = tf.searchsorted(tf.constant(feature.edges), cells, "right", tf.int64)
            return tf.where(tf.math.is_nan(cells), tf.zeros_like(below), 1 + below)
        if not feature.is_list:
            return _hash(_respell(cells, rules=rules), prefix, buckets=named.buckets)
        items = _split(
            cells,
            rules=rules,
            separator=named.list_separator,
            spaced=feature.spaced,
            padding=feature.padding,
        )
        items = tf.reverse(items, [1]) if feature.newest_first else items
        items = items[:, -feature.max_length :] if feature.max_length else items
        return items.with_values(_hash(items.values, prefix, buckets=named.buckets))

    def prepare(columns: Mapping[str, tf.Tensor]) -> Any:
        x = {f.name: keys_of(f, columns[names[f.name]]) for f in named.features}
        for number in named.numbers:
            values = _floats([columns[names[number.name]]])
            x[number.name] = (
                tf.sign(values) * tf.math.log1p(tf.abs(values)) if number.log else values
            )
        return x

    texts = [names[feature.name] for feature in named.features if not feature.edges]
    numbers = [name for name in names.values() if name not in texts]
    renamed = {name: column for column, name in names.items() if name != column}
    return Inputs(
        _vectors(tf.string, texts) | _vectors(tf.float32, numbers), prepare, columns=renamed
    )


def input_names(columns: Collection[str]) -> dict[str, str]:
    """Each keeps its name, if a signature can have it."""
    taken = {name for name in columns if name == identifier(name)}
    legible = {n: n if re.search("[A-Za-z0-9]", n) else identifier(n) for n in columns}
    return {n: n if n == identifier(n) else _input_name(legible[n], taken) for n in columns}


def _input_name(column: str, taken: set[str]) -> str:
    """A signature's inputs are ASCII identifiers."""
    base = re.sub(r"[^A-Za-z0-9]+", "_", column).strip("_")
    base = base if base[:1].isalpha() else f"column_{base}".rstrip("_")
    name = next(
        n for n in (base, *(f"{base}_{i + 2}" for i in range(len(taken)))) if n not in taken
    )
    taken.add(name)
    return name


def _slots(keys: list[tf.Tensor]) -> tf.Tensor:
    return tf.stack(keys, axis=1)[:, :, tf.newaxis]


def _floats(columns: list[tf.Tensor]) -> tf.Tensor:
    """NaN stands for a blank."""
    floats = tf.stack(columns, axis=1)
    return tf.where(tf.math.is_nan(floats), 0.0, floats)


def _trim(cells: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_replace(cells, f"^[{spelling.SPACE}]+|[{spelling.SPACE}]+$", "")


def _matches(cells: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.regex_full_match(cells, f"(?s:.*)(?:{pattern})(?s:.*)")


def _rewrite(cells: tf.Tensor, rewrites: Iterable[Rewrite]) -> tf.Tensor:
    for each in rewrites:
        changed = cells
        for pattern, replacement in each.substitutions:
            changed = tf.strings.regex_replace(changed, pattern, replacement)
        if each.only_if:
            changed = tf.where(_matches(cells, each.only_if), changed, cells)
        cells = tf.where(_matches(cells, each.unless), cells, changed) if each.unless else changed
    return cells


@traced_once
def _respell(cells: tf.Tensor, *, rules: Spelling) -> tf.Tensor:
    values = _rewrite(_trim(cells), rules.values)
    return _compose(_write_out(values)) if rules.canonical else values


def _write_out(values: tf.Tensor) -> tf.Tensor:
    """1e+05 as 100000."""
    exact = _matches(values, spelling.EXPONENT_FORM) & ~_matches(values, spelling.ROUNDED)
    numbers = tf.strings.to_number(tf.where(exact, values, "0"), tf.float64)
    whole = exact & tf.equal(tf.floor(numbers), numbers) & (tf.abs(numbers) < 2.0**63)
    digits = tf.strings.as_string(tf.cast(tf.where(whole, numbers, 0), tf.int64))
    return tf.where(whole, digits, values)


def _compose(values: tf.Tensor) -> tf.Tensor:
    """Joins each letter to the accents after it, one a round."""
    table = sorted(
        (ord(pair[0]) * _CODE_POINTS + ord(pair[1]), ord(joined))
        for pair, joined in spelling.compositions().items()
    )
    pairs, results = tf.unstack(tf.constant(table, tf.int64), axis=1)
    characters = tf.strings.unicode_decode(values, "UTF-8")
    codes, rows = tf.cast(characters.values, tf.int64), characters.value_rowids()

    def following(column: tf.Tensor) -> tf.Tensor:
        return tf.pad(column, [[0, 1]], constant_values=-1)[1:]

    for _ in range(spelling.COMPOSING_ROUNDS):
        wanted = codes * _CODE_POINTS + following(codes)
        places = tf.minimum(tf.searchsorted(pairs, wanted), len(table) - 1)
        joins = tf.equal(tf.gather(pairs, places), wanted) & tf.equal(rows, following(rows))
        kept = ~tf.concat([[False], joins], 0)[:-1]
        codes = tf.boolean_mask(tf.where(joins, tf.gather(results, places), codes), kept)
        rows = tf.boolean_mask(rows, kept)
    composed = tf.RaggedTensor.from_value_rowids(
        tf.cast(codes, tf.int32), rows, characters.nrows(), validate=False
    )
    return tf.strings.unicode_encode(composed, "UTF-8")


@traced_once
def _hash(values: tf.Tensor, prefix: tf.Tensor, *, buckets: int | None) -> tf.Tensor:
    for written, meant in spelling.TRUTH.items():
        values = tf.where(tf.equal(values, written), meant, values)
    keys = tf.bitcast(tf.fingerprint(tf.strings.join([prefix, values])), tf.int64)
    return keys % buckets if buckets else keys


@traced_once
def _split(
    cells: tf.Tensor, *, rules: Spelling, separator: str | None, spaced: bool, padding: str | None
) -> tf.RaggedTensor:
    cells = _rewrite(_trim(cells), rules.unwrapping)
    literal = _matches(cells, spelling.LITERAL_LIST)
    lists = tf.strings.split(_rewrite(cells, rules.splitting(separator, spaced)), LIST_SEPARATOR)
    items = _respell(lists.values, rules=rules)
    present = tf.not_equal(items, "")
    if padding:
        present &= tf.not_equal(items, padding)
    if rules.canonical:
        present &= tf.gather(literal, lists.value_rowids()) | ~_matches(items, spelling.NULL_ITEM)
    return tf.ragged.boolean_mask(lists.with_values(items), lists.with_values(present))
