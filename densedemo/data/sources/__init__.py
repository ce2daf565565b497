"""Where samples come from: logs in text, Parquet, ORC or TFRecord, and the generator of synthetic data.

`listing.py` finds a log's files, and `log.py` opens each as a `Source`, which yields `Chunk`s of rows. A
new kind of log subclasses `Source`, and gets a line in `Log.open`.
"""
