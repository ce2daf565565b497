"""What each feature of some data looks like, and how that differs from what a model was trained on.

`values` reads a data file's samples, and `logs` a log's columns. `tally` sums either up. `reference` is
what a checkpoint keeps of its training data, and `drift` compares a tally with that.
"""
