"""Everything about samples before they are tensors. Nothing here imports TensorFlow.

The modules of this folder are the feature schema: `features.py` has its parts and the rules that turn
values into keys, `schema.py` the whole, and `compatibility.py` says which schemas go together. Then:

- `format/` reads and writes data files.
- `sources/` reads raw logs as columns of text, and generates synthetic samples.
- `converters/` turns logs into data files.
- `batches/` cuts data files into each process's slices of the global batches.
"""
