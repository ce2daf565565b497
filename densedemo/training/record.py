"""The record of a run: `run.json` and the printed summary."""

import json
import math
import platform
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from densedemo import __version__, machine
from densedemo.cluster.base import Cluster
from densedemo.files import staged

_WARM_UP_STEPS = 5
_PACKAGES = ("keras", "numpy", "horovod", "mpi4py")


def timing(seconds: list[float], batch_size: int) -> dict[str, Any]:
    """Leaves out the warm-up: the first five steps, or the first half of a short run."""
    warm_up = min(_WARM_UP_STEPS, len(seconds) // 2)
    steady = np.array(seconds[warm_up:])
    if not len(steady):
        return {"warm_up_steps": 0, "step_ms": None, "samples_per_second": None}
    p10, median, p90 = np.percentile(1000 * steady, [10, 50, 90]).tolist()
    return {
        "warm_up_steps": warm_up,
        "step_ms": {"median": median, "p10": p10, "p90": p90},
        "samples_per_second": batch_size / float(steady.mean()),
    }


def environment(cluster: Cluster) -> dict[str, Any]:
    """A collective. Workers in one process all report that process's peak memory."""
    gpus = tf.config.get_visible_devices("GPU")
    processes = cluster.gather(lambda: [machine.peak_rss_mb(), platform.node()])
    return {
        "peak_rss_mb": [peak for peak, _ in processes for _ in cluster.local_ranks],
        "versions": {
            "densedemo": __version__,
            "python": platform.python_version(),
            "tensorflow": tf.__version__,
            **{name: machine.package_version(name) for name in _PACKAGES},
        },
        "hardware": {
            "hosts": len({host for _, host in processes}),
            "platform": platform.platform(),
            "cpu": machine.cpu_name(),
            "cores": machine.usable_cores(),
            "threads_per_process": cluster.devices.threads,
            "memory_gb": round(machine.memory_bytes() / 2**30, 1),
            "gpus": [tf.config.experimental.get_device_details(g).get("device_name") for g in gpus],
        },
    }


def path_in(folder: str) -> Path:
    return Path(folder) / "run.json"


def write(record: dict[str, Any], folder: str) -> None:
    with staged(path_in(folder)) as temporary:
        temporary.write_text(json.dumps(_without_nan(record), indent=2) + "\n")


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


def _without_nan(value: Any) -> Any:
    """JSON has no NaN; the AUC of samples of one class becomes null."""
    if isinstance(value, dict):
        return {name: _without_nan(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
