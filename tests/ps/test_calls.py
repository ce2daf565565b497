"""Calls between pods, on real gRPC servers on loopback: who gets an answer, and what is left behind."""

import gc
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import psutil
import pytest

from densedemo.comm.ports import reserved_port
from densedemo.errors import DenseDemoError, UnreachableError
from densedemo.runtime.host import machine
from densedemo.runtime.launch import Launch, Pod
from densedemo.runtime.settings import Settings
from tests.support.processes import require, run

SECRET = "sixteen letters!"


@pytest.fixture
def credentials(monkeypatch):
    from densedemo.ps.cluster.credentials import Credentials

    def read(secret=SECRET, tls=""):
        monkeypatch.setenv("DENSEDEMO_JOB_SECRET", secret)
        monkeypatch.setenv("DENSEDEMO_TLS_DIR", str(tls))
        return Credentials.from_environment()

    return read


@pytest.fixture
def rpc(cluster):
    from densedemo.ps.cluster import rpc

    return rpc


@pytest.fixture
def address():
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


@pytest.fixture
def serve(rpc, address, credentials):
    """Starts a service with these methods, and returns a peer of it."""
    with ExitStack() as stack:

        def start(own=None, **methods):
            own = own or credentials()
            stack.callback(rpc.Service(address, methods, own, threads=4).close)
            return rpc.Peer(address, "the server", 120, own)

        yield start


def echo(*given):
    return given


def test_calls_carry_arrays_of_any_length_and_errors(rpc, serve, monkeypatch):
    def refuse():
        raise DenseDemoError("not this")

    peer = serve(echo=echo, refuse=refuse)
    long = np.random.default_rng(0).random((3, 3_000_000))
    assert long.nbytes > rpc._PART_BYTES
    arrays = long, np.zeros((0, 2), np.int64), np.array([b"a", b""])
    for sent, back in zip(arrays, peer.call("echo", *arrays), strict=True):
        np.testing.assert_array_equal(back, sent)
    with pytest.raises(DenseDemoError, match="not this"):
        peer.call("refuse")
    monkeypatch.setattr(rpc, "_PART_BYTES", 256)
    for length in range(0, 700, 32):
        assert peer.call("echo", b"x" * length) == [b"x" * length]


def test_a_peer_finds_a_server_that_comes_late_whatever_the_proxy(
    rpc, serve, address, credentials, monkeypatch
):
    with reserved_port() as closed:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{closed}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.setenv(name, "")
        peer, files = (
            rpc.Peer(address, "the server", 120, credentials()),
            psutil.Process().num_fds(),
        )
        for _ in range(100):
            with pytest.raises(UnreachableError, match=f"the server at {address} does not answer"):
                peer.call("echo")
        assert psutil.Process().num_fds() < files + 50
        serve(echo=echo)
        assert peer.call("echo", 1) == [1]


def test_a_loopback_address_is_served_there_alone_and_only_once(rpc, serve, address, credentials):
    serve()
    hosts = [
        each.laddr.ip.removeprefix("::ffff:")
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and address.endswith(f":{each.laddr.port}")
    ]
    assert hosts == ["127.0.0.1"]
    with pytest.raises(DenseDemoError, match=f"cannot listen on {address}: Address already in use"):
        rpc.Service(address, {}, credentials(), threads=1)


def test_a_call_that_runs_out_of_time_leaves_the_others_alone(rpc, serve, address, credentials):
    may_end, ran = threading.Event(), []

    def wait(name):
        ran.append(name)
        return may_end.wait(120) and name

    peer = serve(wait=wait)
    patient = peer.start("wait", "patient")
    peer._seconds = 0.05
    with pytest.raises(UnreachableError, match="Deadline"):
        peer.call("wait", "hasty")
    may_end.set()
    assert patient() == "patient" and ran.count("patient") == 1


def test_replies_take_no_memory_once_they_are_read_or_dropped(serve):
    answered, reply = threading.Semaphore(0), np.ones(5 << 20, np.uint8)
    peer = serve(long=lambda _: answered.release() or reply)

    def call_and_drop(count):
        for _ in range(count):
            peer.call("long", reply)
            dropped = peer.start("long", reply)
            assert answered.acquire(timeout=120) and answered.acquire(timeout=120)
            del dropped
        gc.collect()
        return machine.rss_mb()

    before = call_and_drop(10)
    assert call_and_drop(60) - before < 150  # of the 300 MB of dropped replies


