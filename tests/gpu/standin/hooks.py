"""The three things that differ in densedemo on the stand-in. Each is applied as its module is imported."""

import os
import sys
from importlib.machinery import PathFinder


def mark(text):
    """Writes a mark into this process's log. Off the stand-in it does nothing."""
    if "STANDIN_FOLDER" in os.environ:
        import ctypes

        ctypes.CDLL("libstandin.so").standin_mark(text.encode())


def _mark_steps(watchdog):
    at_step = watchdog.at_step

    def mark_and_note(step):
        mark(f"step {step}")
        at_step(step)

    watchdog.at_step = mark_and_note


def _share_host_libraries(libraries):
    """What g++ builds is the same with and without the stand-in, so it stays in the usual cache."""
    library_of = libraries.Library.of

    def in_its_cache(name, *arguments, **options):
        library = library_of(name, *arguments, **options)
        if name not in ("native", "ops-cpu", "ops-gpu", "nccl"):
            return library
        folder = libraries.Path(os.environ["STANDIN_USUAL_KERNELS"])
        return libraries.Library(folder / library.path.name, library.command)

    libraries.Library.of = in_its_cache


def _spare_self_check(self_check):
    """It translates nearly every kernel that we have, which is slow."""
    if os.environ["STANDIN_SELF_CHECK"]:
        self_check._SECONDS = 1800
    else:
        self_check.require = lambda *_: None


_HOOKS = {
    "densedemo.runtime.watchdog": _mark_steps,
    "densedemo.runtime.libraries": _share_host_libraries,
    "densedemo.kernels.self_check": _spare_self_check,
}


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name not in _HOOKS or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            _HOOKS[name](module)

        spec.loader.exec_module = execute_and_hook
        return spec


def install():
    sys.meta_path.insert(0, _AfterImport())
