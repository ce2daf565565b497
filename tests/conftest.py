import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("DENSEDEMO_REAL_DATA"):
        pytest.skip(
            "DENSEDEMO_REAL_DATA does not name a folder with Criteo, MovieLens and KuaiRand samples"
        )
    return Path(os.environ["DENSEDEMO_REAL_DATA"])


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty folder that is the working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def refused(capsys):
    """Runs a `densedemo` command that must fail and leave no file, and returns its message."""
    from tests.support.data import tool

    def run(*arguments):
        before = set(Path().rglob("*"))
        capsys.readouterr()
        assert tool(*arguments) == 1
        assert set(Path().rglob("*")) == before
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


@pytest.fixture(scope="session")
def cluster():
    """This process as a cluster of one worker."""
    from densedemo.runtime import startup

    return startup.join("mirrored", "cpu")


@pytest.fixture(params=["native", "portable", "cuda"])
def engine(request, cluster):
    import keras

    from densedemo.embedding.engines.base import activate
    from densedemo.embedding.engines.sharded import ShardedEngine

    keras.config.set_dtype_policy("float32")  # an earlier run may have left another
    engine = ShardedEngine(cluster, 0, request.param)
    activate(engine)
    return engine


@pytest.fixture
def train(cluster):
    """Runs a runner with these flags in this process, and returns its record."""
    from densedemo.training import config, loop

    return lambda *flags: loop.train(
        config.parse(config.RUNNERS["run_sok_mirrored"], list(map(str, flags))), cluster
    )
