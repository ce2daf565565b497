"""Saving and restoring a model: the format, and the manager that decides when and what to keep."""
