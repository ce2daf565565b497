"""Estimates the memory that a worker needs, by purpose, and the memory that it has."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from densedemo.comm.base import Communicator
from densedemo.embedding.store.caches import Caches
from densedemo.embedding.table import Table
from densedemo.kernels.caches import ID_BYTES, ROW_BYTES_BESIDE_A_DISK
from densedemo.kernels.placement import reduced_floats
from densedemo.kernels.rules import Rule, rule_named
from densedemo.planning.model_size import ModelSize
from densedemo.plugins import RunOptions
from densedemo.runtime.host import machine, nvml
from densedemo.runtime.settings import Settings
from densedemo.tiers import Tiers, in_bytes

RUNTIME_BYTES = 780 << 20  # A process that trains a tiny model takes this, on TensorFlow 2.22.
USABLE_PART_OF_GPU = 0.9  # CUDA and cuBLAS take the rest of a GPU's memory.
# A growing table's index takes this for each row. The native one has the key, and slots of 12 bytes
# of which 54% to 75% are full. CUDA's has the key, and slots of 8 bytes of which a third to half are.
INDEX_BYTES = {"native": 28, "portable": 48, "cuda": 32}
UNSTATED_MB = 1e-9  # It stands for the size of a cache that the plan is to help choose.
_MARK_BYTES = 8  # A row takes these too if it can be evicted, or is saved in deltas.
_CUDA_BYTES_PER_KEY = 48  # A key has its row twice, a place in two sort buffers, and its run.


@dataclass(frozen=True)
class TableUsage:
    """What one table asks of one worker.

    Attributes:
        rows: those that the worker holds at the end of the run.
        keys: those in its slice of a batch, repeats included.
        lookups: the keys that all workers ask of it in a step.
        waiting_keys: those that wait on it for admission.
    """

    rows: float
    keys: float = 0
    lookups: float = 0
    waiting_keys: float = 0
    is_replicated: bool = False


def runs_on_gpus(settings: Settings) -> bool:
    """Returns whether the flags, or else this host, give the job GPUs."""
    if settings.device != "auto":
        return settings.device == "gpu"
    return settings.kernels == "cuda" or bool(nvml.gpus())


def _with_open_sizes(tiers: Tiers, on_gpus: bool) -> Caches:
    """Returns a job's caches. A disk may lack its folder and its sizes, which the plan is to help choose."""
    if tiers.on_disk:
        host = tiers.host_cache_mb or (UNSTATED_MB if on_gpus else None)
        tiers = replace(tiers, cache_mb=tiers.cache_mb or UNSTATED_MB, host_cache_mb=host, dir=".")
    return Caches(tiers, on_gpus)


def kernels_for(settings: Settings, on_gpus: bool) -> str:
    """Returns the kernels that the job will ask for, or "stock" for an engine that has none."""
    if settings.engine != "densedemo":
        return "stock"
    if settings.kernels != "auto":
        return settings.kernels
    return "cuda" if on_gpus and settings.rows_stepped_on != "cpu" else "native"


