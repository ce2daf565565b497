import pytest

from densedemo.object_stores import leases, paths
from densedemo.runtime.process import this_process
from tests.support.minio import Minio


@pytest.fixture(scope="session")
def running(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def minio(running, own_cache, monkeypatch):
    """The server, with this process as its client. A dead job's lease lapses in three seconds."""
    for name, value in running.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(leases, "SECONDS_TO_LAPSE", 3.0)
    paths._connect.cache_clear()
    yield running
    if running.process.poll() is not None:
        running.start()
    while this_process().leases:
        this_process().leases.popitem()[1].release()
    paths._connect.cache_clear()


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()
