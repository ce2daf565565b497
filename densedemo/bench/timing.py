"""From the seconds of each step to the figures that runs and benchmarks report."""

from typing import Any

import numpy as np

_WARM_UP_STEPS = 5


def warm_up_steps(steps: int) -> int:
    """The first five steps, or the first half of a short run."""
    return min(_WARM_UP_STEPS, steps // 2)


def timing(
    seconds: list[float], batch_size: int, workers_join_late: bool = False
) -> dict[str, Any]:
    warm_up = max(warm_up_steps(len(seconds)), min(len(seconds) // 4, 200) * workers_join_late)
    steady = np.array(seconds[warm_up:])
    if not len(steady):
        return {"warm_up_steps": 0, "step_ms": None, "samples_per_second": None}
    p10, median, p90 = np.percentile(1000 * steady, [10, 50, 90]).tolist()
    return {
        "warm_up_steps": warm_up,
        "step_ms": {"median": median, "p10": p10, "p90": p90},
        "samples_per_second": batch_size / float(steady.mean()),
    }
