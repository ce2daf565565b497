"""Samples a whole run, and gives the planner its tables and the memory that is left for them."""

from collections.abc import Mapping

from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.table import Table
from densedemo.kernels.caches import ID_BYTES, ROW_BYTES_BESIDE_A_DISK
from densedemo.kernels.rules import Rule, rule_named
from densedemo.planning import memory, planner, sampling
from densedemo.planning.model_size import ModelSize
from densedemo.planning.traffic import KeySample
from densedemo.plugins import RunOptions


def candidates(
    placements: Placements,
    samples: Mapping[Table, KeySample],
    rule: Rule,
    growth: Mapping[Table, sampling.Growth],
    caches: Caches,
) -> list[planner.Candidate]:
    """Returns the planner's view of each table. One that `growth` lacks has only its sampled keys."""
    result = []
    for table, sample in samples.items():
        rows = table.rows or (growth[table].rows if table in growth else len(sample.distinct))
        row_bytes = table.value_bytes + memory.state_bytes_per_row(table, rule)
        if caches.tiers_of(table).is_cached:
            row_bytes = ID_BYTES if caches.on_gpu else ROW_BYTES_BESIDE_A_DISK
        row_bytes += memory.bookkeeping_bytes("native", table)
        wanted = (
            placements.requested(table) if placements.is_undecided(table) else placements[table]
        )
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
        self.workers, self.steps = workers, steps
        self.memory = memory.MemoryModel(options, kernels, model, workers)
        owners_pool = kernels not in ("portable", "stock")
        self.samples = sampling.sample_keys(model, model.batches, workers, steps, owners_pool)
        self.growth = sampling.estimate_growth(model, model.batches, steps)

    def final_rows(self, table: Table) -> float:
        """Returns the most rows that the table has on all workers together."""
        return table.rows or self.growth[table].rows

    def plan(self, placements: Placements, available: float, tables_on_gpu: bool) -> planner.Plan:
        """Places the tables on `placements.workers`, each of which has a slice like the sampled ones.

        `available` is the memory of a worker where its tables are: on a GPU, or its share of a host.
        """
        if tables_on_gpu or not memory.runs_on_gpus(self.options.settings):
            # The rest of the model lies in the same memory as the tables.
            no_rows = dict.fromkeys(self.samples, memory.TableUsage(0))
            rest = self.memory.of_worker(no_rows, self.workers)
            available -= sum(rest.values()) - rest["runtime"]
        rule = rule_named(self.options.optimizer)
        tables = candidates(placements, self.samples, rule, self.growth, self.memory.caches)
        return planner.plan(tables, available)
