"""Arguments and results as they travel between pods: MessagePack, with NumPy's arrays. No code does."""

from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from densedemo.errors import DenseDemoError

_ALIGNMENT = 64


def encode(value: Any) -> bytes:
    """The MessagePack has each array's type, shape and place. The arrays follow it."""
    buffers, end = list[Any](), 0

    def set_aside(array: Any) -> Any:
        nonlocal end
        array = np.asarray(
            memoryview(array) if tf.is_tensor(array) and array.dtype.is_numeric else array
        )
        if array.dtype.kind in "OSU":  # strings
            return msgspec.msgpack.Ext(
                1, msgspec.msgpack.encode([array.shape, array.ravel().tolist()])
            )
        buffers.extend(
            [
                np.ascontiguousarray(array).reshape(-1).view(np.uint8),
                bytes(-array.nbytes % _ALIGNMENT),
            ]
        )
        start, end = end, end + array.nbytes + len(buffers[-1])
        return msgspec.msgpack.Ext(0, msgspec.msgpack.encode([array.dtype.str, array.shape, start]))

    head = msgspec.msgpack.encode(value, enc_hook=set_aside)
    return b"".join(
        [len(head).to_bytes(8, "little"), head, bytes(-(len(head) + 8) % _ALIGNMENT), *buffers]
    )


def decode(data: bytes) -> Any:
    """Its arrays are views of `data`."""
    end = 8 + int.from_bytes(data[:8], "little")

    def array(kind: int, described: memoryview) -> np.ndarray:
        if kind:
            shape, items = msgspec.msgpack.decode(described)
            return np.array(items, object).reshape(shape)
        dtype, shape, start = msgspec.msgpack.decode(described)
        return np.ndarray(shape, _plain(dtype), data, end + -end % _ALIGNMENT + start)

    return msgspec.msgpack.decode(data[8:end], ext_hook=array)


def _plain(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).kind not in "biuf":
        raise DenseDemoError(f"arrays of {dtype} cannot be sent between pods.")
    return dtype
