"""A worker's memory and traffic, by purpose."""

import math
from dataclasses import dataclass, field

import numpy as np

from densedemo.embedding.table import Table
from densedemo.kernels.rules import rule_named
from densedemo.planning import kernel_memory as kernel_memory
from densedemo.planning.probe import ModelProbe
from densedemo.planning.replay import Load
from densedemo.runner.config import RunConfig
from densedemo.runtime.host import nvml
from densedemo.training.inputs.reader import BatchSource

RUNTIME_BYTES = 780 << 20  # a process that trains a tiny model, on TensorFlow 2.22


@dataclass(frozen=True)
class Usage:
    """What the data and the placements mean for one worker. Left empty, only what is certain is counted."""

    rows: dict[Table, float] = field(default_factory=dict)  # on the worker, at the end of the run
    keys: dict[Table, float] = field(default_factory=dict)  # in its batch, with repeats
    lookups: dict[Table, float] = field(default_factory=dict)  # that all workers ask of it
    vector_bytes: float = (
        0  # of the replies that it gets or of those that it gives, whichever are more
    )
    reduced_bytes: int = 0  # of replicated tables, in the all-reduce
    waiting: dict[Table, float] = field(
        default_factory=dict
    )  # keys on the worker that wait for admission


def on_gpus(config: RunConfig) -> bool:
    """Whether the flags, or else this host, give the job GPUs."""
    system = config.system
    if system.device != "auto":
        return system.device == "gpu"
    return system.kernels == "cuda" or bool(nvml.gpus())


def kernels_of(config: RunConfig, gpus: bool) -> str:
    """The kernels that the job will ask for."""
    if config.stock:
        return "stock"
    usual = "cuda" if gpus and config.system.table_device != "cpu" else "native"
    return usual if config.system.kernels == "auto" else config.system.kernels


def memory_per_worker(
    config: RunConfig,
    kernels: str,
    probe: ModelProbe,
    reader: BatchSource,
    workers: int,
    usage: Usage,
    slices: int,
) -> dict[str, int]:
    """Bytes by purpose, if a batch is cut into so many slices. The runtime is paid once a process."""
    rule = rule_named(config.train.optimizer)
    rows = {t: math.ceil(usage.rows.get(t, (t.rows or 0) / workers)) for t in probe.tables}
    # An owner is asked for distinct keys, but a lone worker's kernels see them all.
    asked = usage.keys if workers == 1 else usage.lookups
    growing = [table for table in rows if not table.rows]
    rows |= {t: kernel_memory.rows_held(kernels, t, rows[t], int(asked.get(t, 0))) for t in growing}
    state_width = {t: sum(rule.for_table(t).state_widths(t.width)) for t in rows}
    floats = {t: count * (t.width + state_width[t]) for t, count in rows.items()}
    working = sum(
        kernel_memory.working_bytes(kernels, t, int(usage.keys.get(t, 0)), 4 * floats[t])
        for t in rows
    )
    table_bytes = [count * table.value_bytes for table, count in rows.items()]
    deltas = config.checkpoints.full_every > 1
    trained = 4 * probe.dense_floats(trainable=True)
    state = sum(4 * count * state_width[t] for t, count in rows.items())
    # Stock Keras optimizers take a dense gradient and make temporaries of the table's size.
    stock_copies = {"sgd": 0}.get(rule.name, 2) if config.stock else 0
    if kernels == "portable" and rule.name == "adam":
        stock_copies = max(stock_copies, 1)
    in_flight = usage.vector_bytes * (
        4 * workers if config.runner.baseline else 2 if workers == 1 else 4
    )
    if kernels == "cuda" and workers == 1:
        in_flight = 0  # nothing is exchanged
    evaluated = min(config.data.eval_batch_size or 0, reader.eval_samples)
    activations = max(
        probe.activation_bytes(math.ceil(reader.global_batch_size / slices)),
        probe.activation_bytes(math.ceil(evaluated / slices), training=False),
    )
    return {
        "rows": sum(table_bytes),
        "key_index": sum(
            n * kernel_memory.bookkeeping_bytes(kernels, t, deltas)
            for t, n in rows.items()
            if kernels != "stock"
        )
        + sum(int(n * kernel_memory.waiting_key_bytes(kernels)) for n in usage.waiting.values()),
        "optimizer_state": state + trained * len(rule_named(rule.dense_rule or rule.name).state(1)),
        "dense_weights": 4 * probe.dense_floats(trainable=False),
        "gradients": (trained + usage.reduced_bytes) * (2 if workers == 1 else 4)
        + stock_copies * max(table_bytes, default=0)
        + working,
        "activations": activations + int(in_flight),
        "runtime": RUNTIME_BYTES,
    }


def bytes_sent_per_step(config: RunConfig, probe: ModelProbe, load: Load) -> dict[str, np.ndarray]:
    """By each worker, if all-reduces go round a ring."""
    workers = len(load.keys)
    dense = 2 * (1 - 1 / workers) * 4 * probe.dense_floats(trainable=True)
    keys, vectors, gradients = load.keys, load.vectors, load.gradients
    if config.runner.baseline:  # it all-gathers keys and gradients, and all-reduces vectors
        keys, vectors, gradients = (
            np.full(workers, n.sum()) for n in (keys, 2 * vectors, gradients)
        )
    return {
        "keys": keys,
        "vectors": vectors,
        "embedding_gradients": gradients + load.all_reduce,
        "dense_gradients": np.full(workers, dense),
    }


def gpu_bytes(memory: dict[str, int], kernels: str, tables_on_host: bool) -> int:
    """The part of a GPU worker's memory that is on its GPU."""
    on_host = ["runtime", "key_index"] if kernels == "portable" else ["runtime"]
    on_host = ["runtime", "rows", "key_index", "optimizer_state"] if tables_on_host else on_host
    return sum(count for name, count in memory.items() if name not in on_host)


def host_bytes(memory: dict[str, int], workers: int, processes: int) -> int:
    return (sum(memory.values()) - memory["runtime"]) * workers + memory["runtime"] * processes
