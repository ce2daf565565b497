"""The data file: its header, reading it, writing it and splitting it. See docs/data-format.md."""
