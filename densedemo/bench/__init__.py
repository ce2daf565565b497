"""Benchmarks: a suite lists cases and their targets, `run.py` runs them, and `report/` shows the results.

A case is a runner, one of our own `programs/`, or a program of the `peers/` that we compare with.
"""
