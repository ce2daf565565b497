import gc
import os
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# No cloud client may look for credentials or a server beyond this machine, whatever URL a test gives it.
os.environ.update(
    AWS_ENDPOINT_URL="http://127.0.0.1:1",
    AWS_ENDPOINT_URL_S3="",
    AWS_ACCESS_KEY_ID="none",
    AWS_SECRET_ACCESS_KEY="none",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_MAX_ATTEMPTS="1",
    CLOUD_STORAGE_EMULATOR_ENDPOINT="http://127.0.0.1:1",
    GCE_METADATA_ROOT="127.0.0.1:1",
    GOOGLE_APPLICATION_CREDENTIALS=os.devnull,
)
pytest.register_assert_rewrite("tests.support")

from tests.support import data, inputs, internals, lake  # noqa: E402
from tests.support.jobs import Job, Launches, jobs_of  # noqa: E402


def tier_of(item):
    return next((tier for tier in ("release", "slow") if item.get_closest_marker(tier)), "quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Gives the tests of one file and tier to one worker, and puts the slow ones first.

    All shared launches go to one worker too, because they go on from each other's checkpoints.
    """
    for item in items:
        if jobs := jobs_of([item]):
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.timeout(3000))  # each launch has a timeout of its own
        group = "launches" if jobs else f"{item.path.stem}-{tier_of(item)}"
        if jobs and jobs[-1].cluster.standin:
            group = str(jobs[-1].cluster)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: tier_of(item) == "quick")


def pytest_collection_finish():
    """Spares the garbage collector TensorFlow's modules, and the many small objects of a trace."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_make_parametrize_id(val):
    return str(val) if isinstance(val, Job) else None


@pytest.fixture(scope="session")
def launched(request, tmp_path_factory):
    """The launches of the jobs that the selected tests have as parameters, beside `inputs`' files."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "launches"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            folder.mkdir()
            inputs.write_all(folder)
    return Launches(folder, jobs_of(request.session.items))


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
def own_cache(here):
    """Keeps the copies of logs in `cache`, under the working directory."""
    with lake.own_cache(here / "cache"):
        yield


@pytest.fixture
def small_data(here):
    """`data.file` in the working directory, with 20 batches of 32 samples."""
    data.tool("gen-data", "--global_batch_size=32", "--iter_num=20")


@pytest.fixture
def refused(capsys):
    """Runs a `densedemo` command that must fail and leave no file, and returns its message."""

    def run(*arguments):
        before = set(Path().rglob("*"))
        capsys.readouterr()
        assert data.tool(*arguments) == 1
        assert set(Path().rglob("*")) == before
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run


@pytest.fixture(scope="session")
def cluster():
    """This process as a job of one worker. `densedemo` commands in it then get that worker too."""
    comm = internals.join("run_sok_mirrored")
    internals.use_engine("portable")  # so that the library has a context, whatever ran before
    return comm


@pytest.fixture(params=["native", "portable", pytest.param("cuda", marks=pytest.mark.release)])
def engine(request, cluster):
    import keras

    keras.config.set_dtype_policy("float32")  # an earlier run may have left another
    return internals.use_engine(request.param)


@pytest.fixture
def train(cluster):
    """Runs a runner with these flags in this process, and returns its record."""
    return lambda *flags, **options: internals.train(flags, **options)


@pytest.fixture
def pretend_gpus(here, monkeypatch):
    """Sets the compute capabilities that the choice of precision sees. Training stays on the CPU."""
    import tensorflow as tf

    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    yield lambda *gpus: monkeypatch.setattr(
        "densedemo.runtime.precision.gpu_capabilities", lambda: list(gpus)
    )
    tf.config.experimental.enable_tensor_float_32_execution(True)


@pytest.fixture
def with_bfloat16(monkeypatch):
    """Makes `--precision=bf16` compute in that type, whatever this CPU has."""
    monkeypatch.setattr("densedemo.runtime.host.onednn.has_bfloat16", lambda: True)


@pytest.fixture
def trained(train, here):
    """`train`, beside a `data.file` with 40 batches of 64 samples."""
    data.tool(
        "gen-data",
        "--global_batch_size=64",
        "--iter_num=40",
        "--vocabulary_size=100",
        "--num_floats=2",
    )
    return train
