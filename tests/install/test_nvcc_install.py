"""`densedemo install-nvcc`: from a made-up channel in a folder, and for a release from conda-forge."""

import hashlib
import json
import re
import shutil
import sys
import tarfile

import pytest
import rattler.exceptions  # noqa: F401 (the made-up host hides the environment's packages)

from densedemo import cli
from densedemo.errors import DenseDemoError
from densedemo.install import cuda, nvcc
from densedemo.kernels import compilers
from densedemo.runtime.host import cuda_toolkits
from tests.install.test_horovod_install import add_extra, add_gpu, add_toolkit, write
from tests.install.test_horovod_install import host as host
from tests.support.cuda import compile_every_launch_bound
from tests.support.processes import ROOT, run


@pytest.fixture
def channel(host):
    """A conda channel whose one package holds a made-up nvcc of CUDA 12.9."""
    index = {
        "name": "cuda-nvcc-impl",
        "version": "12.9.86",
        "build": "0",
        "build_number": 0,
        "depends": [],
        "subdir": "noarch",
    }
    package = add_toolkit(host / "package", "12.9.86")
    write(package / "info/index.json", json.dumps(index))
    write(package / "info/files", "bin/nvcc\n")
    archive = write(host / "channel/noarch/cuda-nvcc-impl-12.9.86-0.tar.bz2")
    with tarfile.open(archive, "w:bz2") as tar:
        for folder in ("bin", "info"):
            tar.add(package / folder, folder)
    record = index | {"sha256": hashlib.sha256(archive.read_bytes()).hexdigest()}
    listing = {"info": {"subdir": "noarch"}, "packages": {archive.name: record}}
    write(archive.with_name("repodata.json"), json.dumps(listing))
    return host / "channel"


def use_driver(monkeypatch, version):
    monkeypatch.setattr(cuda_toolkits, "driver_version", lambda: version)


@pytest.mark.parametrize(
    ("driver", "gpu"), [((12, 2), (8, 0)), ((13, 0), (7, 0))], ids=["old driver", "old GPU"]
)
def test_a_host_that_cuda_13_has_dropped_gets_cuda_12_once(host, channel, monkeypatch, driver, gpu):
    add_extra(host)
    add_gpu(monkeypatch, gpu)
    use_driver(monkeypatch, driver)
    asked = [10 * gpu[0] + gpu[1]], driver[0]
    with pytest.raises(DenseDemoError, match="run `densedemo install-nvcc`"):
        compilers.choose_toolkit(*asked)
    assert cli.main(["install-nvcc", f"--channel={channel}"]) == 0
    assert compilers.choose_toolkit(*asked).home == cuda_toolkits.OWN_HOME
    assert cuda.find_toolkit().home == cuda_toolkits.OWN_HOME  # Horovod's build takes it too
    shutil.rmtree(channel)
    assert cli.main(["install-nvcc", f"--channel={channel}"]) == 0


def test_cuda_13_is_enough_for_a_new_driver_and_not_for_an_unknown_one(host, channel, monkeypatch):
    extra, _ = add_extra(host)
    use_driver(monkeypatch, (13, 0))
    assert nvcc.install(str(channel)).home == extra and not cuda_toolkits.OWN_HOME.exists()
    use_driver(monkeypatch, None)
    assert nvcc.install(str(channel)).home == cuda_toolkits.OWN_HOME


def test_a_damaged_installation_is_replaced(channel):
    write(cuda_toolkits.OWN_HOME / "bin/nvcc", "cut short")
    assert nvcc.install(str(channel)).version == (12, 9, 86)


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("channel", "cannot be installed from .*--channel"),
        ("package", "cannot be installed from .*--channel"),
        ("rattler", "takes py-rattler.*cuda or nvcc extra"),
        ("folder", "cannot be installed in .*conda create"),
        ("driver", "upgrade NVIDIA's driver to 525"),
    ],
)
def test_a_failure_names_its_cure_and_leaves_no_toolkit(channel, monkeypatch, lack, words):
    if lack == "channel":
        shutil.rmtree(channel)
    elif lack == "package":
        next(channel.rglob("*.tar.bz2")).write_text("cut short")
    elif lack == "rattler":
        monkeypatch.setitem(sys.modules, "rattler", None)
    elif lack == "folder":
        write(cuda_toolkits.OWN_HOME.parent)
    elif lack == "driver":
        use_driver(monkeypatch, (11, 4))
    with pytest.raises(DenseDemoError, match=words):
        nvcc.install(str(channel))
    assert not cuda_toolkits.OWN_HOME.exists()


def test_a_gpu_that_the_installed_nvcc_does_not_know_gets_another_cure(channel, monkeypatch):
    add_gpu(monkeypatch, (14, 0))
    with pytest.raises(DenseDemoError, match=r"no code for sm_140\); point CUDA_HOME"):
        nvcc.install(str(channel))


def test_an_nvcc_that_refuses_the_hosts_compiler_is_reported(host, capsys):
    add_toolkit(host / "usr/local/cuda", "12.4.1", "echo 'error: unsupported GNU version'; false")
    assert cli.main(["install-nvcc", f"--channel={host / 'unused'}"]) != 0
    assert re.search("unsupported GNU version.*NVCC_CCBIN", capsys.readouterr().err)


@pytest.mark.parametrize("target", ["demo", "setup"])
@pytest.mark.parametrize("has_gpu", [False, True])
def test_make_runs_it_only_where_there_is_a_gpu(here, target, has_gpu):
    write(here / "bin/nvidia-smi", "#!/bin/sh\n" + "echo 'GPU 0: Tesla T4'" * has_gpu).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", target, f"VENV={here / 'venv'}"]
    planned = run(command, ROOT, PATH=f"{here / 'bin'}:/usr/bin:/bin").stdout
    assert ("densedemo install-nvcc" in planned) == has_gpu


@pytest.mark.release
def test_conda_forges_nvcc_builds_the_core_for_old_gpus_with_no_warning(here, monkeypatch):
    monkeypatch.setattr(cuda_toolkits, "OWN_HOME", own := here / "cuda12")
    monkeypatch.setattr(cuda_toolkits, "homes", lambda: [own])
    use_driver(monkeypatch, (12, 2))
    assert cli.main(["install-nvcc"]) == 0
    toolkit = compilers.choose_toolkit([60, 75], 12)
    assert toolkit.version[:2] == (12, 9)
    command = [*compilers.cuda_command(toolkit, [60, 75]), "-Wno-deprecated-gpu-targets"]
    linked = run([*command, "-Xlinker=--trace", "-o", "core.so"], timeout=500).stdout
    assert "warning" not in linked.lower(), linked
    # conda's own C++ library is newer than the system's, which is the one that a job loads.
    assert "libstdc++" in linked and not re.search(rf"{re.escape(str(own))}\S*libstdc\+\+", linked)
    assert " dd_update" in run(["nm", "--dynamic", "--defined-only", "core.so"]).stdout
    assert compile_every_launch_bound(toolkit, here) == ""
