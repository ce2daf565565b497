"""Has `--transport=nccl` run on CPU workers under mpiexec, over the stand-in library beside this file."""

import subprocess
from pathlib import Path
from unittest import mock


def stand_in():
    from densedemo.comm.nccl import library
    from densedemo.runtime import libraries

    source = Path(__file__).with_name("stand_in.cc")
    mpi = subprocess.run(["mpicc", "--showme"], capture_output=True, text=True, check=True)
    flags = [*library.include_flags(), *mpi.stdout.split()[1:], "-O0"]
    built = libraries.op_library(
        "nccl-stand-in", source, [source, *library.SOURCES.iterdir()], flags
    )
    built.build()
    return library.NcclOps(built)


def standing_in():
    """Join inside it. It imports TensorFlow."""
    return mock.patch("densedemo.comm.nccl.library.load", lambda *_: stand_in())
