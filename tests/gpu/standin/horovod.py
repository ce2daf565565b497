"""Horovod's real NCCL build, made by the project's own installer but kept out of the environment."""

import importlib.metadata
import os
import subprocess
import sys
import zipfile
from pathlib import Path

from densedemo.install import horovod, horovod_edits
from tests.gpu.standin import build


def nccl_build(toolkit: Path, variables: dict[str, str]) -> Path:
    """Returns the folder to put on PYTHONPATH. `variables` make the stand-in's GPUs appear."""
    facts = horovod.SHA256, importlib.metadata.version("tensorflow"), sys.implementation.cache_tag
    key = build.digest([Path(horovod_edits.__file__)], *facts)

    def fill(folder: Path) -> None:
        choices = {
            "DENSEDEMO_CACHE": str(folder / "cache"),
            # CMake's probe for the host's GPUs meets a missing function, which is no fault of the run.
            "STANDIN_FOLDER": str(folder),
            "HOROVOD_CUDA_HOME": str(toolkit),
            "HOROVOD_BUILD_CUDA_CC_LIST": "90",
            "HOROVOD_NCCL_INCLUDE": str(build.nccl_headers()),
            "HOROVOD_NCCL_LIB": str(toolkit / "lib"),
        }
        command = [sys.executable, "-m", __name__, folder / "site"]
        environment = os.environ | variables | choices
        subprocess.run(command, cwd=build.HERE.parents[2], env=environment, check=True)

    return build.cached(f"horovod-{key}", fill) / "site"


if __name__ == "__main__":
    with zipfile.ZipFile(horovod.cached_wheel(None, horovod.build_settings("nccl"))) as wheel:
        wheel.extractall(sys.argv[1])
