"""Collectives between the workers. `base.py` is the interface, and each back end is one file."""
