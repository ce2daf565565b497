"""Progress bars, on a real terminal of no size such as mpiexec gives its ranks."""

import os
import pty
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from densedemo import console
from tests.support.data import TINY


@pytest.fixture
def on_terminal(monkeypatch):
    """Returns a block in which a stream is a terminal. Its value gets what was written, at the end."""

    def read_all(descriptor):
        data = b""
        with open(descriptor, "rb", buffering=0) as file, suppress(OSError):  # It has been closed.
            while piece := file.read(4096):
                data += piece
        return re.sub(r"\x1b\[[\d;]*m", "", data.decode())  # Colours are left out.

    @contextmanager
    def block(stream):
        reading_end, writing_end = pty.openpty()
        with (
            ThreadPoolExecutor(1) as thread,
            open(writing_end, "w", encoding="utf-8") as terminal,
            monkeypatch.context() as patch,
        ):
            patch.setattr(sys, stream, terminal)
            yield thread.submit(read_all, reading_end)

    return block


def screen(written):
    """Returns the lines that stay on the screen."""
    lines = []
    for row in written.split("\r\n"):
        line = ""
        for overwriting in row.split("\r"):
            line = overwriting + line[len(overwriting) :]
        lines.append(line.rstrip())
    return lines


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_bar_makes_room_for_messages_and_leaves_nothing(on_terminal, monkeypatch, term):
    monkeypatch.setenv("TERM", term)
    with on_terminal("stderr") as written, console.progress(4000, " samples", "[a].file") as bar:
        bar.update(1000)
        console.warn("halfway")
    assert re.search(r"\[a\]\.file +25% .* 1k/4k, \S+ samples/s", written.result())
    assert "\x1b" not in written.result()  # In particular, the cursor is never hidden.
    assert screen(written.result()) == ["[WARNING]: halfway", ""]


def test_elsewhere_a_bar_only_counts(capsys):
    with console.progress(None, "B", "data.file") as bar:
        bar.update(3)
        bar.update()
    assert (bar.n, *capsys.readouterr()) == (4, "", "")


def test_a_terminal_that_hangs_up_does_not_end_the_work():
    reading_end, writing_end = pty.openpty()
    terminal = open(writing_end, "w", encoding="utf-8")  # noqa: SIM115
    with console.bar(terminal, True, total=2, unit="step") as bar:
        os.close(reading_end)
        bar.update(2)
    assert bar.n == 2
    with suppress(OSError):
        terminal.close()


def test_a_runner_shows_a_bar_with_its_loss_in_place_of_a_line_a_step(on_terminal, train, here):
    with on_terminal("stdout") as written:
        loss = train(*TINY)["losses"][-1]
    (bar,) = (line for line in screen(written.result()) if not line.startswith("[INFO]") and line)
    assert re.search(rf"100% .* 3/3, \S+step/s loss={loss:.4f}$", bar)
    assert "Iteration" not in written.result()
