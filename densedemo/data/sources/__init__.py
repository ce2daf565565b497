"""Where samples come from: logs in text, Parquet or ORC, and the generator of synthetic data.

A new kind of log implements `source.Source`, and gets a branch in `source.open_source`.
"""
