"""Chooses the kernels that a test of training runs on in each tier."""

import pytest

from tests.support.tiers import case

# For a test with the `engine` fixture that other kernels only repeat, which the release tier does.
repeated_for_release = pytest.mark.parametrize(
    "engine", ["native", case("portable", release=True), case("cuda", release=True)], indirect=True
)
