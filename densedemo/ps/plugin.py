"""The hooks through which parameter servers plug in."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from densedemo.errors import DenseDemoError
from densedemo.plugins import Plugin, Runner
from densedemo.ps import flags
from densedemo.ps.cluster.pod import Pod, detect_pod
from densedemo.runtime.process import current_launch

if TYPE_CHECKING:
    import keras

    from densedemo.arrays import Nest
    from densedemo.comm.base import Communicator
    from densedemo.embedding.engine import Engine
    from densedemo.kernels.rules import Rule
    from densedemo.runtime.launch import Launch
    from densedemo.runtime.settings import Settings
    from densedemo.training.driver import Driver, DriverOptions
    from densedemo.training.learner import Learner

RUNNER = Runner("run_ps", "ps", inherits_placement=False, workers_flag="num_workers")


class ParameterServers(Plugin):
    runners = (RUNNER,)
    flag_groups = (flags.ServerConfig,)
    backends = (("ps", "ps.communicator"),)

    def check_flags(self, runner: Runner, values: argparse.Namespace) -> None:
        flags.check_flags(values, is_run_ps=runner == RUNNER)

    def detect_launch(self, in_program: bool) -> Launch | None:
        pod = detect_pod()
        if in_program and pod and pod.role == "evaluator":
            raise DenseDemoError(
                "only run_ps has an evaluator. In a program, the chief calls trainer.evaluate."
            )
        return pod

    def adjust_settings(self, settings: Settings) -> Settings:
        """A pod takes the back end "ps". Without any server, that back end means a lone worker."""
        launch = current_launch()
        if isinstance(launch, Pod):
            if settings.backend not in ("auto", "ps"):
                raise DenseDemoError(
                    "TF_CONFIG lists parameter servers, which would have nothing to do: here the workers "
                    "hold the tables' rows and all-reduce the rest. Use run_ps, or remove the ps replicas."
                )
            if settings.device == "gpu" or settings.kernels not in ("auto", "native"):
                raise DenseDemoError(
                    "parameter servers and their workers run the native kernels, on CPUs."
                )
            return replace(settings, backend="ps", device="cpu")
        if settings.backend != "ps":
            return settings
        if launch.size > 1:
            raise DenseDemoError(
                "this job has several processes and no parameter server. List some in TF_CONFIG, start it "
                "with --num_ps and no launcher, or use run_sok_mpi."
            )
        return replace(settings, backend="mirrored")

    def new_engine(self, comm: Communicator, settings: Settings) -> Engine | None:
        if not _uses_servers():
            return None
        from densedemo.ps import roles

        return roles.new_engine(comm, settings)

    def new_driver(self, learner: Learner, options: DriverOptions) -> Driver | None:
        if not (_uses_servers() and learner.can_train):
            return None
        from densedemo.ps import roles

        return roles.new_driver(learner, options)

    def check_external_tape(self, engine: Engine) -> None:
        if _uses_servers():
            raise DenseDemoError(
                "on parameter servers, train with densedemo.Trainer, and not with fit or apply."
            )

    def place_tables(
        self, engine: Engine, model: keras.Model, inputs: Sequence[Nest], rule: Rule | None
    ) -> bool:
        """Tables on servers are never placed by a sample of their keys."""
        return _uses_servers()


def _uses_servers() -> bool:
    """Returns whether this process is a pod, other than the evaluator, which holds whole tables itself."""
    launch = current_launch()
    return isinstance(launch, Pod) and launch.role != "evaluator"


PLUGIN = ParameterServers()
