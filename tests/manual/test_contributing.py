"""Follows CONTRIBUTING.md's recipes, word for word, in a copy of the package."""

import json
import shutil

import numpy as np
import pytest

from tests.manual import pages
from tests.support.processes import ROOT, python

MODEL, TWIN = (block.content for block in pages.blocks("CONTRIBUTING.md", "py"))
(RULE,) = (block.content for block in pages.blocks("CONTRIBUTING.md", "cpp"))
TRAIN = ["-m", "densedemo.run_sok_mirrored", "--use_synthetic_data", "--steps=8", "--output_dir=."]


@pytest.fixture
def package(here):
    """Python finds it first, in the working directory."""
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(ROOT / "densedemo", here / "densedemo", ignore=ignored)


def insert(path, text, before):
    source = path.read_text()
    assert source.count(before) == 1
    path.write_text(source.replace(before, text + before))


def add_twin(package):
    insert(package / "kernels/rules.py", TWIN, before="_ALL_RULES = ")
    insert(package / "kernels/rules.py", "RmsProp, ", before="LazyRmsprop, Ftrl)")


def losses(folder, *flags, **env):
    python(*TRAIN, *flags, timeout=500, **env)
    return json.loads((folder / "run.json").read_text())["losses"]


@pytest.mark.slow
def test_a_model_is_one_file_and_an_optimizer_runs_on_its_twin(here, package):
    (package / "models/pooled.py").write_text(MODEL)
    add_twin(package)
    flags = ["--model=pooled", "--pooled_units=5", "--optimizer=rmsprop", "--kernels=portable"]
    assert len(losses(here, *flags, "--checkpoint_dir=ckpt")) == 8
    facts = json.loads(python("-m", "densedemo", "inspect", "ckpt", "--json").stdout)
    assert facts["tables"][0]["state"] == {"mean_square": 8}
    assert [80, 5] in facts["dense_weights"].values()
    python("-m", "densedemo", "export", "ckpt", "--output=model")
    assert (here / "model/saved_model.pb").exists()


def test_two_models_cannot_declare_one_flag(package):
    (package / "models/pooled.py").write_text(MODEL.replace("pooled_units", "dense_units"))
    done = python("-m", "densedemo.run_tf", "--help", check=False)
    assert done.returncode and "two models declare --dense_units" in done.stdout


@pytest.mark.release
def test_an_optimizer_is_one_rule_and_its_twin(here, package):
    rules = package / "kernels/csrc/common/rules.h"
    insert(rules, RULE, before="struct RuleChoice")
    insert(rules, "RmsProp, ", before="LazyAdam, Adam>")
    add_twin(package)
    flags = ["--dense_units=8", "--num_dense_layers=1", "--optimizer=rmsprop", "--num_devices=2"]
    native, portable = (
        losses(here, *flags, f"--kernels={kernels}", DENSEDEMO_CACHE=str(here / "cache"))
        for kernels in ("native", "portable")
    )
    np.testing.assert_allclose(native, portable, rtol=1e-5)
    frozen = losses(here, *flags, "--kernels=portable", "--embedding_learning_rate=1e-12")
    assert not np.allclose(native, frozen, rtol=1e-5)
