"""What the converters do to a log's values, in stock TensorFlow ops, so that a served model does it too.

The results must equal those of `data/converters/keys.py`. The ops are part of an exported model's
fingerprint, so a model that is being served takes no update from code that has changed them.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import tensorflow as tf

from densedemo.arrays import Tensor
from densedemo.data import normalization
from densedemo.data.features import (
    Bucketized,
    Crossed,
    Feature,
    Hashed,
    Hexadecimal,
    Input,
    Number,
    Renumbered,
)
from densedemo.data.normalization import (
    LIST_SEPARATOR,
    MISSING,
    NORMALIZATIONS,
    Normalization,
    Rewrite,
)
from densedemo.data.schema import HISTORY, ITEM_IDS, TIME_UNITS, TIMES, Schema
from densedemo.data.sources.chunk import NUMBER
from densedemo.serving.tracing import traced_once

_CODE_POINTS = 1 << 21
_MOST_CROSSED_KEYS = 1 << 22  # A small request must not fill the memory.
# No rule changes such a value, and most ids are like that. One with a dash is too long for an exponent form.
_PLAIN = r"\w*|[\w-]{7,}"


# It is given each input's keys or numbers, and repeats those of a user for each candidate.
Spread = Callable[[Input, Tensor], Tensor]


def named_inputs(schema: Schema, cells: Mapping[str, Tensor], spread: Spread) -> dict[str, Tensor]:
    """Returns a batch of named features, given the raw values of the schema's `read_inputs` by name."""
    separator, by_name = schema.list_separator, {f.name: f for f in schema.read_features}

    def keys(feature: Feature) -> Tensor:
        return spread(feature, keys_of(feature, cells[feature.name], separator, {}))

    x = {}
    for feature in (*schema.list_features, *schema.single_features):
        if feature.is_cross:
            members = [keys(_unfolded(by_name[name])) for name in feature.crossing.members]
            x[feature.name] = _crossed_keys(feature, members)
            continue
        x[feature.name] = keys(feature)
        if weights := feature.weights:
            values = _weights_of(feature, cells[feature.name], cells[weights.name], separator)
            x[weights.name] = spread(weights, values)
    for number in schema.numbers:
        given = cells[number.name]
        values = _vectors_of(number, given) if number.length else floats_of([given], number.log)
        x[number.name] = spread(number, values)
    return x


def sequence_inputs(
    schema: Schema, cells: Mapping[str, Tensor], known_ids: Mapping[str, tf.Variable]
) -> dict[str, Tensor]:
    """Returns whole histories and any times, without the items that have no key."""
    rule = schema.features[0].hashing
    split = partial(_places, rules=NORMALIZATIONS[rule.version], separator=None, spaced=False)
    items = split(cells[HISTORY], as_ids=True)
    keys = _places_of(_hashed_keys(items.values, rule), known_ids[ITEM_IDS.array])
    columns = {HISTORY: keys}
    if TIMES in cells:
        texts = split(cells[TIMES], as_ids=False)
        problem = (
            f"{TIMES} needs a number for each item of {HISTORY}, such as its seconds since 1970"
        )
        with requiring(tf.equal(items.row_splits, texts.row_splits), problem):
            digits = tf.where(
                keys >= 0, tf.strings.regex_replace(texts.values, r"\.[0-9]*$", ""), "0"
            )
        with requiring(tf.strings.regex_full_match(digits, "-?[0-9]{1,19}"), problem):
            times = tf.strings.to_number(tf.identity(digits), tf.int64)
        if unit := schema.time_unit:
            is_likely = (times >= TIME_UNITS[unit].start) & (times < TIME_UNITS[unit].stop)
            with requiring(
                is_likely | (keys < 0), f"{TIMES} must be {unit} since 1970, from 1990 to 2100"
            ):
                times = tf.identity(times)
        columns[TIMES] = times
    is_known = items.with_values(keys >= 0)
    return {n: tf.ragged.boolean_mask(items.with_values(v), is_known) for n, v in columns.items()}


