"""Converters from raw logs to data files: any table, Criteo, MovieLens, DIN and logs of events."""
