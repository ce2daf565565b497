"""Starts the server, and runs it until a signal ends it."""

import asyncio
import gc
import ipaddress
import logging
import signal
import ssl
import threading
import time
from pathlib import Path

import grpc
from aiohttp import web
from aiohttp.http import HttpProcessingError

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.files import Location, locate
from densedemo.serving.server import rest, rpc
from densedemo.serving.server.service import Service
from densedemo.serving.server.settings import Settings
from densedemo.serving.server.versions import Versions

_SHORTEST_TOKEN = 16


def serve(settings: Settings) -> None:
    base = _base_path(settings.model_base_path)
    token = _read_token(settings.token_file) if settings.token_file else None
    if not (token or _is_loopback(settings.host)):
        console.warn(f"Whoever can reach {settings.host} can use the model. See --token_file.")
    # aiohttp logs a traceback for each client that does not speak HTTP.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    gc.collect()
    gc.freeze()  # The collector stops all requests, and need not go through TensorFlow's modules.
    asyncio.run(_run(settings, Versions(base), token))


async def _run(settings: Settings, versions: Versions, token: bytes | None) -> None:
    loop, service = asyncio.get_running_loop(), Service(settings, versions, token)
    ended: asyncio.Future[None] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: None if ended.done() else ended.set_result(None))
    http = web.AppRunner(
        rest.application(service),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=1,
    )
    await http.setup()
    server = rpc.new_server(service)
    try:
        await _listen(settings, http, server)
        stop = threading.Event()

        def watch() -> None:
            try:
                versions.refresh()
                while not stop.wait(settings.file_system_poll_wait_seconds):
                    versions.refresh()
            # A server that no longer follows its base path must not go on.
            except BaseException as error:
                loop.call_soon_threadsafe(ended.set_exception, error)

        threading.Thread(target=watch, name="densedemo-versions", daemon=True).start()
        await ended
        stop.set()
        console.info("Answering the requests that have come, and then ending")
    finally:
        service.is_draining = True
        await asyncio.gather(_drain(http, service), server.stop(settings.drain_seconds))


async def _drain(http: web.AppRunner, service: Service) -> None:
    """aiohttp's own shutdown would stop reading the requests that are still arriving."""
    for site in http.sites:
        await site.stop()
    deadline = time.monotonic() + service.settings.drain_seconds
    while service.in_progress and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    await http.cleanup()


async def _listen(settings: Settings, http: web.AppRunner, server: grpc.aio.Server) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    context = _tls_context(settings)
    try:
        await web.TCPSite(http, settings.host, settings.rest_api_port, ssl_context=context).start()
    except OSError as error:
        raise _cannot_listen(host, settings.rest_api_port, "rest_api_port") from error
    try:
        if settings.tls_key and settings.tls_certificate:
            pair = Path(settings.tls_key).read_bytes(), Path(settings.tls_certificate).read_bytes()
            port = server.add_secure_port(
                f"{host}:{settings.port}", grpc.ssl_server_credentials([pair])
            )
        else:
            port = server.add_insecure_port(f"{host}:{settings.port}")
    except RuntimeError as error:
        raise _cannot_listen(host, settings.port, "port") from error
    await server.start()
    url = f"{'https' if context else 'http'}://{host}:{http.addresses[0][1]}"
    console.info(f"REST is at {url}/v1/models/{settings.model_name}, and gRPC at {host}:{port}")


def _cannot_listen(host: str, port: int, flag: str) -> DenseDemoError:
    return DenseDemoError(
        f"cannot listen on {host}:{port}. The port is in use, or the address is not this host's. Check "
        f"--{flag} and --host."
    )


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    if bool(settings.tls_certificate) != bool(settings.tls_key):
        raise DenseDemoError("--tls_certificate and --tls_key go together. Give both.")
    if not settings.tls_certificate:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
    except OSError as error:
        raise DenseDemoError(
            f"{settings.tls_certificate} and {settings.tls_key} must be a certificate and its key, in PEM "
            f"and without a password ({error.strerror})."
        ) from error
    return context


def _base_path(name: str) -> Location:
    if not (base := locate(name)).is_dir():
        raise DenseDemoError(f"{name} is no folder. Export a model into {base / '1'} first.")
    if (base / "saved_model.pb").exists():
        raise DenseDemoError(
            f"{name} is one version. Name the folder above it, in which its name is a number."
        )
    return base


def _read_token(path: str) -> bytes:
    token = Path(path).read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
    if len(token) < _SHORTEST_TOKEN or not all(32 < byte < 127 for byte in token):
        raise DenseDemoError(
            f"{path} must hold one word of {_SHORTEST_TOKEN} or more ASCII characters."
        )
    return token


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | ConnectionError | web.RequestPayloadError)