def inputs_by_place(
    schema: Schema,
    cells: Mapping[str, Tensor],
    known_ids: Mapping[str, tf.Variable],
    spread: Spread,
) -> dict[str, Tensor]:
    """Returns the same for features that go by place."""

    def keys(feature: Feature) -> Tensor:
        return spread(
            feature, keys_of(feature, cells[feature.name], schema.list_separator, known_ids)
        )

    x = {feature.name: keys(feature) for feature in schema.list_features}
    singles, rule = schema.single_features, schema.features[0].rule
    if isinstance(rule, Hexadecimal):  # all of Criteo's columns at once, which takes far fewer ops
        ids = tf.stack([spread(feature, cells[feature.name]) for feature in singles], axis=1)
        x["keys"] = hexadecimal_keys(ids, rule)[:, :, tf.newaxis]
    elif singles:
        x["keys"] = tf.stack(list(map(keys, singles)), axis=1)[:, :, tf.newaxis]
    else:
        x["keys"] = tf.zeros([x[schema.features[0].name].nrows(), 0, 1], tf.int64)
    if schema.numbers:
        x["floats"] = floats_of([spread(number, cells[number.name]) for number in schema.numbers])
    return x


def keys_of(
    feature: Feature, cells: Tensor, separator: str | None, known_ids: Mapping[str, tf.Variable]
) -> Tensor:
    """Returns a feature's keys for a vector of raw values. Those of a list are ragged."""
    if isinstance(feature.rule, Bucketized):
        below = tf.searchsorted(tf.constant(feature.rule.edges), cells, "right", tf.int64)
        return tf.where(tf.math.is_nan(cells), tf.zeros_like(below), 1 + below)
    if isinstance(feature.rule, Renumbered):
        return _places_of(cells, known_ids[feature.rule.array])
    rule, rules = feature.hashing, NORMALIZATIONS[feature.hashing.version]
    if not feature.is_list:
        return _hashed_keys(_normalize(cells, rules=rules), rule)
    items = _split(
        cells, rules=rules, separator=separator, spaced=feature.spaced, padding=feature.padding
    )
    items = _newest(items, feature)
    return items.with_values(_hashed_keys(items.values, rule))


def hexadecimal_keys(cells: Tensor, rule: Hexadecimal) -> Tensor:
    """Returns the keys of hexadecimal ids `[samples, slots]`, given the rule of the first slot."""
    cells, digits = tf.strings.lower(_normalize(cells, rules=NORMALIZATIONS[1])), rule.DIGITS
    blank = tf.strings.regex_full_match(cells, "|".join(map(re.escape, MISSING)))
    bad = ~(blank | tf.strings.regex_full_match(cells, f"[0-9a-f]{{1,{digits}}}"))
    complaint = [f"not an id of up to {digits} hexadecimal digits:", tf.boolean_mask(cells, bad)]
    with tf.control_dependencies([tf.debugging.Assert(~tf.reduce_any(bad), complaint)]):
        padded = tf.strings.substr(tf.strings.join(["0" * digits, cells]), -digits, digits)
    codes = tf.cast(tf.io.decode_raw(padded, tf.uint8, fixed_length=digits), tf.int64)
    values = tf.where(codes >= ord("a"), codes - ord("a") + 10, codes - ord("0"))
    ids = tf.reduce_sum(values * [16**place for place in reversed(range(digits))], axis=-1)
    keys = tf.where(blank, tf.constant(-1, tf.int64), ids) + 1
    first_keys = tf.range(cells.shape[1], dtype=tf.int64) * rule.stride
    return first_keys + (keys % rule.buckets if rule.buckets else keys)


def floats_of(columns: list[Tensor], log: bool = False) -> Tensor:
    """Returns vectors of numbers as `[samples, columns]`. NaN stands for a blank, and becomes 0."""
    floats = tf.stack(columns, axis=1)
    with requiring(
        ~tf.math.is_inf(floats), "a number is infinite. Send finite ones, or NaN for a blank"
    ):
        floats = _without_nan(floats)
    return tf.sign(floats) * tf.math.log1p(tf.abs(floats)) if log else floats


def _vectors_of(number: Number, given: Tensor) -> Tensor:
    """TensorFlow does not hold a request to its signature's shape, and would broadcast a single number."""
    fits = tf.equal(tf.size(given), tf.shape(given)[0] * number.length)
    problem = (
        f"{number.name} needs {number.length} finite numbers for each sample, or NaN for blanks"
    )
    with requiring(fits & ~tf.reduce_any(tf.math.is_inf(given)), problem):
        return _without_nan(given)


def _without_nan(floats: Tensor) -> Tensor:
    return tf.where(tf.math.is_nan(floats), 0.0, floats)


def _newest(items: tf.RaggedTensor, feature: Feature) -> tf.RaggedTensor:
    """Returns the items that a list keeps, oldest first."""
    if feature.newest_first:
        items = tf.reverse(items, [1])
    return items[:, -feature.max_length :] if feature.max_length else items


