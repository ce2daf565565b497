"""Calls between pods, through the gRPC servers of `tf.distribute.experimental.rpc`.

Unlike a `tf.distribute.Server`, such a server belongs to no cluster: clients come and go as they like,
and every call has a deadline. Arguments and results are MessagePack, with NumPy's arrays.
"""

import secrets
import socket
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf

from densedemo.comm.ports import unproxied
from densedemo.errors import DenseDemoError, DivergedError, SharedError, UnreachableError
from densedemo.runtime.launch import split_address

_MOST_BYTES = (4 << 20) - 1024  # that gRPC takes at once; a longer message goes in parts
_IN_PARTS = "parts"
_BYTES = tf.TensorSpec([], tf.string)
_REPLY = tf.TensorSpec(
    [1], tf.string
)  # numpy_function never frees a string that it returns as a scalar
_ERRORS = {
    kind.__name__: kind for kind in (DenseDemoError, DivergedError, SharedError, UnreachableError)
}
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


class Service:
    """Answers calls at this pod's address. Each takes one of TensorFlow's inter-op threads while it lasts."""

    def __init__(self, address: str, methods: Mapping[str, Callable[..., Any]]) -> None:
        self._methods, self._parts = methods, dict[str, list[bytes]]()
        host, port = split_address(address)
        is_local = host in ("localhost", "127.0.0.1")
        try:  # gRPC would share the port with a server that is there already
            socket.create_server((host if is_local else "", port)).close()
        except OSError as error:
            raise DenseDemoError(f"cannot listen on {address}: {error.strerror}.") from error
        self._server = tf.distribute.experimental.rpc.Server.create(
            "grpc", address if is_local else f"[::]:{port}"
        )

        @tf.function(input_signature=[_BYTES] * 2, autograph=False)
        def call(name: tf.Tensor, request: tf.Tensor) -> tf.Tensor:
            return tf.numpy_function(self._answer, [name, request], tf.string)

        def register(number: tf.Tensor) -> tf.Tensor:
            self._server.register("answer", call)
            return number

        # The server keeps a bare pointer to the runtime that registers the function. An eager op's runtime
        # is freed with TensorFlow's kernel cache, as by any set_seed. An iterator has one of its own.
        self._registration = call, iter(tf.data.Dataset.range(1).map(register))
        next(self._registration[1])
        self._server.start()

    def close(self) -> None:
        """Waits for the calls under way."""
        del self._server

    def _answer(self, name: bytes, request: bytes) -> np.ndarray:
        """`name` is a method and perhaps a long message's token. "-" brings a part and "+" takes one."""
        method, _, token = name.decode().partition(" ")
        if method == "+":
            reply = self._parts[token].pop(0)
            if not self._parts[token]:
                del self._parts[token]
        elif method == "-":
            self._parts.setdefault(token, []).append(request)
            reply = b""
        else:
            reply = self._call(
                method, b"".join([*self._parts.pop(token), request]) if token else request
            )
        if len(reply) > _MOST_BYTES:
            self._parts[token := secrets.token_hex(8)] = parts = _in_parts(reply)
            reply = encode([_IN_PARTS, [token, len(parts)]])
        return np.array([reply], object)

    def _call(self, method: str, request: bytes) -> bytes:
        try:
            return encode([None, self._methods[method](*decode(request))])
        except DenseDemoError as error:
            return encode([type(error).__name__, str(error)])
        except Exception as error:
            traceback.print_exc()
            return encode(
                [
                    DenseDemoError.__name__,
                    f"a pod failed with {error!r}; its log has the traceback.",
                ]
            )


def _in_parts(message: bytes) -> list[bytes]:
    return [message[start : start + _MOST_BYTES] for start in range(0, len(message), _MOST_BYTES)]


class Peer:
    """Another pod's service. Any thread may call it."""

    def __init__(self, address: str, title: str, seconds: float) -> None:
        """`seconds` is the deadline of each call."""
        self.title, self._seconds = f"{title} at {address}", seconds
        (self.address,) = unproxied([address])
        self._client: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        return self.start(method, *arguments)()

    def start(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Sends the request, and returns the function that waits for its result."""
        *parts, last = _in_parts(encode(arguments))
        token = f" {secrets.token_hex(8)}" if parts else ""
        for part in parts:
            self._send("-" + token, part)()
        reply = self._send(method + token, last)

        def result() -> Any:
            kind, value = decode(reply())
            if kind == _IN_PARTS:
                kind, value = decode(
                    b"".join(self._send(f"+ {value[0]}", b"")() for _ in range(value[1]))
                )
            if kind:
                raise _ERRORS[kind](value)
            return value

        return result

    def _send(self, name: str, request: bytes) -> Callable[[], bytes]:
        deadline = int(1000 * self._seconds)
        client = self._client = self._client or self._connect(deadline)
        sent = client.call("answer", [tf.constant(name), tf.constant(request)], _REPLY, deadline)

        def reply() -> bytes:
            code, reason = sent.get_error()
            if code.numpy():
                self._client = None  # whose channel would wait ever longer between tries
                raise self._unreachable(reason.numpy().decode(errors="replace"))
            return sent.get_value().numpy()[0]

        return reply

    def _connect(self, deadline: int) -> Any:
        try:
            socket.create_connection(split_address(self.address), self._seconds).close()
            return tf.distribute.experimental.rpc.Client.create(
                "grpc", self.address, secrets.token_hex(8), deadline
            )
        except (OSError, tf.errors.OpError) as error:
            raise self._unreachable(str(error)) from error

    def _unreachable(self, reason: str) -> UnreachableError:
        first_line = reason.strip().partition("\n")[0]
        return UnreachableError(f"{self.title} does not answer ({first_line}).")
