"""Metrics over the samples of all workers. They are exact, so the worker count does not matter."""