def _weights_of(
    feature: Feature, lists: Tensor, cells: Tensor, separator: str | None
) -> tf.RaggedTensor:
    """Returns the weight of each item that a list keeps. A gap has a place among the weights too."""
    rules = NORMALIZATIONS[feature.hashing.version]
    items = _places(lists, rules=rules, separator=separator, spaced=feature.spaced, as_ids=True)
    texts = _places(cells, rules=rules, separator=separator, spaced=False, as_ids=False)
    problem = f"{feature.name} needs a weight of 0 or more for each of its items"
    with requiring(tf.equal(items.row_splits, texts.row_splits), problem):
        is_item = tf.not_equal(items.values, "") & tf.not_equal(items.values, feature.padding or "")
    kept = tf.ragged.boolean_mask(texts, texts.with_values(is_item))
    digits = tf.where(_matches(kept.values, NUMBER), kept.values, "nan")
    weights = tf.cast(tf.strings.to_number(digits, tf.float64), tf.float32)
    with requiring((weights >= 0) & tf.math.is_finite(weights), problem):
        weights = tf.identity(weights)
    return _newest(kept.with_values(weights), feature)


def _unfolded(feature: Feature) -> Feature:
    is_hashed = isinstance(feature.rule, Hashed)
    return replace(feature, rule=replace(feature.hashing, buckets=None)) if is_hashed else feature


def _crossed_keys(feature: Feature, members: Sequence[Tensor]) -> Tensor:
    """Returns a cross's keys, as `converters/crosses.py` makes them of its members'."""
    rule: Crossed = feature.crossing
    if not feature.is_list:
        return _hash_rows(members, rule)
    lists = [keys for keys in members if isinstance(keys, tf.RaggedTensor)]
    sizes = tf.reduce_prod([tf.cast(keys.row_lengths(), tf.float64) for keys in lists], axis=0)
    fits = (sizes <= rule.MOST_KEYS) & (tf.reduce_sum(sizes) <= _MOST_CROSSED_KEYS)
    problem = f"has over {rule.MOST_KEYS} combinations in a sample, or {_MOST_CROSSED_KEYS} in all"
    with requiring(fits, feature.name, problem):
        numbers = tf.ragged.range(tf.cast(sizes, tf.int64))
    rows, rest, words = numbers.value_rowids(), numbers.values, []
    for keys in reversed(members):
        if isinstance(keys, tf.RaggedTensor):
            lengths = tf.gather(keys.row_lengths(), rows)
            words.append(
                tf.gather(keys.values, tf.gather(keys.row_starts(), rows) + rest % lengths)
            )
            rest //= lengths
        else:
            words.append(tf.gather(keys, rows))
    return numbers.with_values(_hash_rows(words[::-1], rule))


def _hash_rows(words: Sequence[Tensor], rule: Crossed) -> Tensor:
    seeds = tf.fill(tf.shape(words[0]), tf.constant(rule.seed, tf.int64))
    keys = tf.bitcast(tf.fingerprint(tf.stack([seeds, *words], axis=1)), tf.int64)
    return keys % rule.buckets if rule.buckets else keys


def requiring(holds: Tensor, *problem: str | Tensor) -> AbstractContextManager[object]:
    """Returns a block whose ops run only if all of `holds` is true, and else fails the request."""
    return tf.control_dependencies([tf.debugging.Assert(tf.reduce_all(holds), list(problem))])


def _hashed_keys(values: Tensor, rule: Hashed) -> Tensor:
    keys = _hash(values, tf.constant(rule.salt), buckets=rule.buckets)
    return keys if rule.slot is None else keys + rule.first_key


def _places_of(ids: Tensor, ordered: tf.Variable) -> Tensor:
    """Returns the place of each id among the sorted ones, or -1 for an id that they lack."""
    places = tf.minimum(tf.searchsorted(ordered, ids, out_type=tf.int64), ordered.shape[0] - 1)
    return tf.where(tf.equal(tf.gather(ordered, places), ids), places, tf.constant(-1, tf.int64))


def _trim(cells: Tensor) -> Tensor:
    return tf.strings.regex_replace(
        cells, f"^[{normalization.SPACE}]+|[{normalization.SPACE}]+$", ""
    )


def _matches(cells: Tensor, pattern: str) -> Tensor:
    return tf.strings.regex_full_match(cells, f"(?s:.*)(?:{pattern})(?s:.*)")


def _rewrite(cells: Tensor, rewrites: Iterable[Rewrite]) -> Tensor:
    for step in rewrites:
        changed = cells
        for pattern, replacement in step.substitutions:
            changed = tf.strings.regex_replace(changed, pattern, replacement)
        if step.only_if:
            changed = tf.where(_matches(cells, step.only_if), changed, cells)
        cells = tf.where(_matches(cells, step.unless), cells, changed) if step.unless else changed
    return cells


