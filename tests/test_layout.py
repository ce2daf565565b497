"""What CONTRIBUTING.md asks of the package's shape, beside the layers that the lint step holds."""

import ast
from collections import Counter

import densedemo
from tests.support.processes import ROOT

PACKAGE = ROOT / "densedemo"
SOURCES = (".py", ".pyi", ".h", ".cc", ".cu", ".cuh")


def test_no_folder_has_more_than_15_source_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*") if path.suffix in SOURCES)
    assert PACKAGE / "embedding/kernels/csrc/cuda" in counts
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_only_the_public_api_looks_up_the_context():
    looking = {
        path
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Name) and node.id in ("current", "current_or_none")
        if "densedemo.embedding.context" in path.read_text()
    }
    public = {PACKAGE / f"{module.replace('.', '/')}.py" for module in densedemo._MODULES.values()}
    assert looking and looking <= public


def test_type_checkers_see_the_names_that_programs_get():
    imports = ast.parse((PACKAGE / "__init__.pyi").read_text()).body
    typed = {a.asname: i.module for i in imports if isinstance(i, ast.ImportFrom) for a in i.names}
    assert typed == {name: f"densedemo.{module}" for name, module in densedemo._MODULES.items()}
