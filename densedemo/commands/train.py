"""The entry point of the runners. It parses the flags, joins the job, and trains."""

from collections.abc import Sequence

from densedemo.runner import program
from densedemo.runner.config import RUNNERS
from densedemo.runner.parser import parse
from densedemo.runtime import exits


def main(runner: str, argv: Sequence[str] | None = None) -> None:
    """Runs the runner of this name. An error or a signal ends the whole job, with its exit status."""
    with exits.ending_the_job():
        program.train(*program.join(parse(RUNNERS[runner], argv)))
