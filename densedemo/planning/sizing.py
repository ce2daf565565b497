"""Works out a job's memory and traffic for `densedemo plan`, in one process and without training."""

from collections.abc import Callable
from functools import cached_property

import keras
import numpy as np

from densedemo.arrays import Array
from densedemo.data.batches.base import Batches
from densedemo.embedding.placement.registry import Placements
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.choice import check_suit
from densedemo.planning import memory
from densedemo.planning.caching import CachePlan, plan_caches
from densedemo.planning.cluster import Cluster
from densedemo.planning.costs import SampledRun
from densedemo.planning.model_size import ModelSize, input_bytes, without_weights
from densedemo.planning.traffic import Load
from densedemo.plugins import RunOptions
from densedemo.runtime.host import machine, nvml


def sample_run(
    options: RunOptions,
    build: Callable[[], keras.Model],
    batches: Batches,
    workers: int,
    steps: int,
) -> SampledRun:
    """Samples a job that does not run. `build` is called in another thread, where weights take no memory."""
    settings = options.settings
    on_gpus = memory.runs_on_gpus(settings)
    kernels = memory.kernels_for(settings, on_gpus)
    try:
        check_suit(kernels, on_gpus, settings.rows_stepped_on)
    except DenseDemoError as error:
        raise DenseDemoError(f"the {kernels} kernels do not suit this job: {error}.") from error
    needed = input_bytes(batches.schema, batches.batch_size)
    if needed > max(machine.memory_limit_bytes(settings.memory_limit_gb), machine.memory_bytes()):
        raise DenseDemoError(
            f"plan reads whole batches, and would need {needed / 2**30:,.1f} GB for that. Lower "
            "--global_batch_size, or plan on a larger host."
        )
    return without_weights(
        lambda: SampledRun(options, kernels, ModelSize(build(), batches), workers, steps)
    )


class SizedJob:
    """A run with its tables placed on so many workers of a cluster. Its arrays have an entry for each.

    Attributes:
        per_host: the workers that share a host.
        gpu_limit, share_of_host: the bytes that a worker can use of its GPU, and of its host.
        memory: the bytes, by purpose, of the worker whose tables take the most.
        less_than_fullest: by how many bytes each worker's tables fall short of that one's.
    """

    def __init__(
        self, run: SampledRun, cluster: Cluster, workers: int, placement: str | None
    ) -> None:
        settings = run.options.settings
        self.run, self.cluster, self.workers = run, cluster, workers
        self.on_gpus = memory.runs_on_gpus(settings)
        self.tables_on_gpus = self.on_gpus and settings.rows_stepped_on != "cpu"
        self.per_host = min(
            cluster.workers_per_host or (8 if self.on_gpus else run.workers), workers
        )
        self.host_limit = machine.memory_limit_bytes(settings.memory_limit_gb)
        processes = self._processes(self.per_host)
        self.share_of_host = memory.share_of_host(self.host_limit, self.per_host, processes)
        gpu_gb = cluster.gpu_memory_gb or nvml.least_memory_bytes() / 2**30 or 80
        self.gpu_limit = memory.USABLE_PART_OF_GPU * gpu_gb * 2**30

        available = self.gpu_limit if self.tables_on_gpus else self.share_of_host
        self.choices = run.plan(Placements(workers, placement), available, self.tables_on_gpus)
        self.load = sum((choice.load for choice in self.choices.values()), Load.zero(workers))
        table_bytes = sum((choice.memory for choice in self.choices.values()), np.zeros(workers))
        self.less_than_fullest = table_bytes.max() - table_bytes
        self.memory = self._memory_of(int(table_bytes.argmax()))

    def most_rows(self, table: Table) -> int:
        """Returns the rows that the table's fullest shard will have."""
        return round(self.run.final_rows(table) * self._shares(table).max())

    @cached_property
    def caches(self) -> list[CachePlan]:
        fullest = self.less_than_fullest.argmin()
        return plan_caches(self.run, {t: float(self._shares(t)[fullest]) for t in self.choices})

    @property
    def gpu_bytes(self) -> int:
        """The part of `memory` that is on the worker's GPU."""
        if not self.on_gpus:
            return 0
        on_host = ["runtime", "behind_the_cache"]
        if not self.tables_on_gpus:
            on_host += ["rows", "key_index", "optimizer_state"]
        elif self.run.kernels == "portable":
            on_host += ["key_index"]
        return sum(count for purpose, count in self.memory.items() if purpose not in on_host)

    @property
    def one_host_bytes(self) -> int:
        """The host memory that all workers need together."""
        all_fullest = memory.bytes_on_host(self.memory, self.workers, self._processes(self.workers))
        spare = 0 if self.tables_on_gpus else round(self.less_than_fullest.sum())
        return all_fullest - spare - self.gpu_bytes * self.workers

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

    def _memory_of(self, worker: int) -> dict[str, int]:
        run, tables = self.run, {}
        for table, choice in self.choices.items():
            share = self._shares(table)[worker]
            tables[table] = memory.TableUsage(
                rows=run.final_rows(table) * share,
                keys=run.samples[table].keys_per_batch,
                lookups=choice.load.lookups[worker],
                waiting_keys=0 if table.rows else run.growth[table].waiting_keys * share,
                is_replicated=choice.placement.is_replicated,
            )
        vector_bytes = max(self.load.vectors_received[worker], self.load.vectors[worker])
        return run.memory.of_worker(tables, self.workers, vector_bytes)

    def _shares(self, table: Table) -> Array:
        return self.run.samples[table].shares(self.choices[table].placement)

    def _processes(self, workers: int) -> int:
        return 1 if self.run.options.settings.backend == "mirrored" else workers
