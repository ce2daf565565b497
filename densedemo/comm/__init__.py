"""Collectives between the workers, one file a back end."""
