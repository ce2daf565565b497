"""The names, arguments and flags that the released manual shows keep working.

`released_interface.json` lists them. Additions pass, and need no change to it. A default may change only
with an upgrade step in CHANGELOG.md. `keras_names` are the names by which stored `.keras` files find
our classes.
"""

import argparse
import importlib.util
import inspect
import json
import sys
from dataclasses import fields
from pathlib import Path
from unittest import mock

import pytest

import densedemo
from densedemo import cli
from densedemo.commands.plan import Plan
from densedemo.flags import Switch
from densedemo.planning.cluster import Cluster
from densedemo.runner.parser import add_arguments as add_runner_flags
from densedemo.runner.parser import configs
from tests.support import internals, processes

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def signature_of(function):
    """By parameter: its kind, and its default if it has one."""

    def default(value):
        return repr(value) if isinstance(value, str | int | float | tuple | None) else "an object"

    return {
        name: p.kind.name + ("" if p.default is p.empty else f" = {default(p.default)}")
        for name, p in inspect.signature(function).parameters.items()
    }


def describe_member(owner, name):
    if not hasattr(owner, name):
        return "missing"
    if not callable(member := getattr(owner, name)):
        return "attribute"
    ours = member.__module__.startswith("densedemo")  # Keras's signatures are its own affair
    return signature_of(member) if ours and not name.startswith("__") else "method"


def describe_library(folder):
    """Uses the public names alone, in a process of its own, as a user's program would."""
    cluster = densedemo.init(device="cpu", kernels="portable")
    import keras

    registered = sorted(n for n in keras.saving.get_custom_objects() if n.startswith("densedemo"))
    cli.main(["gen-data", "--iter_num=1", f"--filename={folder}/data.file"])
    table, optimizer = densedemo.Table("ids", 2), densedemo.Optimizer("sgd")
    with cluster.scope():
        keys, layer = keras.Input((1,), dtype="int64"), densedemo.Embedding(table, "sum")
        model = keras.Model(keys, keras.layers.Dense(1)(layer(keys)))
    reader = densedemo.Reader(f"{folder}/data.file")
    objects = {
        "init()": cluster,
        "restore()": densedemo.restore(densedemo.save(f"{folder}/saved", model, None), model, None),
        "AUC": densedemo.AUC(),
        "CheckpointCallback": densedemo.CheckpointCallback(f"{folder}/fit"),
        "Embedding": layer,
        "ModelSpec": densedemo.ModelSpec(1, 1),
        "Optimizer": optimizer,
        "Reader": reader,
        "Reader.schema": reader.schema,
        "StopSignals": densedemo.StopSignals(),
        "Table": table,
        "Trainer": densedemo.Trainer(model, optimizer, "mse"),
    }
    public = {name: getattr(densedemo, name) for name in densedemo.__all__}
    bases = (Exception, keras.layers.Layer, keras.optimizers.Optimizer, keras.callbacks.Callback)
    # These two take the arguments of their built-in bases, which have no signature.
    members = {
        name: signature_of(value)
        for name, value in public.items()
        if name not in ("DenseDemoError", "Report")
    }
    members["DenseDemoError"] = "exception"
    for path in RELEASED["members"]:
        owner, _, name = path.rpartition(".")
        if owner:
            members[path] = describe_member(objects[owner], name)
    return {
        "members": members,
        "subclasses": [
            f"{name}({base.__name__})"
            for name, value in public.items()
            for base in bases
            if inspect.isclass(value) and issubclass(value, base)
        ],
        "keras_names": registered,
    }


def parsers():
    """The runners' parser, and that of each subcommand by the words that lead to it."""
    found = {"runners": argparse.ArgumentParser()}
    add_runner_flags(found["runners"])

    def collect(parser, command):
        found[command] = parser
        for action in parser._actions:
            if action.nargs == argparse.PARSER:
                for name, subparser in action.choices.items():
                    collect(subparser, f"{command} {name}".strip())

    stop = mock.patch("argparse.ArgumentParser.parse_args", autospec=True, side_effect=SystemExit)
    with stop as parse_args, pytest.raises(SystemExit):
        cli.main([])
    collect(parse_args.call_args.args[0], "")
    return found


