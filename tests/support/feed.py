"""A small made-up log of a video feed, with every kind of column."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.data import tool

FEATURES = """
label = ["click", "like"]
categorical = ["user", "video", "topic"]
multi_valued = ["seen", "seen_topics", "tags"]
log = ["duration"]
share = [["video", "seen"], ["topic", "seen_topics"]]
group = "user"
"""


def columns(rows=90, seed=0):
    random = np.random.default_rng(seed)
    seen = [random.integers(0, 12, n).tolist() for n in random.integers(0, 6, rows)]
    video, click = random.integers(0, 12, rows), random.integers(0, 2, rows)
    return {
        "day": [f"2022-05-0{1 + 3 * i // rows}" for i in range(rows)],
        "user": [f"u{n}" for n in random.integers(0, 7, rows)],
        "video": video.tolist(),
        "topic": (video % 3).tolist(),
        "seen": seen,
        "seen_topics": [[each % 3 for each in videos] for videos in seen],
        "tags": [random.choice(list("abcd"), n).tolist() for n in random.integers(0, 3, rows)],
        "duration": random.integers(-2, 9, rows).tolist(),
        "price": [None if n > 8 else n / 2 for n in random.integers(0, 11, rows).tolist()],
        "watched": random.uniform(0, 3, rows).round(2).tolist(),
        "click": click.tolist(),
        "like": (click * random.integers(0, 2, rows)).tolist(),
    }


def write(folder):
    """`feed.parquet`, `feed.toml`, and from them `feed.file` and `feed_buckets.file`."""
    pq.write_table(pa.table(columns()), folder / "feed.parquet")
    (folder / "feed.toml").write_text(FEATURES)
    convert = ["convert", "table", folder / "feed.parquet", "--features", folder / "feed.toml"]
    assert tool(*convert, "--output", folder / "feed.file") == 0
    assert tool(*convert, "--buckets_per_slot=11", "--output", folder / "feed_buckets.file") == 0


def request(names=("user", "video", "topic", "seen", "seen_topics", "tags", "duration")):
    """The log's rows as a client of the served model would send them."""
    import tensorflow as tf

    def cell(name, value):
        if name in ("duration", "price"):
            return float("nan" if value is None else value)
        return ",".join(map(str, value)) if isinstance(value, list) else str(value)

    return {name: tf.constant([cell(name, value) for value in columns()[name]]) for name in names}


def exported_dien(tmp_path_factory):
    """Returns the one folder with a checkpoint `ck`, its export `1` and its `scores.parquet`."""
    from filelock import FileLock

    from tests.support import internals

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "dien"
    with FileLock(f"{folder}.lock"):
        if not (folder / "1").exists():
            folder.mkdir(exist_ok=True)
            write(folder)
            log, checkpoint = f"--data_filename={folder}/feed.parquet", folder / "ck"
            flags = ["--model=dien", "--din_top=8", "--global_batch_size=30", "--run_eagerly"]
            internals.train(
                [*flags, f"--data_filename={folder}/feed.file", f"--checkpoint_dir={checkpoint}"]
            )
            assert tool("predict", checkpoint, log, f"--output={folder}/scores.parquet") == 0
            candidate = "--candidate=video,topic,tags,duration"
            assert tool("export", checkpoint, log, candidate, f"--output={folder}/1") == 0
    return folder
