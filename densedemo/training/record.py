"""The record of a run: `run.json` and the printed summary."""

import json
import math
import platform
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from densedemo import __version__
from densedemo.comm.base import Communicator
from densedemo.files import staged
from densedemo.reporting import profile
from densedemo.reporting.timing import timing, warm_up_steps
from densedemo.runtime.host import machine

if TYPE_CHECKING:
    from densedemo.training.loop import Run

_PACKAGES = ("keras", "numpy", "horovod", "mpi4py")


def describe(run: "Run") -> dict[str, Any]:
    """A collective."""
    reader = run.reader
    shapes = {
        "global_batch_size": reader.global_batch_size,
        "slot_num": reader.schema.slots,
        "nnz_per_slot": reader.schema.nnz,
    }
    waits = run.wait_seconds[warm_up_steps(len(run.wait_seconds)) :]
    profiled = run.config.system.profile and run.losses
    target = None
    if run.target:
        reached = run.target_is_met()
        when = {
            name: run.evaluations[-1][name] if reached else None for name in ("step", "seconds")
        }
        target = asdict(run.target) | {"reached": reached} | when
    return {
        "runner": run.config.runner.name,
        "workers": run.cluster.size,
        "engine": run.engine.name,
        "kernels": run.engine.kernels,
        "precision": run.precision.used,
        "backend": run.cluster.name,
        "config": run.config.flags() | shapes,
        **environment(run.cluster),
        "data": {
            "steps_per_epoch": reader.steps_per_epoch,
            "dropped_samples": reader.dropped,
            "eval_samples": reader.eval_samples,
        },
        **timing(run.step_seconds, reader.global_batch_size),
        "input_wait_ms": 1000 * max(run.cluster.gather(lambda: fmean(waits or [0.0]))),
        "skipped_steps": run.optimizer.skipped_steps,
        **(profile.describe(run.profiler) if profiled and run.profiler else {"phases_ms": None}),
        "first_step": run.keeper.first_step,
        "interrupted": run.signals.agreed and run.signals.agreed.name,
        "metrics": run.metrics(),
        "evaluations": run.evaluations,
        "target": target,
    }


def environment(cluster: Communicator) -> dict[str, Any]:
    """A collective. Workers in one process all report that process's peak memory."""
    gpus = tf.config.get_visible_devices("GPU")
    processes = cluster.gather(
        lambda: [machine.peak_rss_mb(), platform.node(), sorted(machine.allowed_cores())]
    )
    return {
        "peak_rss_mb": [peak for peak, _, _ in processes for _ in cluster.local_ranks],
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
            "threads_per_process": cluster.devices.threads,
            "memory_gb": round(machine.memory_bytes() / 2**30, 1),
            "gpus": [tf.config.experimental.get_device_details(g).get("device_name") for g in gpus],
        },
    }


def path_in(folder: str) -> Path:
    return Path(folder) / "run.json"


def write(record: dict[str, Any], folder: str) -> None:
    with staged(path_in(folder)) as temporary:
        temporary.write_text(json.dumps(without_nan(record), indent=2) + "\n")
    results = [
        ("throughput", record["samples_per_second"], "samples/s"),
        ("latency", record["step_ms"] and record["step_ms"]["median"], "ms"),
        (
            "accuracy",
            record["metrics"].get("accuracy", record["metrics"].get("hr_at_10")),
            "fraction",
        ),
        *((name, value, "") for name, value in record["metrics"].items() if name != "accuracy"),
    ]
    lines = ["results:"]
    for key, value, unit in results:
        number = "null" if without_nan(value) is None else f"{value:.6f}"
        lines += [f"  - key: {key}", f"    value: {number}", f"    unit: {json.dumps(unit)}"]
    with staged(Path(folder) / "results.yaml") as temporary:
        temporary.write_text("\n".join(lines) + "\n")


def format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name}={value:.4f}" for name, value in metrics.items())


def summary(record: dict[str, Any]) -> list[str]:
    losses, lines = record["losses"], []
    if losses:
        ms = record["step_ms"]
        lines += [
            f"Trained {len(losses):,} steps; the loss went from {losses[0]:.4f} to {losses[-1]:.4f}",
            f"Step time: median {ms['median']:,.1f} ms (p10 {ms['p10']:,.1f}, p90 {ms['p90']:,.1f}), "
            f"{record['samples_per_second']:,.0f} samples/s",
        ]
    if record["interrupted"]:
        cure = (
            "--resume continues it"
            if record["config"]["checkpoint_dir"]
            else "without --checkpoint_dir, nothing was saved"
        )
        steps = record["first_step"] + len(losses)
        lines.append(f"Interrupted by {record['interrupted']} after {steps:,} steps; {cure}")
    if record["skipped_steps"]:
        lines.append(
            f"Loss scaling skipped {record['skipped_steps']:,} steps whose gradients overflowed"
        )
    if record["phases_ms"]:
        lines += profile.summary(record)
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


def without_nan(value: Any) -> Any:
    """JSON has no NaN; the AUC of samples of one class becomes null."""
    if isinstance(value, dict):
        return {name: without_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
