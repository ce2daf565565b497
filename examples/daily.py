"""Trains on KuaiRand one day at a time, within a fixed capacity, and updates a served model each night.

python examples/daily.py kuairand.parquet runs/daily --table_capacity 4000 --admit_after 2
Further flags go to the runner. Without any, the tables are unbounded.
"""

import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import tensorflow as tf

import densedemo

log, folder, table_flags = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
job = Path(__file__).with_name("kuairand_job.toml")
days = sorted(set(pq.read_table(log)["date"].to_pylist()))


def run(module, *flags):
    subprocess.run([sys.executable, "-m", module, *map(str, flags)], check=True, stdout=sys.stderr)


def as_input(values, spec):
    """Ids and lists of ids are sent as text."""
    if spec.dtype == tf.string:
        values = [",".join(map(str, v)) if isinstance(v, list) else str(v) for v in values]
    return tf.constant(values, spec.dtype)


densedemo.init(device="cpu")  # for its AUC
served, yesterday, overall = None, None, densedemo.AUC()
for number, day in enumerate(days):
    if served:  # it has not seen this day yet
        rows, auc = pq.read_table(log, filters=[("date", "=", day)]).to_pydict(), densedemo.AUC()
        score = served.signatures["serving_default"]
        request = {
            n: as_input(rows[n], spec) for n, spec in score.structured_input_signature[1].items()
        }
        chances = score(**request)["is_click_probability"].numpy()
        for metric in (auc, overall):
            metric.update(rows["is_click"], chances)
        print(f"{day}: AUC {auc.result():.4f}", flush=True)

    today, export = folder / f"checkpoints/{day}", folder / f"served/{day}"
    run(
        *("densedemo.run_sok_mirrored", "--device=cpu", f"--num_devices={1 + number % 3}"),
        *("--config", job, "--data_filename", log, f"--where=date=={day}"),
        *("--global_batch_size=256", "--checkpoint_dir", today, *table_flags),
        *(["--init_from", yesterday] if yesterday else []),
    )
    run(
        "densedemo",
        "export",
        today,
        "--output",
        export,
        *(["--since", yesterday] if served else ["--updatable"]),
    )
    if served:
        served.signatures["update"](path=tf.constant(str(export)))
    served, yesterday = served or tf.saved_model.load(str(export)), today
print(f"All days: AUC {overall.result():.4f}")
