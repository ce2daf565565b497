"""What CONTRIBUTING.md asks of the package's shape, beside the layers that the lint step holds."""

import ast
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import densedemo
from tests.support import internals
from tests.support.processes import ROOT, python
from tests.support.stripped_package import NOT_REFUSED, TINY

PACKAGE = ROOT / "densedemo"
# What is removed with each optional folder, beside the folder and its line in plugins.py.
GOES_WITH = {
    "planning": ["commands/plan.py"],
    "baselines": ["run_tf.py", "ps/stock"],
    "ps": ["run_ps.py"],
}


def test_only_the_public_api_looks_up_the_context():
    looking = {
        path
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Name) and node.id in ("current", "current_or_none")
        if "densedemo.embedding.context" in path.read_text()
    }
    public = {ROOT / f"{module.replace('.', '/')}.py" for module in densedemo._MODULES.values()}
    assert looking and looking <= public


def test_no_code_outside_ps_knows_of_pods():
    outside = [path for path in PACKAGE.rglob("*.py") if PACKAGE / "ps" not in path.parents]
    words = re.compile(r"\.pod\b|\bPod\b|densedemo\.ps\b|\.dispatcher\b|== \"(run_)?ps\"")
    assert [path.name for path in outside if words.search(path.read_text())] == ["run_ps.py"]


def test_one_file_reads_stack_frames():
    ways = re.compile(r"currentframe|_getframe|inspect\.stack|\.f_(back|locals|globals)\b")
    reading = [path for path in PACKAGE.rglob("*.py") if ways.search(path.read_text())]
    assert reading == [PACKAGE / "keras_compat/keras_step.py"]


def test_no_module_has_a_variable_but_for_the_current_context():
    """Finds `global`, and empty containers, which can only be there to be filled later.

    It does not see into caches. One of those holds state on purpose: `runtime.process.this_process`.
    """
    empty = re.compile(r"\[\]|\{\}|None|([\w.]*([Dd]ict|list|[Ss]et|deque|count)\w*)(\[.*\])?\(\)")
    found = []
    for path in PACKAGE.rglob("*.py"):
        module = ast.parse(path.read_text())
        values = [node for node in module.body if isinstance(node, ast.Assign | ast.AnnAssign)]
        found += [
            path for node in values if node.value and empty.fullmatch(ast.unparse(node.value))
        ]
        found += [path for node in ast.walk(module) if isinstance(node, ast.Global)]
    assert found == [PACKAGE / "embedding/context.py"]


def test_programs_get_the_names_that_type_checkers_see(cluster):
    stub = (PACKAGE / "__init__.pyi").read_text()
    typed = re.findall(r"^from \S+ import (\w+) as \1$", stub, re.MULTILINE)
    assert densedemo.__all__ == typed and "Trainer" in typed
    assert [getattr(densedemo, name).__name__ for name in typed] == typed
    assert not hasattr(densedemo, "no_such_name")


def remove_optional_folders(package, folders):
    registry = (package / "plugins.py").read_text()
    for folder in folders:
        for path in (package / name for name in (folder, *GOES_WITH[folder])):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        assert registry.count(f'    "{folder}",\n') == 1
        registry = registry.replace(f'    "{folder}",\n', "")
    (package / "plugins.py").write_text(registry)


def seen_without(removed, folder):
    """Returns what a new process sees of a copy of the package without these optional folders."""
    import keras

    remove_optional_folders(shutil.copytree(PACKAGE, folder / "densedemo"), removed)
    keras.config.set_dtype_policy("float32")  # An earlier run may have left another.
    layers = [keras.layers.Dense(2), densedemo.SyncBatchNormalization(), densedemo.Dice()]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.save(folder / "m.keras")
    python("-m", "tests.support.stripped_package", *removed, cwd=folder)
    seen = json.loads((folder / "seen.json").read_text())
    assert all(Path(file).is_relative_to(folder) for file in seen["files"])
    return seen | {"saved_model_gives": model(np.eye(3)).numpy()}


@pytest.fixture(scope="module")
def stripped(tmp_path_factory, cluster):
    return seen_without(list(GOES_WITH), tmp_path_factory.mktemp("stripped"))


@pytest.mark.release
@pytest.mark.parametrize("folder", GOES_WITH)
def test_each_optional_folder_can_be_removed_alone(folder, tmp_path, cluster):
    seen = seen_without([folder], tmp_path)
    assert seen["import_failures"] == []
    np.testing.assert_allclose(seen["losses"], internals.train(TINY)["losses"], rtol=1e-5)
    assert seen["refusals"] and NOT_REFUSED not in seen["refusals"].values()


@pytest.mark.slow
def test_without_the_optional_folders_every_module_imports_and_a_run_trains(stripped):
    assert stripped["import_failures"] == []
    assert len(stripped["files"]) > 200
    expected = internals.train(TINY)["losses"]
    assert len(expected) == 3
    np.testing.assert_allclose(stripped["losses"], expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("feature", "phrase"),
    [
        ("--tf", "--tf needs the folder densedemo/baselines"),
        ("--engine=nvidia", "--engine=nvidia needs the folder densedemo/baselines"),
        ("--placement=auto", "--placement=auto needs the folder densedemo/planning"),
        ("place_tables", "densedemo.place_tables needs the folder densedemo/planning"),
        ("plan", "invalid choice: 'plan'"),
        ("--num_ps", "unrecognized arguments: --num_ps"),
        ("TF_CONFIG", "TF_CONFIG lists parameter servers, which this program cannot use"),
    ],
)
def test_what_a_removed_folder_added_is_refused(stripped, feature, phrase):
    assert phrase in stripped["refusals"][feature]
    assert feature not in stripped["public_names"]


@pytest.mark.slow
def test_after_init_keras_finds_every_class_of_ours(stripped):
    """It needs a process that has imported nothing else, and shares the deletion test's."""
    declared = {
        f"densedemo>{node.name}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ClassDef)
        if any("register_keras_serializable" in ast.unparse(d) for d in node.decorator_list)
    }
    assert "densedemo>SyncBatchNormalization" in declared
    assert declared <= set(stripped["registered_by_init"])
    np.testing.assert_allclose(stripped["loaded_model_gives"], stripped["saved_model_gives"], 1e-6)
