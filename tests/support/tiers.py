"""Deals the cases of a matrix between `make test` and `make test-release`."""

import pytest


def case(*values, release=False, **options):
    """A set of a test's parameters. `make test` runs a check on only some runners, kernels and sizes."""
    return pytest.param(*values, marks=[pytest.mark.release] if release else [], **options)


# For a test with the `engine` fixture whose subject lies above the kernels.
on_native_kernels = pytest.mark.parametrize("engine", ["native"], indirect=True)
