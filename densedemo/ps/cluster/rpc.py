"""Calls between pods, over gRPC. Clients come and go as they like, and every call has a deadline.

A pod answers only calls that carry the job's token. It checks that before it takes their arguments in.
"""

import hmac
import ipaddress
import os
import queue
import socket
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

import grpc

from densedemo.errors import DenseDemoError, DivergedError, SharedError, UnreachableError
from densedemo.ps.cluster.credentials import Credentials
from densedemo.ps.cluster.encoding import decode, encode
from densedemo.runtime.launch import JOB_SECRET, split_address

_PART_BYTES = 64 << 20  # a longer message goes as a stream of parts; gRPC's own limit is 2 GB
_SERVICE, _TOKEN = "/densedemo.Pod/", "job-token-bin"
_SERVER_OPTIONS = {
    "grpc.max_receive_message_length": _PART_BYTES,
    "grpc.so_reuseport": 0,  # or two jobs could share a port, and each other's calls
}
_CHANNEL_OPTIONS = {
    "grpc.max_receive_message_length": _PART_BYTES,
    "grpc.enable_http_proxy": 0,
    "grpc.enable_retries": 0,  # which would keep a copy of each request
    "grpc.use_local_subchannel_pool": 1,  # so that a new channel makes a new connection
}
_ERRORS = {
    kind.__name__: kind for kind in (DenseDemoError, DivergedError, SharedError, UnreachableError)
}


class WrongSecretError(UnreachableError):
    """The pod that was called has another secret, and so belongs to another job."""


class Service:
    """Answers calls at this pod's address: on loopback alone if that is where it lies."""

    def __init__(
        self,
        address: str,
        methods: Mapping[str, Callable[..., Any]],
        credentials: Credentials,
        threads: int,
    ) -> None:
        """Each call takes one of the `threads` while it lasts."""
        host, port = split_address(address)
        is_local, tls = _is_loopback(host), credentials.for_listening()
        self._threads = _DaemonThreads(threads)
        self._server = grpc.server(
            self._threads, [_Gate(methods, credentials.token)], options=[*_SERVER_OPTIONS.items()]
        )
        where = address if is_local else f"[::]:{port}"
        try:  # gRPC does not say why it cannot listen, and is content with one of a name's addresses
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


class _Gate(grpc.GenericRpcHandler):
    """Finds the method for a call, from its headers alone."""

    def __init__(self, methods: Mapping[str, Callable[..., Any]], token: bytes) -> None:
        self._token, self._refusal = token, grpc.stream_stream_rpc_method_handler(_refuse)
        self._handlers = {
            _SERVICE + name: grpc.stream_stream_rpc_method_handler(partial(_answer, method))
            for name, method in methods.items()
        }

    def service(self, call: Any) -> Any:
        token = dict(call.invocation_metadata).get(_TOKEN, b"")
        is_ours = hmac.compare_digest(token, self._token)
        return self._handlers.get(call.method) if is_ours else self._refusal


def _refuse(request: Iterable[bytes], context: Any) -> None:
    context.abort(grpc.StatusCode.UNAUTHENTICATED, "this call lacks the job's token")


def _answer(method: Callable[..., Any], request: Iterable[bytes], context: Any) -> Iterator[bytes]:
    """A reply is the kind of an error and its message, or None and the result."""
    arguments = b"".join(request)
    if not context.is_active():  # the caller has given up, perhaps in the middle of the request
        return iter(())
    try:
        reply = encode([None, method(*decode(arguments))])
    except DenseDemoError as error:
        reply = encode([type(error).__name__, str(error)])
    except Exception as error:
        traceback.print_exc()
        message = f"a pod failed with {error!r}; its log has the traceback."
        reply = encode([DenseDemoError.__name__, message])
    return _in_parts(reply)


def _in_parts(message: bytes) -> Iterator[bytes]:
    return (message[start : start + _PART_BYTES] for start in range(0, len(message), _PART_BYTES))


class _DaemonThreads:
    """The executor of a gRPC server that goes on answering while its program exits.

    Python shuts every `ThreadPoolExecutor` down before it runs the `atexit` functions, and it is in one
    of those that the chief tells the other pods that the job is over.
    """

    def __init__(self, count: int) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="densedemo-calls", daemon=True)
            for _ in range(count)
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._tasks.put((future, partial(function, *args, **kwargs)))
        return future

    def stop(self) -> None:
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        for future, function in iter(self._tasks.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
            del future, function  # which hold the call's messages


class Peer:
    """Another pod's service. Any thread may call it."""

    def __init__(self, address: str, title: str, seconds: float, credentials: Credentials) -> None:
        """`seconds` is the deadline of each call."""
        # The system's resolver finds a pod's name wherever other programs do.
        os.environ.setdefault("GRPC_DNS_RESOLVER", "native")
        self.address, self.title, self._seconds = address, f"{title} at {address}", seconds
        self._headers, self._tls = [(_TOKEN, credentials.token)], credentials.for_calling()
        self._lock = threading.Lock()
        self._channel: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        return self.start(method, *arguments)()

    def start(self, method: str, *arguments: Any) -> Callable[[], Any]:
        """Sends the request, and returns the function that waits for its result.

        Dropping that function cancels the call.
        """
        request, name = encode(arguments), _SERVICE + method
        with self._lock:
            channel = self._channel = self._channel or self._connect()
            if len(request) <= _PART_BYTES:  # a stream of requests would cost a thread
                reply = channel.unary_stream(name)(request, self._seconds, self._headers)
            else:
                parts = _in_parts(request)
                reply = channel.stream_stream(name)(parts, self._seconds, self._headers)

        def result() -> Any:
            try:
                kind, value = decode(b"".join(reply))
            except grpc.RpcError:
                raise self._failure(channel, reply.code(), reply.details()) from None
            if kind:
                raise _ERRORS.get(kind, DenseDemoError)(value)
            return value

        return result

    def _connect(self) -> Any:
        target, options = f"dns:///{self.address}", [*_CHANNEL_OPTIONS.items()]
        if self._tls:
            return grpc.secure_channel(target, self._tls, options)
        return grpc.insecure_channel(target, options)

    def _failure(self, channel: Any, code: grpc.StatusCode, details: str) -> UnreachableError:
        if code is grpc.StatusCode.UNAUTHENTICATED:
            return WrongSecretError(
                f"{self.title} has another secret. Give all pods of a job the same {JOB_SECRET}."
            )
        if code is grpc.StatusCode.UNAVAILABLE:
            # It has no connection, so no call to lose, and would wait ever longer between its tries.
            with self._lock:
                if self._channel is channel:
                    self._channel = None
                    channel.close()
        first_line = (details or code.name).strip().partition("\n")[0]
        return UnreachableError(f"{self.title} does not answer ({first_line}).")
