"""Typed calls between pods, over gRPC. Clients come and go as they like, and every call has a deadline.

A caller names the method itself, as in `peer.call(Server.pull, True)`. The method's annotations are the
format of its messages: arguments and results are checked against them when they arrive.

A pod answers only calls that carry the job's token, and checks that before it reads their arguments.
"""

import functools
import hmac
import inspect
import ipaddress
import os
import queue
import socket
import threading
import traceback
import typing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import grpc
import msgspec

from densedemo.errors import DenseDemoError, DivergedError, SharedError
from densedemo.ps.cluster.credentials import JOB_SECRET, Credentials
from densedemo.ps.cluster.encoding import decode, encode
from densedemo.ps.cluster.errors import UnreachableError, WrongSecretError
from densedemo.runtime.launch import split_address

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
# It takes the caller's session and the method's name, and may refuse the call or wrap it.
Guard: TypeAlias = Callable[[str, str], AbstractContextManager[object]]
Method: TypeAlias = Callable[..., object]

_PART_BYTES = 64 << 20  # A longer message goes as a stream of parts, as gRPC's own limit is 2 GB.
_SERVICE = "/densedemo.Pod/"
_TOKEN = "job-token-bin"
_SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", _PART_BYTES),
    ("grpc.so_reuseport", 0),  # Otherwise two jobs could share a port, and each other's calls.
)
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", _PART_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # Retries would keep a copy of each request.
    ("grpc.use_local_subchannel_pool", 1),  # A new channel then makes a new connection.
)
_ERRORS = {
    kind.__name__: kind for kind in (DenseDemoError, DivergedError, SharedError, UnreachableError)
}


class _Request(msgspec.Struct, array_like=True):
    session: str
    arguments: list[object]


class _Reply(msgspec.Struct, array_like=True):
    result: object = None
    error: tuple[str, str] | None = None  # The name of its class, and its message.


@functools.cache
def _signature(function: Method) -> tuple[list[Any], Any]:
    """Returns the types of a method's arguments after `self`, and that of its result."""
    types = typing.get_type_hints(function)
    _, *names = inspect.signature(function).parameters
    return [types[name] for name in names], types["return"]


def read_arguments(function: Method, arguments: list[object]) -> list[object]:
    """Returns decoded arguments as the types that a method of some class declares."""
    types = _signature(function)[0][: len(arguments)]
    return [msgspec.convert(value, kind) for value, kind in zip(arguments, types, strict=True)]


def read_result(function: Callable[..., R], result: object) -> R:
    """Returns a decoded result as the type that a method of some class declares."""
    converted: R = msgspec.convert(result, _signature(function)[1])
    return converted


class Service:
    """Answers calls at this pod's address. If that is a loopback address, it listens there alone.

    Args:
        methods: the bound methods that may be called. Their names must differ.
        threads: each call takes one of these while it lasts.
    """

    def __init__(
        self,
        address: str,
        methods: Iterable[Method],
        credentials: Credentials,
        threads: int,
        guard: Guard = lambda session, name: nullcontext(),
    ) -> None:
        host, port = split_address(address)
        is_local = _is_loopback(host)
        tls = credentials.for_server()
        self._threads = _DaemonThreads(threads)
        router = _Router(methods, credentials.token, guard)
        self._server = grpc.server(self._threads, [router], options=_SERVER_OPTIONS)
        where = address if is_local else f"[::]:{port}"
        try:
            # gRPC does not say why it cannot listen, and is content with one of a name's addresses.
            family = socket.AF_INET6 if is_local and ":" in host else socket.AF_INET
            socket.create_server((host if is_local else "", port), family=family).close()
            if tls:
                self._server.add_secure_port(where, tls)
            else:
                self._server.add_insecure_port(where)
        except (OSError, RuntimeError) as error:
            reason = getattr(error, "strerror", "gRPC cannot bind it")
            raise DenseDemoError(f"cannot listen on {address}: {reason}.") from error
        self._server.start()
        self._threads.start()

    def close(self) -> None:
        """Cancels the calls under way, and waits for their methods to return."""
        self._server.stop(None).wait()
        self._threads.stop()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Router(grpc.GenericRpcHandler):
    """Finds the handler of a call from its headers alone. A call without the token gets a refusal."""

    def __init__(self, methods: Iterable[Method], token: bytes, guard: Guard) -> None:
        handler = grpc.stream_stream_rpc_method_handler
        self._token = token
        self._refusal = handler(_refuse)
        self._handlers = {
            _SERVICE + method.__name__: handler(partial(_answer, method, guard))
            for method in methods
        }

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler | None:
        token = dict(call.invocation_metadata).get(_TOKEN, b"")
        if not hmac.compare_digest(token, self._token):
            return self._refusal
        return self._handlers.get(call.method)


