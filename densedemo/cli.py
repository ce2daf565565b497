"""The `densedemo` command."""

import argparse
from collections.abc import Sequence

from densedemo import __version__, console
from densedemo.commands import bench as bench
from densedemo.commands import (
    build_kernels,
    doctor,
    export,
    export_table,
    inspect,
    install_horovod,
    plan,
    predict,
)
from densedemo.data import convert, generate, split

# Each module has `add_arguments(parser)` and `run(args)`, and its docstring's first line is its help.
COMMANDS = {
    "gen-data": generate,
    "split-data": split,
    "convert": convert,
    "inspect": inspect,
    "plan": plan,
    "predict": predict,
    "export": export,
    "export-table": export_table,
    "bench": bench,
    "doctor": doctor,
    "build-kernels": build_kernels,
    "install-horovod": install_horovod,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="densedemo",
        description="Tools around training with sharded embedding tables.",
        epilog="To train: python -m densedemo.run_sok_mirrored (or run_sok_mpi, run_sok_horovod, "
        "run_tf) --help",
    )
    parser.add_argument("--version", action="version", version=f"densedemo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or name).splitlines()[0]
        module.add_arguments(
            commands.add_parser(
                name, help=summary, description=summary, formatter_class=console.HelpFormatter
            )
        )
    args = parser.parse_args(argv)
    return console.run_tool(lambda: COMMANDS[args.command].run(args))