@traced_once
def _normalize(cells: Tensor, *, rules: Normalization) -> Tensor:
    are_plain = tf.reduce_all(tf.strings.regex_full_match(cells, _PLAIN))
    return tf.cond(are_plain, lambda: cells, lambda: _normalize_any(cells, rules=rules))


@traced_once
def _normalize_any(cells: Tensor, *, rules: Normalization) -> Tensor:
    values = _rewrite(_trim(cells), rules.values)
    return _compose(_write_out(values)) if rules.canonical else values


def _write_out(values: Tensor) -> Tensor:
    """Writes 1e+05 as 100000."""
    exact = _matches(values, normalization.EXPONENT_FORM) & ~_matches(values, normalization.ROUNDED)
    numbers = tf.strings.to_number(tf.where(exact, values, "0"), tf.float64)
    whole = exact & tf.equal(tf.floor(numbers), numbers) & (tf.abs(numbers) < 2.0**63)
    digits = tf.strings.as_string(tf.cast(tf.where(whole, numbers, 0), tf.int64))
    return tf.where(whole, digits, values)


def _compose(values: Tensor) -> Tensor:
    """Joins each letter to the accents after it, one accent in each round."""
    table = sorted(
        (ord(pair[0]) * _CODE_POINTS + ord(pair[1]), ord(joined))
        for pair, joined in normalization.compositions().items()
    )
    pairs, results = tf.unstack(tf.constant(table, tf.int64), axis=1)
    characters = tf.strings.unicode_decode(values, "UTF-8")
    codes, rows = tf.cast(characters.values, tf.int64), characters.value_rowids()

    def following(column: Tensor) -> Tensor:
        return tf.pad(column, [[0, 1]], constant_values=-1)[1:]

    for _ in range(normalization.COMPOSING_ROUNDS):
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
def _hash(values: Tensor, prefix: Tensor, *, buckets: int | None) -> Tensor:
    for written, meant in normalization.TRUTH.items():
        values = tf.where(tf.equal(values, written), meant, values)
    keys = tf.bitcast(tf.fingerprint(tf.strings.join([prefix, values])), tf.int64)
    return keys % buckets if buckets else keys


@traced_once
def _split(
    cells: Tensor, *, rules: Normalization, separator: str | None, spaced: bool, padding: str | None
) -> Tensor:
    """Returns each cell as a ragged list of normalised items, without gaps and padding."""
    cells = _rewrite(_trim(cells), rules.unwrapping)
    literal = _matches(cells, normalization.LITERAL_LIST)
    lists = tf.strings.split(_rewrite(cells, rules.splitting(separator, spaced)), LIST_SEPARATOR)
    items = _normalize(lists.values, rules=rules)
    present = tf.not_equal(items, "")
    if padding:
        present &= tf.not_equal(items, padding)
    if rules.canonical:
        present &= tf.gather(literal, lists.value_rowids()) | ~_matches(
            items, normalization.NULL_ITEM
        )
    return tf.ragged.boolean_mask(lists.with_values(items), lists.with_values(present))


@traced_once
def _places(
    cells: Tensor, *, rules: Normalization, separator: str | None, spaced: bool, as_ids: bool
) -> Tensor:
    """Returns each cell as a ragged list with a blank for each gap, as `sources/values.py` splits it."""
    cells = _rewrite(_trim(cells), rules.unwrapping)
    lists = tf.strings.split(_rewrite(cells, rules.splitting(separator, spaced)), LIST_SEPARATOR)
    items = _normalize(lists.values, rules=rules) if as_ids else _trim(lists.values)
    rows, places = lists.value_rowids(), tf.range(tf.size(items, tf.int64))

    def in_cells_like(pattern: str) -> Tensor:
        return tf.gather(_matches(cells, pattern), rows)

    is_first = tf.equal(places, tf.gather(lists.row_starts(), rows))
    is_last = tf.equal(places + 1, tf.gather(lists.row_limits(), rows))
    is_edge = is_first & in_cells_like(normalization.OPENS_WITH_A_BLANK)
    is_edge |= is_last & in_cells_like(normalization.CLOSES_WITH_A_BLANK)
    is_null = ~in_cells_like(normalization.LITERAL_LIST) & _matches(items, normalization.NULL_ITEM)
    is_place = lists.with_values(~is_edge | tf.not_equal(items, ""))
    return tf.ragged.boolean_mask(lists.with_values(tf.where(is_null, "", items)), is_place)
