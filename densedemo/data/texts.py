"""Turns Arrow's arrays of text into the bytes that files hold, and back."""

import numpy as np
import pyarrow as pa

from densedemo.data.samples import Bags


def as_bags(texts: pa.Array) -> Bags:
    """Returns the bytes of each text. None of them may be null."""
    _, offsets, data = texts.buffers()
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset) if len(texts) else [0]
    return Bags(np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]], np.diff(ends))


def as_texts(utf8: Bags) -> pa.Array:
    """Reverses `as_bags`."""
    ends = np.append(0, np.cumsum(utf8.lengths)).astype(np.int32)
    return pa.StringArray.from_buffers(len(utf8), pa.py_buffer(ends), pa.py_buffer(utf8.keys))