@dataclass(frozen=True)
class MemoryModel:
    """Estimates the memory of a run whose global batch is cut into `slices`."""

    options: RunOptions
    kernels: str
    model: ModelSize
    slices: int

    @cached_property
    def caches(self) -> Caches:
        return _with_open_sizes(self.options.settings.tiers, on_gpus=self.kernels == "cuda")

    def of_worker(
        self, tables: Mapping[Table, TableUsage], workers: int, vector_bytes: float = 0
    ) -> dict[str, int]:
        """Returns the bytes of one of so many workers, by purpose. A process pays "runtime" once.

        `vector_bytes` are those of the replies that it gets or of those that it gives, whichever are more.
        """
        kernels = self.kernels
        rule = rule_named(self.options.optimizer)
        values, index, state, working = [0], 0, 0, 0
        cached_rows = {}
        for table, used in tables.items():
            rows = math.ceil(used.rows)
            if not table.rows:
                # An owner is asked for distinct keys, but a lone worker's kernels see them all.
                keys = used.keys if workers == 1 else used.lookups
                rows = rows_allocated(kernels, table, rows, int(keys))
            if self.caches.tiers_of(table).is_cached:
                cached_rows[table] = rows
            resident = 0 if table in cached_rows else rows
            state_bytes = resident * state_bytes_per_row(table, rule)
            values.append(resident * table.value_bytes)
            state += state_bytes
            shard_bytes = 4 * rows * table.width + state_bytes
            working += working_bytes(kernels, table, int(used.keys), shard_bytes)
            if kernels != "stock":
                index += rows * bookkeeping_bytes(kernels, table, self.options.saves_deltas)
            if used.waiting_keys:
                index += int(used.waiting_keys * (INDEX_BYTES[kernels] + _MARK_BYTES + 4))
        gradient_bytes = self.model.gradient_bytes
        dense_states = len(rule_named(rule.dense_rule or rule.name).state(1))
        replicated = sum(4 * reduced_floats(t) for t, used in tables.items() if used.is_replicated)
        reduce_buffers = (gradient_bytes + replicated) * (2 if workers == 1 else 4)
        return {
            "rows": sum(values),
            "key_index": index + ID_BYTES * sum(cached_rows.values()),
            **self._of_caches(cached_rows, rule),
            "optimizer_state": state + gradient_bytes * dense_states,
            "dense_weights": self.model.weight_bytes,
            "gradients": reduce_buffers + self._table_copies(rule) * max(values) + working,
            "activations": self._activations() + int(vector_bytes * self._buffers(workers)),
            "runtime": RUNTIME_BYTES,
        }

    def _of_caches(self, rows: Mapping[Table, int], rule: Rule) -> dict[str, int]:
        """Returns the bytes of the caches, and those in host memory behind them, if there are any."""
        sizes: dict[tuple[Table | None, Tiers], int] = defaultdict(int)
        for table, count in rows.items():
            cache = table if table.cache_mb else None, self.caches.tiers_of(table)
            sizes[cache] += count * (table.value_bytes + state_bytes_per_row(table, rule))
        in_front = behind = 0
        for (_, tiers), size in sizes.items():
            in_front += min(size, in_bytes(tiers.cache_mb))
            behind += min(size, in_bytes(tiers.host_cache_mb)) if tiers.on_disk else size
        behind += (ROW_BYTES_BESIDE_A_DISK - ID_BYTES) * sum(rows.values())
        return {"cache": in_front, "behind_the_cache": behind} if rows else {}

    def _table_copies(self, rule: Rule) -> int:
        """Returns how many temporaries of a whole table's size an update by stock ops makes."""
        if self.options.settings.engine != "densedemo" and rule.name != "sgd":
            return 2
        return 1 if self.kernels == "portable" and rule.steps_every_row else 0

    def _buffers(self, workers: int) -> int:
        """Returns how many copies of a step's vectors the exchange holds at once."""
        if self.options.settings.engine == "baseline":
            return 4 * workers
        if workers > 1:
            return 4
        return 0 if self.kernels == "cuda" else 2

    def _activations(self) -> int:
        """Returns the bytes for a slice of a batch, in training or in evaluation if that needs more."""
        model, batches = self.model, self.model.batches
        evaluated = min(self.options.eval_batch_size or 0, batches.eval_samples)
        return max(
            model.activation_bytes(math.ceil(batches.batch_size / self.slices)),
            model.activation_bytes(math.ceil(evaluated / self.slices), training=False),
        )


def state_bytes_per_row(table: Table, rule: Rule) -> int:
    """Returns the bytes of a row's optimizer state, where `rule` is the run's."""
    return 4 * sum(rule.for_table(table).state_widths(table.width))


def bookkeeping_bytes(kernels: str, table: Table, saves_deltas: bool = False) -> int:
    """Returns what a row takes beside its values and state."""
    index = 0 if table.rows else INDEX_BYTES[kernels]
    return index + (_MARK_BYTES if saves_deltas or table.has_lifetimes else 0)


def rows_allocated(kernels: str, table: Table, rows: int, keys: int) -> int:
    """Returns the rows that a growing shard has memory for, if it holds `rows` and gets `keys` a step."""
    if kernels == "cuda":  # Any key of a step may be new, and the last chunk is partly spare.
        rows = (rows + keys) * 17 // 16
    elif kernels == "portable":  # It grows by half.
        rows = rows * 3 // 2
    return min(rows, table.max_rows_per_worker or rows)


def working_bytes(kernels: str, table: Table, keys: int, shard_bytes: int) -> int:
    """Returns what a step of so many keys takes for a while, on a shard of that size."""
    if kernels == "cuda":  # The partial sums of long runs are a sixteenth of the gradients.
        return keys * (_CUDA_BYTES_PER_KEY + table.width // 4)
    is_copied_to_grow = kernels == "portable" and not table.rows
    return shard_bytes if is_copied_to_grow else 0


def bytes_on_host(memory: Mapping[str, int], workers: int, processes: int) -> int:
    """Returns the memory of so many workers like this one, in so many processes."""
    return (sum(memory.values()) - memory["runtime"]) * workers + memory["runtime"] * processes


def share_of_host(limit: int, workers: int, processes: int) -> float:
    """Returns the bytes that each of a host's workers has, once its processes have started."""
    return (limit - processes * RUNTIME_BYTES) / workers


def available_to_worker(comm: Communicator) -> float:
    """Returns the bytes that a worker of this job has where its tables are."""
    devices = comm.devices
    if devices.tables_on_host:
        limit = machine.memory_limit_bytes(devices.memory_limit_gb)
        return share_of_host(
            limit, devices.count * devices.processes_on_host, devices.processes_on_host
        )
    return USABLE_PART_OF_GPU * nvml.least_memory_bytes()
