"""Finds the C++ compiler, and runs a compiler. It needs only the standard library."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

from densedemo.errors import DenseDemoError

LIBRARY_FLAGS = ["-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden"]


def cxx() -> list[str]:
    """Returns the command of the C++ compiler. An error's text goes on from a sentence about the kernels."""
    chosen = shlex.split(os.environ.get("CXX", ""))
    candidates = [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]
    compiler = next((words for words in candidates if shutil.which(words[0])), None)
    if platform.system() != "Linux":
        raise DenseDemoError("they are written for Linux")
    if compiler is None:
        raise DenseDemoError(
            f"no C++ compiler ({candidates[0][0]}) was found; install g++, or point CXX to one"
        )
    return compiler


def compile_library(command: list[str], output: Path, log: Path) -> str:
    """Runs a compiler and returns what it printed. If it fails, that goes into `log`."""
    done = subprocess.run(
        [*command, "-o", str(output)], capture_output=True, text=True, check=False
    )
    if done.returncode:
        log.write_text(f"{shlex.join(command)}\n{done.stdout}{done.stderr}")
        raise DenseDemoError(f"{command[0]} failed to compile them; see {log}")
    return done.stdout + done.stderr
