"""The bytes that travel between pods: MessagePack, followed by the contents of its arrays.

Only plain values and arrays of numbers or strings can be expressed, so decoding runs no code.
"""

import msgspec
import numpy as np
import tensorflow as tf

from densedemo.arrays import Array, Tensor
from densedemo.errors import DenseDemoError

_ALIGNMENT = 64
_LENGTH_BYTES = 8
_NUMBERS, _STRINGS = 0, 1  # The codes of the two MessagePack extensions.


def as_array(value: Tensor | Array) -> Array:
    """Returns a tensor as an array. Numbers are not copied."""
    if isinstance(value, np.ndarray) or not (tf.is_tensor(value) and value.dtype.is_numeric):
        return np.asarray(value)
    return np.asarray(memoryview(value))


def encode(value: object) -> bytes:
    """Returns the length of the MessagePack, the MessagePack itself, and then the arrays, each aligned."""
    buffers: list[bytes | memoryview] = []
    offset = 0

    def describe(tensor: Tensor | Array) -> object:
        nonlocal offset
        if isinstance(tensor, np.number | np.bool_):  # It stands where Python's own is declared.
            return tensor.item()
        array = as_array(tensor)
        if array.dtype.kind in "OSU":
            strings = msgspec.msgpack.encode([array.shape, array.ravel().tolist()])
            return msgspec.msgpack.Ext(_STRINGS, strings)
        description = msgspec.msgpack.encode([array.dtype.str, array.shape, offset])
        padding = bytes(-array.nbytes % _ALIGNMENT)
        buffers.extend([np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, padding])
        offset += array.nbytes + len(padding)
        return msgspec.msgpack.Ext(_NUMBERS, description)

    head = msgspec.msgpack.encode(value, enc_hook=describe)
    padding = bytes(-(_LENGTH_BYTES + len(head)) % _ALIGNMENT)
    return b"".join([len(head).to_bytes(_LENGTH_BYTES, "little"), head, padding, *buffers])


def decode(data: bytes) -> object:
    """Returns what `encode` was given, as lists and dicts. Its arrays of numbers are views of `data`."""
    head_end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES], "little")
    arrays_start = head_end + -head_end % _ALIGNMENT

    def read_array(code: int, description: memoryview) -> Array:
        if code == _STRINGS:
            shape, strings = msgspec.msgpack.decode(description)
            return np.array(strings, object).reshape(shape)
        name, shape, offset = msgspec.msgpack.decode(description)
        dtype = np.dtype(name)
        if dtype.kind not in "biuf":
            raise DenseDemoError(f"arrays of {dtype} cannot be sent between pods.")
        return np.ndarray(shape, dtype, data, arrays_start + offset)

    return msgspec.msgpack.decode(data[_LENGTH_BYTES:head_end], ext_hook=read_array)
