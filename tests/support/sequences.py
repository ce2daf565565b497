"""A small log of events in no order, with ids that are text, and the sequences that it stands for."""

import csv

import numpy as np

from tests.support import data

ITEMS = ["tea, green", "naïve", "a|b", "=1+1", "007", *(f"item {i}" for i in range(25))]
MAX_LENGTH = 6
SMALL = [
    "--embedding_vec_size=4",
    "--sequence_heads=2",
    "--sequence_negatives=5",
    "--global_batch_size=7",
]


def events():
    """Rows of user, item and time. Some users have one event, and some have two in one second."""
    random, rows = np.random.default_rng(0), []
    for user in range(40):
        times = 10**9 + np.cumsum(random.integers(0, 3, user % 11 + 1) ** 9)
        rows += [(f"u{user}", ITEMS[random.integers(len(ITEMS))], int(time)) for time in times]
    return [rows[i] for i in random.permutation(len(rows))]


def by_user(rows=None):
    """Each user's `(item, time)` pairs in order."""
    sequences = {}
    for user, item, time in sorted(rows or events(), key=lambda row: row[2]):
        sequences.setdefault(user, []).append((item, time))
    return sequences


def write(folder, *flags, name="sequences", rows=None):
    with open(folder / f"{name}.csv", "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user", "item", "time"), *(rows or events())])
    files = [folder / f"{name}.csv", "--output", folder / f"{name}.file"]
    assert data.tool("convert", "sequences", *files, f"--max_length={MAX_LENGTH}", *flags) == 0
