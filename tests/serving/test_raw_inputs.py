"""An exported model makes the keys that the converter made, by the version that it was trained on."""

import functools

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from densedemo.data.converters import keys
from densedemo.data.features import Hashed
from densedemo.data.format.datafile import open_data_file
from densedemo.data.schema import positional_schema
from densedemo.data.sources.chunk import Chunk, Dialect
from densedemo.data.sources.values import without_gaps
from tests.data.test_convert import as_text, converted
from tests.data.test_keys import LISTS, VALUES

PIECES = [*" \t\xa0\u2003\ufeff\n|;,[]{}'\"aZé019.-e\u0301\u0323", "E+", "NA", "None", "nan", "EU"]
CELLS = st.lists(st.sampled_from(PIECES), max_size=9).map("".join) | st.sampled_from(
    ["True", "FALSE", "1.00"]
)
KNOWN = [cell for cell, *_ in [*VALUES, *LISTS]] + ["1.23457E+11", "9e+19"]


@functools.cache
def exported(version, separator, buckets, spaced):
    import tensorflow as tf

    from densedemo.serving.signatures import RawValues

    source = {"kind": "table", "categorical": ["a"], "multi_valued": ["a"], "numeric": []}
    source |= {"list_separator": separator, "buckets_per_slot": buckets}
    if version > 1:  # version 0.1.0 wrote neither
        source |= {"key_versions": [1, version], "spaced_lists": [0] * spaced}
    inputs = RawValues(positional_schema(1, 1, lists=1, source=source), {}).inputs()
    prepare = tf.function(inputs.prepare, autograph=False).get_concrete_function(inputs.specs)
    return lambda cells: prepare(dict.fromkeys(inputs.specs, tf.constant(cells, tf.string)))


@settings(max_examples=150)
@given(
    st.lists(CELLS, min_size=1),
    st.sampled_from([1, 2]),
    st.sampled_from(
        [(None, None, False), (None, 7, True), (" ", None, False), ("::", 7, False), (".", 7, True)]
    ),
)
@example(KNOWN, 1, (None, None, False))
@example(KNOWN, 2, (None, None, False))
def test_the_exported_converter_gives_the_converters_keys(cluster, cells, version, flags):
    separator, buckets, spaced = flags
    chunk = Chunk.of(pa.array(cells), Dialect())
    values = keys.read_values(chunk, 0, version)
    items, places = keys.read_items(chunk, 0, version, separator, spaced)
    ends = np.append(0, np.cumsum(places)).astype(np.int32)
    lists = without_gaps(
        pa.ListArray.from_arrays(
            ends, pa.array([t or None for t in items.to_pylist()], pa.string())
        )
    )
    of_values, of_lists = (Hashed(f"{slot}:", version, buckets, slot) for slot in (0, 1))
    x = exported(version, *flags)(cells)
    np.testing.assert_array_equal(x["keys"][:, 0, 0], keys.hashed_keys(values, of_values))
    np.testing.assert_array_equal(x["list_0"].row_lengths(), lists.value_lengths())
    np.testing.assert_array_equal(x["list_0"].values, keys.hashed_keys(lists.flatten(), of_lists))


@pytest.mark.parametrize(
    "flags", [[], ["--max_length=a=2"], ["--max_length=a=1", "--newest_first=a"]]
)
def test_the_exported_converter_leaves_out_the_padding(cluster, here, flags):
    import tensorflow as tf

    from densedemo.serving.signatures import RawValues

    cells = ["7|8|9|0|0", "[0.0, 0.0, 8.0]", "0|0", "10|0|00"]
    content = as_text([["n", "a"], *enumerate(cells)])
    expected = converted("table", content, "--multi_valued=a", "--padding=a=0", *flags)["list_0"]
    x = RawValues(open_data_file("out.file").schema, {}).inputs().prepare({"a": tf.constant(cells)})
    assert x["a" if flags else "list_0"].to_list() == expected and expected[2] == []


def test_a_request_may_be_empty(cluster):
    x = exported(2, None, None, False)([])
    assert x["keys"].shape == (0, 1, 1) and x["list_0"].nrows() == 0
