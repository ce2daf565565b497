"""What a runner asks about how its job is laid out."""

from collections.abc import Callable, Mapping, Sequence

from densedemo.comm.base import Communicator
from densedemo.embedding.engine import Engine
from densedemo.embedding.table import Table


class Topology:
    """A job whose workers hold the rows, and take each step together.

    A plug-in whose driver has other processes take the steps gives its runner a subclass.

    Attributes:
        row_owner: what messages call a holder of rows.
        works_between_steps: whether training goes on while the loop is busy with other things.
    """

    row_owner = "worker"
    works_between_steps = False

    def workers(self, comm: Communicator) -> int:
        return comm.size

    def place_tables(self, engine: Engine, tables: Sequence[Table]) -> bool:
        """Returns whether it has placed the tables itself."""
        return False

    def pause_after(self, is_due: Callable[[int], bool]) -> None:
        """Takes the test of whether the loop will save or evaluate after so many of its steps."""

    def drain(self) -> list[float]:
        """Lets the batches in flight finish, and returns the losses that the loop has not yet had."""
        return []

    def new_figures(self) -> Mapping[str, object]:
        """Returns further fields for a line of metrics.jsonl, on the steps since the last call."""
        return {}

    def describe(self) -> Mapping[str, object]:
        """Returns further fields for run.json."""
        return {}

    def summary(self) -> list[str]:
        """Returns further lines to print at the end."""
        return []