def flags_of(parser):
    """Positional arguments go by their number."""
    flags, positionals = {}, [a for a in parser._actions if not a.option_strings]
    # The defaults of these flags are applied only after a job's file has had its say.
    declared = {f.name: f.default for config in (*configs(), Plan, Cluster) for f in fields(config)}
    for action in parser._actions:
        default, is_switch = action.default, isinstance(action, Switch)
        if default == argparse.SUPPRESS:
            default = declared.get(action.dest, default)
        for name in action.option_strings or [f"argument {positionals.index(action) + 1}"]:
            flags[name] = {
                "nargs": 0 if is_switch else action.nargs,
                "default": default,
                "choices": None if is_switch else action.choices and list(action.choices),
                "required": action.required,
                "accumulates": isinstance(action, argparse._AppendAction),
            }
    return json.loads(json.dumps(flags))


def accepts_every_call(now, then):
    """Whether each call of the signature `then` still works, and means the same."""
    for position, (name, old) in enumerate(then.items()):
        kind, _, default = old.partition(" = ")
        if kind.startswith("VAR_"):
            if kind not in now.values():
                return False
            continue
        new_kind, _, new_default = now.get(name, "").partition(" = ")
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or default not in ("", new_default):
            return False
        if kind in POSITIONAL and list(now).index(name) != position:
            return False
    return all(" = " in now[name] or now[name].startswith("VAR_") for name in now.keys() - then)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    report = tmp_path_factory.mktemp("interface") / "now.json"
    processes.python(__file__, report)
    return json.loads(report.read_text())


@pytest.fixture(scope="module")
def flags_now():
    return {command: flags_of(parser) for command, parser in parsers().items()}


@pytest.mark.parametrize("name", RELEASED["members"])
def test_a_public_name_or_member_stays(library, name):
    now, then = library["members"].get(name), RELEASED["members"][name]
    if isinstance(now, dict) and isinstance(then, dict):
        assert accepts_every_call(now, then), f"it took {then}, and takes {now}"
    else:
        assert now == then or (then == "method" and isinstance(now, dict))


@pytest.mark.parametrize("kind", ["subclasses", "keras_names"])
def test_base_classes_and_the_names_in_keras_files_stay(library, kind):
    assert set(RELEASED[kind]) <= set(library[kind])


def test_a_model_function_finds_every_flag_with_its_default():
    flags = densedemo.ModelSpec(1, 1).flags
    released = RELEASED["model_flags"]
    assert {name: repr(getattr(flags, name)) for name in released} == released


@pytest.mark.parametrize("runner", ["run_tf", "run_sok_mirrored", "run_sok_mpi", "run_sok_horovod"])
def test_a_runner_stays(runner):
    assert importlib.util.find_spec(f"densedemo.{runner}")


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_flag_stays(flags_now, command):
    flags, released = flags_now[command], RELEASED["flags"][command]
    for name, then in released.items():
        now = flags[name]
        assert (now["default"], now["nargs"]) == (then.get("default"), then.get("nargs")), name
        assert now["accumulates"] == then.get("accumulates", False), name
        assert then.get("required") or not now["required"], name
        if now["choices"]:
            assert then.get("choices") and set(then["choices"]) <= set(now["choices"]), name
    assert not [name for name in flags.keys() - released if flags[name]["required"]]


def test_no_command_takes_abbreviations_that_a_new_flag_could_break(here, capsys):
    by_command = parsers()
    del by_command["runners"]  # That one is made by this file.
    assert "convert table" in by_command
    assert not [command for command, parser in by_command.items() if parser.allow_abbrev]
    with pytest.raises(SystemExit):
        cli.main(["gen-data", "--iter=1"])
    assert "unrecognized arguments: --iter=1" in capsys.readouterr().err
    with pytest.raises(densedemo.DenseDemoError, match="unrecognized arguments: --learning_r"):
        internals.parse(["--learning_r=1"])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe_library(Path(sys.argv[1]).parent)))