def test_threads_share_a_peer(serve):
    peer = serve(echo=echo)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: peer.call("echo", n)[0], range(200))) == list(range(200))


def test_only_the_jobs_secret_gets_an_answer(rpc, serve, address, credentials):
    ran = []
    serve(note=ran.append)
    other = rpc.Peer(address, "the server", 120, credentials("another job's secret"))
    for method in ("note", "unknown"):
        with pytest.raises(UnreachableError, match=r"another secret.*DENSEDEMO_JOB_SECRET"):
            other.call(method, 1)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/densedemo.Pod/note")(rpc.encode([2]), timeout=120)
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    rpc.Peer(address, "the server", 120, credentials(f"{SECRET}\n")).call("note", 3)
    assert ran == [3]


@pytest.mark.parametrize(
    ("secret", "phrase"),
    [("", "needs a secret"), (" " * 20, "needs a secret"), (SECRET[:15], "too short")],
)
def test_a_missing_or_short_secret_is_refused_with_the_cure(credentials, secret, phrase):
    with pytest.raises(DenseDemoError, match=f"{phrase}.*Set DENSEDEMO_JOB_SECRET") as refusal:
        credentials(secret)
    assert SECRET[:15] not in str(refusal.value)


def test_any_text_is_a_secret_and_is_neither_sent_nor_shown(credentials):
    secret = "ключ, который никто не знает"
    own = credentials(secret)
    assert os.fsencode(secret) not in own.token and repr(own.token) not in repr(own)
    assert own.token != credentials(secret + "!").token


def certificates(folder, host="127.0.0.1"):
    """A certificate that is its own authority."""
    require(shutil.which("openssl"), "openssl")
    folder.mkdir()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=pods"
    names = ["-addext", f"subjectAltName=IP:{host}"]
    run([*request.split(), *names, "-keyout", "tls.key", "-out", "tls.crt"], cwd=folder)
    shutil.copy(folder / "tls.crt", folder / "ca.crt")
    return folder


def test_tls_takes_the_jobs_authority_and_still_its_secret(rpc, serve, address, credentials, here):
    ours, theirs = certificates(here / "ours"), certificates(here / "theirs")
    assert serve(credentials(tls=ours), echo=echo).call("echo", 1) == [1]
    for wrong, phrase in (
        (credentials(), "does not answer"),
        (credentials(tls=theirs), "does not answer.*(?i:handshake)"),
        (credentials("another job's secret", ours), "another secret"),
    ):
        with pytest.raises(UnreachableError, match=phrase):
            rpc.Peer(address, "the server", 120, wrong).call("echo")


def test_tls_refuses_the_certificate_of_another_host(serve, credentials, here):
    peer = serve(credentials(tls=certificates(here / "tls", "127.0.0.2")), echo=echo)
    with pytest.raises(UnreachableError, match="does not answer"):
        peer.call("echo")


def test_the_stock_twin_refuses_tls_which_it_would_not_use(rpc, credentials, here):
    from densedemo.ps.cluster import communicator

    credentials(tls=here)
    with pytest.raises(DenseDemoError, match=r"--tf.*no TLS"):
        communicator.join(Launch(pod=Pod("chief", 0, {})), None, Settings(engine="plain"))


def test_unusable_certificates_are_named(credentials, here):
    ours, theirs = certificates(here / "ours"), certificates(here / "theirs")
    shutil.copy(theirs / "tls.key", ours)
    (ours / "ca.crt").write_text("no certificate")
    for folder in (ours, here / "missing"):
        with pytest.raises(DenseDemoError, match=r"DENSEDEMO_TLS_DIR.*ca\.crt"):
            credentials(tls=folder).for_calling()
        with pytest.raises(DenseDemoError, match=r"DENSEDEMO_TLS_DIR.*tls\.key"):
            credentials(tls=folder).for_listening()
