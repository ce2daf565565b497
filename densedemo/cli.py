"""The `densedemo` command."""

import importlib
from collections.abc import Sequence

from densedemo import __version__, console, plugins

# Each is a module of `commands` with `add_arguments(parser)` and `run(args)`. The first line of its
# docstring is its help.
COMMANDS = (
    *("gen-data", "split-data", "convert", "inspect"),
    *plugins.commands(),
    *("evaluate", "predict", "export", "serve", "export-table", "fold"),
    *("bench", "doctor", "build-kernels"),
    *("install-horovod", "install-nvcc"),
)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the subcommand that the arguments name, and returns its exit status."""
    parser = console.Parser(
        prog="densedemo",
        description="Tools around training with sharded embedding tables.",
        epilog="To train: python -m densedemo.run_sok_mirrored (or run_sok_mpi, run_sok_horovod, "
        "run_tf) --help",
    )
    parser.add_argument("--version", action="version", version=f"densedemo {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"densedemo.commands.{name.replace('-', '_')}")
        summary = (module.__doc__ or name).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    args = parser.parse_args(argv)
    return console.run_tool(lambda: args.run_command(args))
