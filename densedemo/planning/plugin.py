"""Adds `densedemo plan`, the placement "auto", the runners' memory check and the balance warning."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from densedemo.plugins import Plugin, RunOptions

if TYPE_CHECKING:
    import keras

    from densedemo.arrays import Nest
    from densedemo.comm.base import Communicator
    from densedemo.data.batches.base import Batches
    from densedemo.embedding.engine import Engine
    from densedemo.embedding.table import Table
    from densedemo.kernels.rules import Rule


class Planning(Plugin):
    commands = ("plan",)

    def place_tables(
        self, engine: Engine, model: keras.Model, inputs: Sequence[Nest], rule: Rule | None
    ) -> bool:
        from densedemo.planning.placement import place_by_inputs

        place_by_inputs(engine, model, inputs, rule)
        return True

    def step_hooks(self, engine: Engine) -> list[Callable[[Sequence[Table]], None]]:
        from densedemo.planning.balance import BalanceCheck

        return [BalanceCheck(engine).after_step]

    def build_model(
        self,
        build: Callable[[], keras.Model],
        comm: Communicator,
        batches: Batches,
        options: RunOptions,
    ) -> keras.Model:
        from densedemo.planning.memory_check import build_if_it_fits

        return build_if_it_fits(build, comm, batches, options)

    def place_tables_of_run(
        self, engine: Engine, model: keras.Model, batches: Batches, options: RunOptions, steps: int
    ) -> None:
        from densedemo.planning.placement import place_by_data

        place_by_data(engine, model, batches, options, steps)


PLUGIN = Planning()
