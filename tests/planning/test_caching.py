"""What `densedemo plan` says of a cache, against the run itself."""

import json

import pytest

from densedemo.planning import sampling
from tests.embedding.store.test_caches import last_line, on_disk
from tests.support import internals
from tests.support.data import tool

MODEL = ["--model=dlrm", "--embedding_vec_size=16", "--bottom_mlp=16", "--top_mlp=1", "--no_eval"]
KEYS = ["--table_sizes=20000,300,5000", "--distribution=scattered_zipf", "--global_batch_size=256"]


@pytest.fixture
def planned(here, cluster, capsys):
    tool("gen-data", *KEYS, "--iter_num=400")

    def plan(*flags):
        capsys.readouterr()
        assert tool("plan", *MODEL, *flags) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in flags else printed.err

    yield plan
    internals.use_engine("portable")


@pytest.mark.parametrize(("megabytes", "sampled"), [(0.1, 400), (0.9, 24), (9, 400)])
def test_the_hit_rate_is_that_of_the_run(planned, monkeypatch, megabytes, sampled):
    """In the second case, the cache holds the rows of more steps than were sampled, and in the third all."""
    monkeypatch.setattr(sampling, "_CACHE_BATCHES", sampled)
    flags = on_disk(megabytes=megabytes)
    (cache,) = planned(*flags, "--json")["caches"]
    internals.train([*MODEL, *flags, "--log_every=100", "--output_dir=out"])
    assert cache["hit_rate"] == pytest.approx(last_line("out")["cache"]["hit_rate"], abs=0.03)


def test_a_job_runs_in_the_least_size_and_its_rows_take_no_memory(planned):
    plain, plan = planned("--json"), planned("--table_device=disk", "--json")
    (cache,), memory = plan["caches"], plan["memory_bytes"]
    assert cache["hit_rate"] is None and cache["disk"] == 2 * 25_300 * (2 * 64 + 8)
    assert (memory["rows"], plain["memory_bytes"]["rows"]) == (0, 25_300 * 64)
    assert memory["key_index"] + memory["behind_the_cache"] == 25_300 * 12
    assert list(cache["sizes"].values()) == sorted(cache["sizes"].values())
    internals.train([*MODEL, *on_disk(megabytes=cache["least_size"] / 2**20), "--steps=100"])
    assert "likely too small for a batch" in planned(*on_disk(megabytes=0.01))


@pytest.mark.parametrize("model", ["dlrm", "sasrec"])
def test_the_least_size_counts_micro_batches_and_negatives(planned, model):
    own = {
        "dlrm": ["--accumulation_steps=4"],
        "sasrec": ["--use_synthetic_data", "--global_batch_size=2", "--optimizer=sgd"],
    }
    flags = [f"--model={model}", *own[model], "--steps=4", "--run_eagerly"]
    (cache,) = planned(*flags, "--table_device=disk", "--json")["caches"]
    internals.train([*MODEL, *flags, *on_disk(megabytes=cache["least_size"] / 2**20)])


def test_a_gpu_holds_only_its_cache(planned):
    plain = planned("--device=gpu", "--json")
    plan = planned("--device=gpu", "--table_device=cpu", "--table_cache_mb=1", "--json")
    assert plan["kernels"] == "cuda" and plan["caches"][0]["disk"] == 0
    assert plain["gpu_bytes"] - plan["gpu_bytes"] == 25_300 * (128 - 4) - 2**20
