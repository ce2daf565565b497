"""Where samples come from: logs in text, Parquet or ORC, and the generator of synthetic data.

A new kind of log subclasses `source.Source`, and gets a branch in `opening.open_source`.
"""
