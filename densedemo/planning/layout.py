"""A run's tables as they would lie on some number of workers, and what that costs each."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.table import Table
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.rules import rule_named
from densedemo.planning import estimates, placing, planner, sampling
from densedemo.planning.probe import ModelProbe
from densedemo.planning.replay import KeySample, Load
from densedemo.runner.config import RunConfig
from densedemo.training.inputs.reader import BatchSource


@dataclass(frozen=True)
class SampledRun:
    """All that is known of a run before it starts. Each worker has a batch like the samples'."""

    config: RunConfig
    kernels: str
    probe: ModelProbe
    reader: BatchSource
    workers: int  # that divide its global batch
    samples: Mapping[Table, KeySample]
    growth: Mapping[Table, sampling.Growth]

    @classmethod
    def of(
        cls,
        config: RunConfig,
        kernels: str,
        probe: ModelProbe,
        reader: BatchSource,
        workers: int,
        steps: int,
    ) -> "SampledRun":
        pools = kernels not in ("portable", "stock")
        samples = sampling.sample_keys(probe, reader, workers, steps, pools)
        return cls(
            config,
            kernels,
            probe,
            reader,
            workers,
            samples,
            sampling.growth(probe, reader, steps),
        )

    @property
    def grown_rows(self) -> dict[Table, float]:
        return {table: each.rows for table, each in self.growth.items()}

    def lay_out(self, placements: Placements, worker_memory: float, on_gpu: bool) -> "Layout":
        """`worker_memory` is where the tables are: on a GPU, or a share of a host."""
        no_rows = self.memory(estimates.Usage(dict.fromkeys(self.samples, 0.0)))
        others = sum(no_rows.values()) - no_rows["runtime"]
        if not on_gpu and estimates.on_gpus(self.config):
            others = 0  # they are on the GPU, and the tables are not
        rule = rule_named(self.config.train.optimizer)
        candidates = placing.candidates(placements, self.samples, rule, self.grown_rows)
        return Layout(self, placements.workers, planner.plan(candidates, worker_memory - others))

    def memory(self, usage: estimates.Usage, workers: int | None = None) -> dict[str, int]:
        return estimates.memory_per_worker(
            self.config,
            self.kernels,
            self.probe,
            self.reader,
            workers or self.workers,
            usage,
            self.workers,
        )


@dataclass(frozen=True)
class Layout:
    run: SampledRun
    workers: int
    plan: planner.Plan

    @cached_property
    def load(self) -> Load:
        return planner.total_load(self.plan.values()) if self.plan else Load.none(self.workers)

    @cached_property
    def table_bytes(self) -> np.ndarray:
        return sum((choice.memory for choice in self.plan.values()), np.zeros(self.workers))

    @cached_property
    def rows(self) -> dict[Table, np.ndarray]:
        """By worker."""
        return {
            t: (t.rows or self.run.grown_rows[t]) * self.run.samples[t].shares(choice.placement)
            for t, choice in self.plan.items()
        }

    def fullest_memory(self) -> dict[str, int]:
        worker, samples, load = self.table_bytes.argmax(), self.run.samples, self.load
        usage = estimates.Usage(
            {table: rows[worker] for table, rows in self.rows.items()},
            {t: sum(len(a.keys) for a in s.lookups) / s.batches for t, s in samples.items()},
            {table: choice.load.lookups[worker] for table, choice in self.plan.items()},
            max(load.vectors_received[worker], load.vectors[worker]),
            sum(4 * reduced_floats(t) for t, c in self.plan.items() if c.placement.is_replicated),
            {
                t: g.waiting * samples[t].shares(self.plan[t].placement)[worker]
                for t, g in self.run.growth.items()
                if g.waiting
            },
        )
        return self.run.memory(usage, self.workers)

    def sent(self) -> dict[str, np.ndarray]:
        sent = estimates.bytes_sent_per_step(self.run.config, self.run.probe, self.load)
        return sent | {"total": sum(sent.values(), np.zeros(self.workers))}
