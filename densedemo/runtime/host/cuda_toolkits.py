"""Finds this machine's CUDA toolkits, and the version of CUDA that its driver runs."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from densedemo.errors import DenseDemoError

OLDEST_CUDA = 12  # Every supported TensorFlow is built for CUDA 12.
OWN_HOME = Path(sys.prefix, "share/densedemo/cuda12")  # where `densedemo install-nvcc` puts one
_DEFAULT_HOME = Path("/usr/local/cuda")


@dataclass(frozen=True)
class Toolkit:
    """A CUDA compiler at `home`/bin/nvcc, and the compute capabilities it knows (80 for 8.0)."""

    home: Path
    version: tuple[int, ...]
    capabilities: tuple[int, ...]

    def __str__(self) -> str:
        return f"CUDA {'.'.join(map(str, self.version))} in {self.home}"

    def targets(self) -> list[int]:
        """Returns the first capability of each GPU generation, whose code the later ones also run."""
        generations = {capability // 10 for capability in self.capabilities}
        return sorted(min(c for c in self.capabilities if c // 10 == g) for g in generations)

    def library_folders(self) -> list[Path]:
        """Returns the folders that nvcc must be told of. It looks in lib64 or targets, but pip uses lib.

        conda's lib is left out: it holds a libstdc++ that may be newer than the one a job loads.
        """
        is_pips = (self.home / "lib/libcudart_static.a").exists()
        return [self.home / "lib"] if is_pips and not (self.home / "targets").exists() else []

    def link_environment(self) -> dict[str, str]:
        """Returns the variables that name those folders to a build whose command line is not ours."""
        if not self.library_folders():
            return {}
        folders = [os.environ.get("LIBRARY_PATH"), *map(str, self.library_folders())]
        return {"LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def pip_folders(pattern: str) -> list[Path]:
    """Returns the folders of NVIDIA's pip packages that match this pattern."""
    return [path for entry in sys.path for path in sorted(Path(entry, "nvidia").glob(pattern))]


def homes() -> list[Path]:
    """Returns the folders that have an nvcc.

    It tries `$CUDA_HOME`, the `cuda` extra, the folder of `install-nvcc`, the path and the usual place.
    """
    candidates = [Path(os.environ["CUDA_HOME"])] if os.environ.get("CUDA_HOME") else []
    candidates += [*pip_folders("cu[0-9]*"), OWN_HOME]
    if on_path := shutil.which("nvcc"):
        candidates.append(Path(on_path).resolve().parents[1])
    candidates.append(_DEFAULT_HOME)
    return list(
        dict.fromkeys(home.resolve() for home in candidates if (home / "bin/nvcc").exists())
    )


def describe(home: Path) -> Toolkit:
    """Returns the toolkit in `home`, as its nvcc describes itself."""
    nvcc = home / "bin/nvcc"
    version = re.search(r"\bV(\d+)\.(\d+)\.(\d+)", output_of(nvcc, "--version"))
    if not version:
        raise DenseDemoError(f"{nvcc} {'does not run' if nvcc.exists() else 'does not exist'}")
    codes = re.findall(r"^sm_(\d+)$", output_of(nvcc, "--list-gpu-code"), re.MULTILINE)
    return Toolkit(home, tuple(map(int, version.groups())), tuple(sorted(map(int, codes))))


def driver_version() -> tuple[int, int] | None:
    """Returns the newest version of CUDA that the driver runs, or None without a driver.

    It asks the driver's library, as the CUDA runtime does, so that a compatibility package counts.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return version.value // 1000, version.value % 1000 // 10


def output_of(*command: str | Path) -> str:
    """Returns what a command prints, or an empty string if it fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if done.returncode else done.stdout
