"""The record of a finished run: `run.json`, `results.yaml`, and the summary that is printed."""

import json
import math
import platform
from pathlib import Path
from statistics import fmean
from typing import Any

import tensorflow as tf
import yaml

from densedemo import __version__, files
from densedemo.bench.timing import timing, warm_up_steps
from densedemo.comm.base import Communicator
from densedemo.runner import profile
from densedemo.runner.progress import Progress, RunInfo
from densedemo.runner.terminal import format_metrics
from densedemo.runtime.host import machine

RUN_JSON = "run.json"
_RESULTS = "results.yaml"
# A file that begins otherwise is not ours to replace.
_BEGINNINGS = {
    RUN_JSON: rb'\{\s*"runner": "\w+",\s*"workers": ',
    _RESULTS: rb"results:\n- key: throughput\n",
}
_PACKAGES = ("keras", "numpy", "horovod", "mpi4py")


def describe(run: RunInfo, progress: Progress) -> dict[str, object]:
    """A collective that returns the fields of run.json which tell what ran, where, and how fast."""
    comm, batches = run.engine.comm, run.batches
    shapes = {
        "global_batch_size": batches.batch_size,
        "slot_num": batches.schema.slots,
        "nnz_per_slot": batches.schema.nnz,
    }
    waits = progress.input_wait_seconds[warm_up_steps(len(progress.input_wait_seconds)) :]
    return {
        "runner": run.config.runner.name,
        "workers": run.workers,
        "engine": run.engine.name,
        "kernels": run.engine.kernels,
        "precision": run.precision.used,
        "backend": comm.name,
        "config": run.config.flags() | shapes,
        **_environment(comm),
        "data": {
            "steps_per_epoch": batches.steps_per_epoch,
            "dropped_samples": batches.dropped,
            "eval_samples": batches.eval_samples,
        },
        **timing(progress.step_seconds, batches.batch_size, run.topology.works_between_steps),
        "input_wait_ms": 1000 * max(comm.gather(lambda: fmean(waits or [0.0]))),
        "first_step": progress.first_step,
        "metrics": progress.metrics,
        "evaluations": progress.evaluations,
    }


def _environment(comm: Communicator) -> dict[str, object]:
    """A collective that returns memory, versions and hardware. A process's workers share its peak."""
    gpus = tf.config.get_visible_devices("GPU")
    processes = comm.gather(
        lambda: [machine.peak_rss_mb(), platform.node(), sorted(machine.allowed_cores())]
    )
    return {
        "peak_rss_mb": [peak for peak, _, _ in processes for _ in comm.local_ranks],
        "versions": {
            "densedemo": __version__,
            "python": platform.python_version(),
            "tensorflow": tf.__version__,
            **{name: machine.package_version(name) for name in _PACKAGES},
        },
        "hardware": {
            "hosts": len({host for _, host, _ in processes}),
            "platform": platform.platform(),
            "cpu": machine.cpu_name(),
            "cores": machine.usable_cores(),
            "cores_by_process": [cores for _, _, cores in processes],
            "threads_per_process": comm.devices.threads,
            "memory_gb": round(machine.memory_bytes() / 2**30, 1),
            "gpus": [tf.config.experimental.get_device_details(g).get("device_name") for g in gpus],
        },
    }


def check_replaceable(folder: Path) -> None:
    """Refuses a folder in which `write` would replace a file that no run has written."""
    for name, beginning in _BEGINNINGS.items():
        kind = "the record of a densedemo run"
        files.check_replaceable(folder / name, kind, files.starts_like(beginning))


def write(folder: Path, record: dict[str, Any]) -> None:
    """Writes run.json, and its headline figures as results.yaml."""
    metrics = record["metrics"]
    accuracies = [value for name, value in metrics.items() if name.split("/")[0] == "accuracy"]
    figures = [
        ("throughput", record["samples_per_second"], "samples/s"),
        ("latency", record["step_ms"] and record["step_ms"]["median"], "ms"),
        ("accuracy", accuracies[0] if accuracies else metrics.get("hr_at_10"), "fraction"),
        *((name, value, "") for name, value in metrics.items() if name != "accuracy"),
    ]
    results = [{"key": k, "value": v and round(v, 6), "unit": unit} for k, v, unit in figures]
    with files.staged(folder / RUN_JSON) as temporary:
        temporary.write_text(json.dumps(without_nan(record), indent=2) + "\n")
    with files.staged(folder / _RESULTS) as temporary:
        temporary.write_text(yaml.safe_dump({"results": without_nan(results)}, sort_keys=False))


def summary(record: dict[str, Any], remarks: list[str]) -> list[str]:
    """Returns the lines that a run prints at its end, with the topology's remarks among them."""
    lines = []
    if losses := record["losses"]:
        ms = record["step_ms"]
        lines += [
            f"Trained {len(losses):,} steps; the loss went from {losses[0]:.4f} to {losses[-1]:.4f}",
            f"Step time: median {ms['median']:,.1f} ms (p10 {ms['p10']:,.1f}, p90 {ms['p90']:,.1f}), "
            f"{record['samples_per_second']:,.0f} samples/s",
        ]
    if record["interrupted"]:
        cure = "without --checkpoint_dir, nothing was saved"
        if record["config"]["checkpoint_dir"]:
            cure = "--resume continues it"
        steps = record["first_step"] + len(losses)
        lines.append(f"Interrupted by {record['interrupted']} after {steps:,} steps; {cure}")
    lines += remarks
    if skipped := record["skipped_steps"]:
        lines.append(f"Loss scaling skipped {skipped:,} steps whose gradients overflowed")
    if record["phases_ms"]:
        lines += profile.summary(record["phases_ms"], record["profile"])
    lines.append(f"Peak memory: {max(record['peak_rss_mb']):,.0f} MB in the largest process")
    if target := record["target"]:
        goal = f"{target['metric']}={target['value']:g}"
        if target["reached"]:
            lines.append(
                f"Reached {goal} after {target['step']:,} steps, in {target['seconds']:,.1f} s"
            )
        else:
            lines.append(f"Did not reach {goal}")
    if record["metrics"]:
        samples = record["data"]["eval_samples"]
        lines.append(f"Evaluation on {samples:,} samples: {format_metrics(record['metrics'])}")
    return lines


def without_nan(value: object) -> object:
    """Returns the value with None for each NaN, which JSON lacks. The AUC of one class is such a NaN."""
    if isinstance(value, dict):
        return {name: without_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
