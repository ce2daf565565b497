"""Adds `run_tf`, and the engines behind it, `--tf` and `--engine nvidia`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from densedemo.errors import SharedError
from densedemo.plugins import Plugin, Runner

if TYPE_CHECKING:
    from densedemo.comm.base import Communicator
    from densedemo.embedding.engine import Engine
    from densedemo.embedding.table import Table
    from densedemo.runtime.settings import Settings


class Baselines(Plugin):
    runners = (
        Runner(
            "run_tf", "mpi", engine="baseline", transport="tensorflow", default_optimizer="adam"
        ),
    )

    def new_engine(self, comm: Communicator, settings: Settings) -> Engine | None:
        from densedemo.baselines import baseline, nvidia, plain

        if settings.engine == "baseline":
            return baseline.BaselineEngine(comm, settings.seed)
        if settings.engine == "nvidia":
            return nvidia.NvidiaEngine(comm, settings.seed)
        if settings.engine != "plain":
            return None
        if comm.size > 1:
            raise SharedError(
                "--tf is for one worker, or for parameter servers. For several workers, use run_tf."
            )
        return plain.PlainEngine(comm, settings.seed)

    def check_stock_tables(self, tables: Sequence[Table], flag: str) -> None:
        from densedemo.baselines.baseline import BaselineEngine

        for table in tables:
            BaselineEngine.check_supported(table, flag)


PLUGIN = Baselines()
