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
        from densedemo.baselines import all_gather, nvidia, plain

        if settings.engine == "baseline":
            return all_gather.all_gather_engine(comm, settings.seed)
        if settings.engine == "nvidia":
            return nvidia.nvidia_engine(comm, settings.seed)
        if settings.engine != "plain":
            return None
        if comm.size > 1:
            raise SharedError(
                "--tf is for one worker, or for parameter servers. For several workers, use run_tf."
            )
        return plain.plain_engine(comm, settings.seed)

    def check_stock_tables(self, tables: Sequence[Table], flag: str) -> None:
        from densedemo.baselines.stock import check_supported

        for table in tables:
            check_supported(table, flag)


PLUGIN = Baselines()