def _refuse(parts: Iterable[bytes], context: grpc.ServicerContext) -> None:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call lacks the job's token")


def _answer(
    method: Method,
    guard: Guard,
    parts: Iterable[bytes],
    context: grpc.ServicerContext,
) -> Iterator[bytes]:
    data = b"".join(parts)
    if not context.is_active():  # The caller has given up, perhaps in the middle of the request.
        return iter(())
    try:
        assert inspect.ismethod(method)
        request = msgspec.convert(decode(data), _Request)
        with guard(request.session, method.__name__):
            result = method(*read_arguments(method.__func__, request.arguments))
        reply = encode(_Reply(result))
    except DenseDemoError as error:
        reply = encode(_Reply(error=(type(error).__name__, str(error))))
    except Exception as error:
        traceback.print_exc()
        message = f"a pod failed with {error!r}; its log has the traceback."
        reply = encode(_Reply(error=(DenseDemoError.__name__, message)))
    return _in_parts(reply)


def _in_parts(message: bytes) -> Iterator[bytes]:
    return (message[start : start + _PART_BYTES] for start in range(0, len(message), _PART_BYTES))


class _DaemonThreads:
    """The executor of a gRPC server that goes on answering while its program exits.

    Python shuts every `ThreadPoolExecutor` down before it runs the `atexit` functions, and it is in one
    of those that the chief tells the other pods that the job is over.
    """

    def __init__(self, count: int) -> None:
        self._tasks = queue.SimpleQueue[tuple[Future[object], Callable[[], object]] | None]()
        self._threads = [
            threading.Thread(target=self._work, name="densedemo-calls", daemon=True)
            for _ in range(count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(
        self, function: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[object]:
        future = Future[object]()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def stop(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while task := self._tasks.get():
            future, function = task
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del task, future, function  # They hold the call's messages.


class Peer:
    """The client of another pod's service. Any thread may call it.

    Args:
        name: what messages call that pod.
        seconds: the deadline of each call.
        session: the start of the job that the caller belongs to. The service's guard gets it.
    """

    def __init__(
        self, address: str, name: str, seconds: float, credentials: Credentials, session: str = ""
    ) -> None:
        # The system's resolver finds a pod's name wherever other programs do.
        os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
        self.address = address
        self._name = f"{name} at {address}"
        self._seconds = seconds
        self._session = session
        self._headers = [(_TOKEN, credentials.token)]
        self._tls = credentials.for_client()
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None

    def call(self, method: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Calls a method of the other pod, and returns its result or raises its error."""
        return self.start(method, *args, **kwargs)()

    def start(
        self, method: Callable[Concatenate[S, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Callable[[], R]:
        """Sends the request, and returns the function that waits for its result.

        Dropping that function cancels the call.
        """
        assert not kwargs, "arguments travel by position"
        request = encode(_Request(self._session, list(args)))
        path = _SERVICE + method.__name__
        with self._lock:
            channel = self._channel = self._channel or self._connect()
            if len(request) <= _PART_BYTES:  # A stream of requests would cost a thread.
                call = channel.unary_stream(path)(request, self._seconds, self._headers)
            else:
                call = channel.stream_stream(path)(_in_parts(request), self._seconds, self._headers)

        def wait() -> R:
            try:
                reply = msgspec.convert(decode(b"".join(call)), _Reply)
            except grpc.RpcError:
                raise self._failure(channel, call.code(), call.details()) from None
            if reply.error:
                kind, message = reply.error
                raise _ERRORS.get(kind, DenseDemoError)(message)
            return read_result(method, reply.result)

        return wait

    def _connect(self) -> grpc.Channel:
        target = f"dns:///{self.address}"
        if self._tls:
            return grpc.secure_channel(target, self._tls, _CHANNEL_OPTIONS)
        return grpc.insecure_channel(target, _CHANNEL_OPTIONS)

    def _failure(
        self, channel: grpc.Channel, code: grpc.StatusCode, details: str
    ) -> UnreachableError:
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return WrongSecretError(
                f"{self._name} has another secret. Give all pods of a job the same {JOB_SECRET}."
            )
        if code is grpc.StatusCode.UNAVAILABLE:
            # The channel has no connection and so no call to lose, and would wait ever longer to retry.
            with self._lock:
                if self._channel and self._channel is channel:
                    self._channel = None
                    channel.close()
        first_line = (details or code.name).strip().partition("\n")[0]
        return UnreachableError(f"{self._name} does not answer ({first_line}).")
