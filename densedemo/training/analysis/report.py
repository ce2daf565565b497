"""The result of an analysis, and the files that it is written to."""

from typing import Any

import msgspec

from densedemo import files
from densedemo.embedding.context import current
from densedemo.errors import DenseDemoError
from densedemo.training.analysis import tables
from densedemo.training.analysis.requirements import Requirement

# A file that begins otherwise is not ours to replace.
_BEGINNINGS = {
    ".json": rb'\{\s*"overall": \{\s*"samples": ',
    ".html": rb'<!doctype html>\n<html lang="en" data-made-by="densedemo evaluate">',
}


class Report(dict[str, Any]):
    """What `Trainer.evaluate` finds with `slice_by`, `against` or `importance`. `print` shows it as tables.

    It is a dict in [the shape of the JSON report](evaluation.md#the-json-report), with NaN for null.

    Example:
        report = trainer.evaluate(data, slice_by=["unseen:slot_0"])
        print(report["slices"]["unseen:slot_0"]["seen"]["auc"], report.require("auc>=0.6"))
        report.write("report.html")
    """

    def require(self, *requirements: str) -> bool:
        """Returns whether all these [requirements](evaluation.md#gates) are met, and adds their verdicts."""
        if not all(isinstance(text, str) for text in requirements):
            raise DenseDemoError(
                'give each requirement as text, as in require("auc>0.7", "ne<0.9").'
            )
        parsed = [Requirement.parse(text, "against" in self) for text in requirements]
        verdicts = [verdict for requirement in parsed for verdict in requirement.verdicts(self)]
        if verdicts:
            self["requirements"] = [*self.get("requirements", ()), *verdicts]
        return all(verdict["met"] for verdict in verdicts)

    def write(self, path: files.Name) -> None:
        """Writes it as JSON or as one HTML file, by the name's ending. Every process calls it."""

        def write_once() -> None:
            if check_output(path) == ".json":
                content = msgspec.json.format(msgspec.json.encode(dict(self))) + b"\n"
            else:
                # It imports matplotlib, which takes a while.
                from densedemo.training.analysis import page

                content = page.render(self).encode(errors="backslashreplace")
            with files.staged(path) as temporary:
                temporary.write_bytes(content)

        current().comm.on_first(write_once)

    def __str__(self) -> str:
        return tables.as_text(self)


def check_output(path: files.Name) -> str:
    """Returns the ending of a report's file, once it is known that the file can be written."""
    suffix = files.locate(path).suffix.lower()
    if suffix not in _BEGINNINGS:
        raise DenseDemoError(f"a report is JSON or HTML, so {path} must end in .json or .html.")
    files.check_replaceable(path, "a report of densedemo", files.starts_like(_BEGINNINGS[suffix]))
    files.check_writable(path)
    return suffix
