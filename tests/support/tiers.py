"""Deals the cases of a matrix between `make test` and `make test-release`."""

import pytest


def case(*values, release=False, **options):
    """A set of a test's parameters. `make test` keeps each value of each dimension at least once."""
    return pytest.param(*values, marks=[pytest.mark.release] if release else [], **options)


# For a test with the `engine` fixture whose subject lies above the kernels.
on_native_kernels = pytest.mark.parametrize("engine", ["native"], indirect=True)
