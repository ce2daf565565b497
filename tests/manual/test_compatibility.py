"""The table of docs/compatibility.md says what the code does.

Each example of a row is tried in each column whose cell is a plain yes or no. To save time, the examples
that should work share a few jobs, and only the release tier trains with each of them alone.
"""

import re

import pytest

from densedemo import DenseDemoError
from tests.support import internals
from tests.support.processes import ROOT

# These columns take a step in this process, as a job of one CPU worker.
TRAINED = {
    "Native": ("run_sok_mirrored", "--kernels=native"),
    "CUDA": ("run_sok_mirrored", "--kernels=cuda"),
    "Portable": ("run_sok_mirrored", "--kernels=portable"),
    "run_tf": ("run_tf",),
    "--tf": ("run_sok_mirrored", "--tf"),
}
# These need other processes or NVIDIA's library, so only their command lines are judged.
PARSED = {
    "--engine nvidia": ("run_sok_horovod", "--engine=nvidia"),
    "run_ps": ("run_ps", "--num_ps=1"),
    "run_ps --tf": ("run_ps", "--num_ps=1", "--tf"),
}
COLUMNS = TRAINED | PARSED
# What the parsed columns refuse only once they have an engine and a model.
_OF_BASELINES = {
    "--admit_after",
    "--expire_after",
    "--table_capacity",
    "--table_dtype",
    "--table_l2",
    "--full_every",
}
REFUSED_LATER = {
    "--engine nvidia": _OF_BASELINES | {"--accumulation_steps", "--global_clipnorm"},
    "run_ps": set(),
    "run_ps --tf": _OF_BASELINES,
}
TINY_JOB = [
    "--use_synthetic_data",
    "--global_batch_size=4",
    "--steps=1",
    "--num_dense_layers=0",
    "--din_attention=2",
    "--din_top=2",
]
# No job can have a word from both sides of a pair.
CLASHES = [
    (
        {"--vocabulary_size", "replicated"},
        {"--max_vocabulary_size_per_gpu", "--admit_after", "--expire_after", "--table_capacity"},
    ),
    ({"ftrl"}, {"--weight_decay"}),
    ({"adam"}, {"disk"}),
]
# Each of these adds a second to a job, so only the release tier trains with them.
COSTLY = ("--xla", "--profile", "--model din")


def read_table():
    """Each row as a dict by the columns' titles."""
    text = (ROOT / "docs/compatibility.md").read_text(encoding="utf-8").partition("## The table")[2]
    lines = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| ")]
    titles = [title.strip(" `") for title in lines[0]]
    return [dict(zip(titles, map(str.strip, line), strict=True)) for line in lines[1:]]


def cases(columns, cell):
    """The column and the flags of each example that has this cell in one of these columns."""
    return [
        (column, example)
        for row in read_table()
        for example in re.findall(r"`([^`]+)`", row["For example"])
        for column in columns
        if row[column] == cell
    ]


def cases_on_a_cpu(cell, columns=TRAINED):
    return [case for case in cases(columns, cell) if "--device gpu" not in case[1]]


def go_together(first, second):
    a, b = set(first.split()), set(second.split())
    repeats_a_flag = any(word.startswith("--") for word in a & b)
    return not repeats_a_flag and not any(
        (a & x and b & y) or (a & y and b & x) for x, y in CLASHES
    )


def shared_jobs(column):
    """Few command lines that between them have each cheap example which the column accepts."""
    jobs = []
    for _, example in cases_on_a_cpu("yes", [column]):
        if example in COSTLY:
            continue
        place = next((i for i, job in enumerate(jobs) if go_together(job, example)), None)
        if place is None:
            jobs.append(example)
        else:
            jobs[place] += f" {example}"
    return [(column, job) for job in jobs]


def train_in(column, example):
    runner, *flags = TRAINED[column]
    if example != "--xla":
        flags.append("--run_eagerly")  # Tracing would take most of the time.
    return internals.train([*TINY_JOB, *flags, *example.split()], runner)


def parse_in(column, example):
    runner, *flags = COLUMNS[column]
    return internals.parse([*flags, *example.split()], runner)


def assert_refused(attempt, column, example):
    with pytest.raises(DenseDemoError) as refusal:
        attempt(column, example)
    assert "--help lists the flags" not in str(refusal.value), "the example is misspelt"


@pytest.fixture
def lone_worker(cluster, here):
    """Lets a runner start in this process, and leaves Keras in float32 afterwards."""
    import keras

    yield
    keras.config.set_dtype_policy("float32")


def test_every_column_is_tried():
    titles = list(read_table()[0])
    assert titles == ["Feature", "For example", *COLUMNS]
    assert all(cases([column], "yes") and cases([column], "no") for column in titles[2:])


# The CUDA kernels repeat the native ones' column, and need a build of their emulator.
@pytest.mark.parametrize(
    ("column", "examples"), [job for name in TRAINED if name != "CUDA" for job in shared_jobs(name)]
)
def test_the_yeses_train_together(lone_worker, column, examples):
    assert len(train_in(column, examples)["losses"]) == 1


@pytest.mark.release
@pytest.mark.parametrize(("column", "example"), cases_on_a_cpu("yes"))
def test_a_yes_trains_alone(lone_worker, column, example):
    assert len(train_in(column, example)["losses"]) == 1


@pytest.mark.parametrize(("column", "example"), cases_on_a_cpu("no"))
def test_a_no_is_refused(lone_worker, column, example):
    assert_refused(train_in, column, example)


@pytest.mark.parametrize("column", COLUMNS)
def test_the_parser_takes_each_yes(column):
    for _, example in cases([column], "yes"):
        assert parse_in(column, example).runner.name == COLUMNS[column][0]


@pytest.mark.parametrize(
    ("column", "example"),
    [case for case in cases(PARSED, "no") if REFUSED_LATER[case[0]].isdisjoint(case[1].split())],
)
def test_the_parser_refuses_a_no(column, example):
    assert_refused(parse_in, column, example)
