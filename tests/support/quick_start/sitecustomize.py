"""Nearly halves what it costs a test's child process to load TensorFlow and to exit.

Keras imports these packages wherever they are installed, and does without them elsewhere. The
garbage collector would search TensorFlow's modules again and again, while they load and at the exit.
Afterwards it runs less often, because tracing a graph makes many small objects.
Where a test asks for it, the program is forked instead; see ../fork_server.py.
"""

import gc
import os
import sys
from importlib.machinery import PathFinder

OPTIONAL = ("matplotlib", "pandas", "scipy", "sklearn")


class QuickImport:
    def find_spec(self, name, path=None, target=None):
        if name not in ("keras", "tensorflow") or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_quickly(module):
            sys.meta_path.remove(self)
            hidden = [package for package in OPTIONAL if package not in sys.modules]
            sys.modules.update(dict.fromkeys(hidden))
            gc.disable()
            try:
                execute(module)
            finally:
                gc.freeze()
                gc.set_threshold(50_000)
                gc.enable()
                for package in hidden:
                    del sys.modules[package]

        spec.loader.exec_module = execute_quickly
        return spec


def is_module_or_script():
    return len(sys.orig_argv) > 1 and (sys.orig_argv[1] == "-m" or sys.orig_argv[1][0] != "-")


if (servers := os.environ.get("DENSEDEMO_TEST_FORK_SERVERS")) and is_module_or_script():
    import fork_client

    fork_client.hand_over(servers.split(os.pathsep))
sys.meta_path.insert(0, QuickImport())
