"""Special builds of the kernels' source, which the tests keep in the kernel cache."""

from densedemo.files import staged
from densedemo.kernels import compilers
from densedemo.runtime.libraries import Library
from tests.support.processes import run


def cached_build(name, command):
    """Returns the output of a compiler, which runs only if it, its flags or the source have changed.

    A build in which the compiler prints anything fails, and is not kept.
    """
    command = list(map(str, command))
    facts = [run([command[0], "--version"]).stdout, *command]
    path = Library.of(f"test-{name}", compilers.SOURCES.rglob("*.*"), facts, list).path
    if not path.exists():
        with staged(path) as output:
            assert run([*command, "-o", output], timeout=400).stdout == ""
    return path
