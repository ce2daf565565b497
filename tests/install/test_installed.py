"""The package as a user installs it: a wheel, outside the checkout."""

import json
import re
import shutil
import site
from pathlib import Path

import pytest

from tests.support.processes import ROOT, launcher, python, run


@pytest.mark.release
def test_the_wheel_trains_on_prebuilt_kernels_and_installs_horovod(here):
    launcher("run_sok_horovod", 2)
    shutil.copytree(
        ROOT / "densedemo", "source/densedemo", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir=dist", "./source")
    shutil.rmtree("source")
    (wheel,) = Path("dist").glob("densedemo-*-py3-none-any.whl")
    python("-m", "venv", "env")
    (packages,) = (here / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])  # spares a copy of TensorFlow

    def call(*command, **env):
        return run(
            [here / "env/bin" / command[0], *command[1:]], PYTHONPATH="", timeout=550, **env
        ).stdout

    def origin(module):
        return call("python", "-c", f"import {module}; print({module}.__file__)")

    call("pip", "install", "--ignore-installed", "--no-deps", wheel)
    assert str(packages) in origin("densedemo")
    call("densedemo", "gen-data", "--iter_num=3")

    cache = {"DENSEDEMO_CACHE": str(here / "cache")}
    assert re.search(
        r"--  kernels +not built.*\n +mend: densedemo build-kernels",
        call("densedemo", "doctor", **cache),
    )
    call("densedemo", "build-kernels", "--any_cpu", **cache)
    flags = ["--kernels=native", "--dense_units=8", "--output_dir=out"]
    call("python", "-m", "densedemo.run_sok_mirrored", *flags, CXX="no-such-compiler", **cache)
    alone = json.loads(Path("out/run.json").read_text())
    assert alone["kernels"] == "native" and len(alone["losses"]) == 3

    call("densedemo", "install-horovod")
    assert str(packages) in origin("horovod")
    call(
        "horovodrun",
        "-np",
        "2",
        here / "env/bin/python",
        "-m",
        "densedemo.run_sok_horovod",
        *flags,
        **cache,
    )
    assert json.loads(Path("out/run.json").read_text())["workers"] == 2
