"""Leaves to `make test-release` the tests that only repeat a case of Keras's on other kernels."""

import pytest

from tests.support.tiers import case

OTHER_KERNELS = ("portable", "cuda")
native_first = pytest.mark.parametrize(
    "engine", ["native", *(case(name, release=True) for name in OTHER_KERNELS)], indirect=True
)


def native_first_with(name, values):
    """Crosses the kernels with a parameter. `make test` keeps its first value on all of them."""
    cases = [case("native", value) for value in values]
    for kernels in OTHER_KERNELS:
        first, *rest = values
        cases.append(pytest.param(kernels, first, marks=pytest.mark.slow))
        cases += [case(kernels, value, release=True) for value in rest]
    return pytest.mark.parametrize(("engine", name), cases, indirect=["engine"])
