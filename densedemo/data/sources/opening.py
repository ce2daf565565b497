"""Opens a log as the kind of source that it calls for."""

import os

from densedemo.data.sources.columnar import ColumnarSource, columnar_format
from densedemo.data.sources.layout import Hints
from densedemo.data.sources.source import Source
from densedemo.data.sources.text import TextSource
from densedemo.errors import DenseDemoError


def open_source(path: str, hints: Hints, encoding: str | None) -> Source:
    """Opens a log, whose format is told from its content and not from its name."""
    if not os.path.exists(path):
        raise DenseDemoError(f"{path} does not exist. Check the name.")
    if not os.path.isfile(path):
        raise DenseDemoError(f"{path} is a folder or a pipe. Name the files themselves, or a glob.")
    columnar = columnar_format(path)
    source = ColumnarSource(path, columnar) if columnar else TextSource(path, hints, encoding)
    if not source.width or not (source.header or source.first_cells(0)):
        raise DenseDemoError(f"{path} is empty: it has no rows. Check the name, or copy it again.")
    return source
