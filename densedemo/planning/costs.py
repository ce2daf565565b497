"""What a whole run would cost each worker in memory and traffic, on any number of workers."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from densedemo.arrays import Array
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.table import Table
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.rules import Rule, rule_named
from densedemo.planning import memory, planner, sampling
from densedemo.planning.model_size import ModelSize
from densedemo.planning.traffic import KeySample, Load
from densedemo.plugins import RunOptions


def candidates(
    placements: Placements,
    samples: Mapping[Table, KeySample],
    rule: Rule,
    growth: Mapping[Table, sampling.Growth],
) -> list[planner.Candidate]:
    """Returns the planner's view of each table. One that `growth` lacks has only its sampled keys."""
    result = []
    for table, sample in samples.items():
        rows = table.rows or (growth[table].rows if table in growth else len(sample.distinct))
        row_bytes = table.value_bytes + memory.state_bytes_per_row(table, rule)
        row_bytes += memory.bookkeeping_bytes("native", table)
        wanted = placements.asked_for(table) if placements.is_open(table) else placements[table]
        result.append(planner.Candidate(sample, wanted, rows * row_bytes, placements.workers))
    return result


class SampledRun:
    """All that is known of a run before it starts, if `workers` divide its global batch."""

    def __init__(
        self, options: RunOptions, kernels: str, model: ModelSize, workers: int, steps: int
    ) -> None:
        self.options = options
        self.kernels = kernels
        self.model = model
        self.workers = workers
        self.memory = memory.MemoryModel(options, kernels, model, workers)
        owners_pool = kernels not in ("portable", "stock")
        self.samples = sampling.sample_keys(model, model.batches, workers, steps, owners_pool)
        self.growth = sampling.estimate_growth(model, model.batches, steps)

    def final_rows(self, table: Table) -> float:
        """Returns the most rows that the table has on all workers together."""
        return table.rows or self.growth[table].rows

    def plan(self, placements: Placements, available: float, tables_on_gpu: bool) -> "PlannedRun":
        """Places the tables on `placements.workers`, each of which has a slice like the sampled ones.

        `available` is the memory of a worker where its tables are: on a GPU, or its share of a host.
        """
        if tables_on_gpu or not memory.runs_on_gpus(self.options.settings):
            # The rest of the model lies in the same memory as the tables.
            no_rows = memory.Usage(dict.fromkeys(self.samples, memory.TableUsage(0)))
            rest = self.memory.of_worker(no_rows, self.workers)
            available -= sum(rest.values()) - rest["runtime"]
        rule = rule_named(self.options.optimizer)
        choices = planner.plan(candidates(placements, self.samples, rule, self.growth), available)
        return PlannedRun(self, placements.workers, choices)


@dataclass(frozen=True)
class PlannedRun:
    """A run whose tables have been placed on so many workers. Its arrays have an entry for each."""

    run: SampledRun
    workers: int
    choices: planner.Plan

    @cached_property
    def load(self) -> Load:
        return sum((choice.load for choice in self.choices.values()), Load.zero(self.workers))

    @cached_property
    def table_bytes(self) -> Array:
        return sum((choice.memory for choice in self.choices.values()), np.zeros(self.workers))

    def shares(self, table: Table) -> Array:
        """Returns the part of the table's rows that each worker holds."""
        return self.run.samples[table].shares(self.choices[table].placement)

    def memory_of_fullest(self) -> dict[str, int]:
        """Returns the bytes, by purpose, of the worker whose tables take the most."""
        run, worker = self.run, self.table_bytes.argmax()
        tables, replicated_bytes = {}, 0
        for table, choice in self.choices.items():
            share = self.shares(table)[worker]
            tables[table] = memory.TableUsage(
                rows=run.final_rows(table) * share,
                keys=run.samples[table].keys_per_batch,
                lookups=choice.load.lookups[worker],
                waiting_keys=0 if table.rows else run.growth[table].waiting_keys * share,
            )
            if choice.placement.is_replicated:
                replicated_bytes += 4 * reduced_floats(table)
        vector_bytes = max(self.load.vectors_received[worker], self.load.vectors[worker])
        usage = memory.Usage(tables, vector_bytes, replicated_bytes)
        return run.memory.of_worker(usage, self.workers)

    def bytes_sent(self) -> dict[str, Array]:
        """Returns what each worker sends in a step, by purpose, if all-reduces go round a ring."""
        workers, load = self.workers, self.load
        keys, vectors, gradients = load.keys, load.vectors, load.gradients
        if self.run.options.settings.engine == "baseline":
            # It all-gathers keys and gradients, and all-reduces vectors.
            keys = np.full(workers, keys.sum())
            vectors = np.full(workers, 2 * vectors.sum())
            gradients = np.full(workers, gradients.sum())
        dense = 2 * (1 - 1 / workers) * self.run.model.gradient_bytes
        sent = {
            "keys": keys,
            "vectors": vectors,
            "embedding_gradients": gradients + load.all_reduce,
            "dense_gradients": np.full(workers, dense),
        }
        return sent | {"total": sum(sent.values(), np.zeros(workers))}
