"""Benchmarks. They report ratios within one run; no test depends on a time."""
