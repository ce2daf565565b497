"""docs/api.md, and the tool that writes it."""

import pytest

from tools import api_reference

SOURCE = '''
from dataclasses import KW_ONLY, dataclass

LIMIT = 300

class Base:
    def inherited(self, *shapes, **options) -> None:
        """From the base class."""

@dataclass
class Context(Base):
    """What init returns."""

    size: int
    _: KW_ONLY
    seed: int = 0

    def undocumented(self): ...

    def _private(self):
        """Hidden by its name."""

    def internal(self):
        """Hidden by the list."""

def init(backend: str, *, timeout: float = LIMIT) -> "Context":
    """Reads <prefix>*.file and `<prefix>*`.

    Args:
        backend, timeout: a meaning
            on two lines.

    Closing words.

    Example:
        context = init("mpi")

        if context.size:
            print(1)
    """

def bare(): ...
'''


@pytest.fixture
def root(tmp_path):
    """Like the real package, its names are known only from the stub."""
    (package := tmp_path / "densedemo").mkdir()
    (package / "startup.py").write_text(SOURCE)
    (package / "__init__.py").write_text("def __getattr__(name): ...")
    (package / "__init__.pyi").write_text(
        "from densedemo.startup import bare as bare, init as init"
    )
    return tmp_path


def test_the_page_is_up_to_date():
    page = api_reference.PAGE.read_text(encoding="utf-8")
    assert page == api_reference.render(), "run `python tools/api_reference.py`"


def test_a_function_has_its_signature_and_all_of_its_docstring(root):
    page = api_reference.render(root, ["init"])
    assert "densedemo.init(backend: str, *, timeout: float = 300) -> Context\n" in page
    assert "Reads \\<prefix>\\*.file and `<prefix>*`.\n" in page
    assert "- `backend`, `timeout`: a meaning on two lines.\n\nClosing words.\n" in page
    assert '```python\ncontext = init("mpi")\n\nif context.size:\n    print(1)\n```' in page


def test_a_returned_class_has_its_public_documented_methods(root, monkeypatch):
    monkeypatch.setitem(api_reference.INTERNAL, "Context", {"internal"})
    page = api_reference.render(root, ["init"])
    headings = [line for line in page.splitlines() if line.startswith("##")]
    assert headings == ["## `densedemo.init`", "## `Context`", "### `Context.inherited`"]
    assert "inherited(*shapes, **options) -> None\n" in page


def test_a_public_name_without_a_docstring_is_refused(root):
    with pytest.raises(SystemExit, match="bare is public, and needs a docstring"):
        api_reference.render(root, ["bare"])
