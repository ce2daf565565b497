"""docs/flags.md, and the tool that writes it."""

import re

from densedemo import cli
from tests.support import internals
from tools import flag_reference


def test_the_page_is_up_to_date():
    page = flag_reference.PAGE.read_text(encoding="utf-8")
    assert page == flag_reference.render(), "run `python tools/flag_reference.py`"


def test_the_page_has_every_command_and_each_runner_flag_once():
    page = flag_reference.render()
    for command in (*cli.COMMANDS, "convert table"):
        assert f"\n## `densedemo {command}`\n" in page
    of_runners = page[: page.index("\n## `densedemo ")]
    listed = re.findall(r"^\| `--(\w+).* \| \S.* \|$", of_runners, re.MULTILINE)
    assert sorted(listed) == sorted(["config", *internals.parse([]).flags()])
    assert page.count("| `--lr_schedule") == 1  # `plan` refers to the runners' flags.


def test_a_row_has_the_spellings_the_values_and_the_default():
    page = flag_reference.render()
    assert "| `--affinity`, `--dgx_a100` | pin each worker" in page
    assert "| `--table_device {auto,cpu,disk}` |" in page
    assert "| `--forecast [PLOT.svg]` |" in page
    assert "| `--keep_checkpoints K` | keep the K newest checkpoints (default: 3) |" in page
    assert "| `--admit_after [TABLE=]N\\|none ...` |" in page
