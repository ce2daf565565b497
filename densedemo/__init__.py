"""Recommendation models whose embedding tables are sharded over many workers."""

__version__ = "0.1.0"
