"""Turns the seconds of each step into the figures that runs and benchmarks report."""

import numpy as np

_WARM_UP_STEPS = 5


def warm_up_steps(steps: int) -> int:
    """Returns how many steps are left out as warm-up: five, or the first half of a short run."""
    return min(_WARM_UP_STEPS, steps // 2)


def timing(
    seconds: list[float], batch_size: int, workers_join_late: bool = False
) -> dict[str, object]:
    """Returns the fields of run.json on speed. The workers of parameter servers get a longer warm-up."""
    warm_up = warm_up_steps(len(seconds))
    if workers_join_late:
        warm_up = max(warm_up, min(len(seconds) // 4, 200))
    steady = np.array(seconds[warm_up:])
    if not len(steady):
        return {"warm_up_steps": 0, "step_ms": None, "samples_per_second": None}
    p10, median, p90 = np.percentile(1000 * steady, [10, 50, 90]).tolist()
    return {
        "warm_up_steps": warm_up,
        "step_ms": {"median": median, "p10": p10, "p90": p90},
        "samples_per_second": batch_size / float(steady.mean()),
    }
