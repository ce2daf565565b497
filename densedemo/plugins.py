"""The registry of the package's optional folders, and the hooks through which they plug in.

The core imports no optional folder. It asks each `Plugin` instead, so a folder can be removed with
its commands and its line in `FOLDERS`. Loading a plug-in loads no TensorFlow: its hooks import what
they need when they are called.
"""

from __future__ import annotations

import argparse
import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from densedemo.errors import DenseDemoError
from densedemo.kernels.rules import DEFAULT_RULE, Rule

if TYPE_CHECKING:
    import keras

    from densedemo.arrays import Nest
    from densedemo.comm.base import Communicator
    from densedemo.data.batches.base import Batches
    from densedemo.embedding.engine import Engine
    from densedemo.embedding.table import Table
    from densedemo.runtime.launch import Launch
    from densedemo.runtime.settings import Settings
    from densedemo.training.driver import Driver, DriverOptions
    from densedemo.training.learner import Learner

# Each has a `plugin.py` that defines `PLUGIN`. They are asked in this order.
FOLDERS = (
    "ps",
    "planning",
    "baselines",
)


@dataclass(frozen=True)
class Runner:
    """A training program, which is started as `python -m densedemo.<name>`.

    Attributes:
        engine, transport: if given, these replace the flags of the same names.
        inherits_placement: whether a resumed run takes its checkpoint's --placement by default.
        workers_flag: the flag with which it starts several workers itself, and needs no launcher.
    """

    name: str
    backend: str
    engine: str | None = None
    transport: str | None = None
    default_optimizer: str = DEFAULT_RULE
    inherits_placement: bool = True
    workers_flag: str | None = None


@dataclass(frozen=True)
class RunOptions:
    """What a plug-in is told of a runner's flags: those that bear on memory and traffic."""

    settings: Settings
    optimizer: str
    placement: str | None
    eval_batch_size: int | None
    saves_deltas: bool
    overlaps_collectives: bool
    model_is_built_in: bool
    rows_in_own_memory: bool = True
    accumulation_steps: int = 1


class Plugin:
    """What an optional folder adds to the package. This base class adds nothing.

    Attributes:
        commands: subcommands of `densedemo`, each with a module in `commands/`.
        runners: training programs, each with a `run_*.py`.
        flag_groups: dataclasses of further flags, which all runners accept.
        backends: further back ends, each with its name and its module, as in `comm/backends.py`.
    """

    commands: tuple[str, ...] = ()
    runners: tuple[Runner, ...] = ()
    flag_groups: tuple[type, ...] = ()
    backends: tuple[tuple[str, str], ...] = ()

    def check_flags(self, runner: Runner, values: argparse.Namespace) -> None:
        """Refuses a runner's flags if they do not go with this plug-in's."""

    def detect_launch(self, in_program: bool) -> Launch | None:
        """Returns this process's place, if its environment describes a job that only this plug-in knows.

        `in_program` is true under `densedemo.init`, and false in a runner.
        """
        return None

    def adjust_settings(self, settings: Settings) -> Settings:
        """Returns the settings with which this process is to join its job, or refuses them."""
        return settings

    def new_engine(self, comm: Communicator, settings: Settings) -> Engine | None:
        """Returns this process's engine, or None to leave the choice to others."""
        return None

    def new_driver(self, learner: Learner, options: DriverOptions) -> Driver | None:
        """Returns what takes a new `Trainer`'s steps, or None to leave the choice to others."""
        return None

    def check_external_tape(self, engine: Engine) -> None:
        """Refuses `fit` and `Optimizer.apply`, if only this plug-in's driver can train on the engine."""

    def place_tables(
        self, engine: Engine, model: keras.Model, inputs: Sequence[Nest], rule: Rule | None
    ) -> bool:
        """A collective that `Trainer` calls with its first inputs, before any table has rows.

        It returns whether the placement is settled, so that no further plug-in is asked.
        """
        return False

    def step_hooks(self, engine: Engine) -> list[Callable[[Sequence[Table]], None]]:
        """Returns collectives that a new `Trainer` is to call with its tables after each step."""
        return []

    def build_model(
        self,
        build: Callable[[], keras.Model],
        comm: Communicator,
        batches: Batches,
        options: RunOptions,
    ) -> keras.Model:
        """Returns a runner's model by calling `build`, or refuses the run."""
        return build()

    def check_stock_tables(self, tables: Sequence[Table], flag: str) -> None:
        """Refuses tables that the stock engine, which `flag` asks for, cannot hold."""

    def place_tables_of_run(
        self, engine: Engine, model: keras.Model, batches: Batches, options: RunOptions, steps: int
    ) -> None:
        """A collective that a runner calls if the placement of some table is still open."""


@functools.cache
def installed() -> tuple[Plugin, ...]:
    """Returns the plug-in of each optional folder."""
    return tuple(importlib.import_module(f"densedemo.{name}.plugin").PLUGIN for name in FOLDERS)


def commands() -> list[str]:
    """Returns the names of the subcommands that the plug-ins add."""
    return [name for plugin in installed() for name in plugin.commands]


def runners() -> list[Runner]:
    """Returns the runners that the plug-ins add."""
    return [runner for plugin in installed() for runner in plugin.runners]


def require(folder: str, feature: str) -> None:
    """Refuses a feature if the optional folder that provides it has been removed."""
    if folder not in FOLDERS:
        raise DenseDemoError(
            f"{feature} needs the folder densedemo/{folder}, which was removed from this copy of "
            "densedemo. Leave it out, or install the whole package."
        )
