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
from densedemo.errors import DenseDemoError
from densedemo.ps.cluster.errors import UnreachableError
from densedemo.ps.cluster.pod import Pod
from densedemo.runtime.host import machine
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


class Methods:
    """What the tests' service offers."""

    def __init__(self):
        self.notes = []
        self.may_end = threading.Event()
        self.answered = threading.Semaphore(0)

    def echo(self, value: int | bytes) -> int | bytes:
        return value

    def echo_arrays(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        self.answered.release()
        return arrays

    def refuse(self) -> None:
        raise DenseDemoError("not this")

    def note(self, number: int) -> None:
        self.notes.append(number)

    def wait(self, name: str) -> str:
        self.notes.append(name)
        return name if self.may_end.wait(120) else ""

    def not_offered(self, number: int) -> None:
        self.notes.append(number)


@pytest.fixture
def methods():
    return Methods()


@pytest.fixture
def serve(rpc, address, credentials, methods):
    """Starts a service, and returns a peer of it."""
    offered = [methods.echo, methods.echo_arrays, methods.refuse, methods.note, methods.wait]
    with ExitStack() as stack:

        def start(own=None):
            own = own or credentials()
            stack.callback(rpc.Service(address, offered, own, threads=4).close)
            return rpc.Peer(address, "the server", 120, own)

        yield start


def test_calls_carry_arrays_of_any_length_and_errors(rpc, serve, monkeypatch):
    peer = serve()
    long = np.random.default_rng(0).random((3, 3_000_000))
    assert long.nbytes > rpc._PART_BYTES
    arrays = [long, np.zeros((0, 2), np.int64), np.array([b"a", b""])]
    for sent, back in zip(arrays, peer.call(Methods.echo_arrays, arrays), strict=True):
        np.testing.assert_array_equal(back, sent)
    with pytest.raises(DenseDemoError, match="not this"):
        peer.call(Methods.refuse)
    monkeypatch.setattr(rpc, "_PART_BYTES", 256)
    for length in range(0, 700, 32):
        assert peer.call(Methods.echo, b"x" * length) == b"x" * length


def test_only_offered_methods_run_and_only_with_their_declared_types(serve, methods):
    peer = serve()
    with pytest.raises(DenseDemoError, match="Expected `int`, got `str`"):
        peer.call(Methods.note, "one")
    with pytest.raises(UnreachableError, match="does not answer"):
        peer.call(Methods.not_offered, 1)
    assert methods.notes == []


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
                peer.call(Methods.echo, 0)
        assert psutil.Process().num_fds() < files + 50
        serve()
        assert peer.call(Methods.echo, 1) == 1


def test_a_loopback_address_is_served_there_alone_and_only_once(rpc, serve, address, credentials):
    serve()
    hosts = [
        each.laddr.ip.removeprefix("::ffff:")
        for each in psutil.Process().net_connections()
        if each.status == "LISTEN" and address.endswith(f":{each.laddr.port}")
    ]
    assert hosts == ["127.0.0.1"]
    with pytest.raises(DenseDemoError, match=f"cannot listen on {address}: Address already in use"):
        rpc.Service(address, [], credentials(), threads=1)


def test_a_call_that_runs_out_of_time_leaves_the_others_alone(serve, methods):
    peer = serve()
    patient = peer.start(Methods.wait, "patient")
    peer._seconds = 0.05
    with pytest.raises(UnreachableError, match="Deadline"):
        peer.call(Methods.wait, "hasty")
    methods.may_end.set()
    assert patient() == "patient" and methods.notes.count("patient") == 1


def test_replies_take_no_memory_once_they_are_read_or_dropped(serve, methods):
    peer, answered, reply = serve(), methods.answered, [np.ones(5 << 20, np.uint8)]

    def call_and_drop(count):
        for _ in range(count):
            peer.call(Methods.echo_arrays, reply)
            dropped = peer.start(Methods.echo_arrays, reply)
            assert answered.acquire(timeout=120) and answered.acquire(timeout=120)
            del dropped
        gc.collect()
        return machine.rss_mb()

    before = call_and_drop(10)
    assert call_and_drop(60) - before < 150  # of the 300 MB of dropped replies


def test_threads_share_a_peer(serve):
    peer = serve()
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: peer.call(Methods.echo, n), range(200))) == list(range(200))


def test_only_the_jobs_secret_gets_an_answer(rpc, serve, address, credentials, methods):
    serve()
    other = rpc.Peer(address, "the server", 120, credentials("another job's secret"))
    for method in (Methods.note, Methods.not_offered):
        with pytest.raises(UnreachableError, match=r"another secret.*DENSEDEMO_JOB_SECRET"):
            other.call(method, 1)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        with pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/densedemo.Pod/note")(rpc.encode(["", [2]]), timeout=120)
        assert refusal.value.code() is grpc.StatusCode.UNAUTHENTICATED
    rpc.Peer(address, "the server", 120, credentials(f"{SECRET}\n")).call(Methods.note, 3)
    assert methods.notes == [3]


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
    assert serve(credentials(tls=ours)).call(Methods.echo, 1) == 1
    for wrong, phrase in (
        (credentials(), "does not answer"),
        (credentials(tls=theirs), "does not answer.*(?i:handshake)"),
        (credentials("another job's secret", ours), "another secret"),
    ):
        with pytest.raises(UnreachableError, match=phrase):
            rpc.Peer(address, "the server", 120, wrong).call(Methods.echo, 0)


def test_tls_refuses_the_certificate_of_another_host(serve, credentials, here):
    peer = serve(credentials(tls=certificates(here / "tls", "127.0.0.2")))
    with pytest.raises(UnreachableError, match="does not answer"):
        peer.call(Methods.echo, 0)


def test_the_stock_twin_refuses_tls_which_it_would_not_use(rpc, credentials, here):
    from densedemo.ps import communicator

    credentials(tls=here)
    with pytest.raises(DenseDemoError, match=r"--tf.*no TLS"):
        communicator.join(Pod(role="chief"), None, Settings(engine="plain"))


def test_unusable_certificates_are_named(credentials, here):
    ours, theirs = certificates(here / "ours"), certificates(here / "theirs")
    shutil.copy(theirs / "tls.key", ours)
    (ours / "ca.crt").write_text("no certificate")
    for folder in (ours, here / "missing"):
        with pytest.raises(DenseDemoError, match=r"DENSEDEMO_TLS_DIR.*ca\.crt"):
            credentials(tls=folder).for_client()
        with pytest.raises(DenseDemoError, match=r"DENSEDEMO_TLS_DIR.*tls\.key"):
            credentials(tls=folder).for_server()
