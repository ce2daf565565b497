"""Trains and exports the models that the serving benchmarks ask, and starts a server for them."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

import densedemo
from densedemo.bench.programs import conversion
from densedemo.errors import DenseDemoError

CANDIDATE = ("video_id", "author_id", "tags", "duration_ms")
NAME = "bench"
WIDTH = 64  # of the large table
_FEATURES = """
label = "is_click"
categorical = "user_id,video_id,author_id,tab,hour"
multi_valued = "tags,history"
log = "duration_ms"
share = "video_id,history"
"""
_KEYS_AT_ONCE = 1 << 19


class Server(NamedTuple):
    pid: int
    address: str


def export_ranker(folder: Path, model: str, tables: str, with_updates: bool) -> None:
    """Trains on a log that is shaped like KuaiRand, and exports step 20 into `base/1`.

    The update `forth` leads from there to step 40, and `back` leads back.
    """
    pq.write_table(conversion.synthetic_rows(np.random.default_rng(0), 20_480), folder / "log")
    (folder / "features.toml").write_text(_FEATURES)
    flags = [
        "--features=features.toml",
        "--data_filename=log",
        "--global_batch_size=512",
        "--steps=40",
    ]
    _run(
        folder,
        "densedemo.run_sok_mirrored",
        f"--model={model}",
        *flags,
        "--checkpoint_dir=ck",
        "--save_steps=20",
    )
    older, newer = (f"ck/step-{step:09d}" for step in (20, 40))
    export = "densedemo", "export", f"--tables={tables}"
    _run(
        folder,
        *export,
        older,
        "--output=base/1",
        f"--candidate={','.join(CANDIDATE)}",
        *["--updatable"] * with_updates,
    )
    if with_updates:
        _run(folder, *export, newer, "--output=forth", f"--since={older}")
        _run(folder, *export, older, "--output=back", f"--since={newer}")


def export_large_table(folder: Path, rows: int) -> None:
    """Exports a model of one growing table with the keys from 0 to `rows`. It needs a process of its own."""
    context = densedemo.init()
    import keras

    with context.scope():
        keys = keras.Input((None,), dtype="int64", name="keys")
        vectors = densedemo.Embedding(densedemo.Table("large", WIDTH), "mean")(keys)
        model = keras.Model(keys, keras.layers.Dense(1)(vectors))
    optimizer = densedemo.Optimizer("sgd")
    trainer = densedemo.Trainer(model, optimizer, "mse")
    for first in range(0, rows, _KEYS_AT_ONCE):
        batch = np.arange(first, min(first + _KEYS_AT_ONCE, rows))[:, np.newaxis]
        trainer.train_step(batch, np.ones((len(batch), 1), np.float32))
    densedemo.save(folder / "ck", model, optimizer)
    _run(folder, "densedemo", "export", "ck", "--output=base/1", "--tables=external")


@contextmanager
def serving(folder: Path, *flags: str) -> Iterator[Server]:
    """Yields a server of `folder/base` on loopback, once it is ready."""
    command = [
        sys.executable,
        "-m",
        "densedemo",
        "serve",
        f"--model_name={NAME}",
        "--model_base_path=base",
    ]
    command += ["--port=0", "--rest_api_port=0", *flags]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            listening, _, ready = (process.stdout.readline() for _ in range(3))
            if not (
                (address := re.search(r"gRPC at (\S+)", listening)) and "Serving version" in ready
            ):
                raise DenseDemoError("the server did not start")
            yield Server(process.pid, address[1])
        finally:
            process.terminate()
            process.communicate()


def _run(folder: Path, *command: str) -> None:
    subprocess.run([sys.executable, "-m", *command], cwd=folder, check=True)
