"""Finds the built-in models and their flags, and the function that `--model` names.

A module of this package is a model if it has a function `build(spec)`. It may also have a `Config`
with flags of its own, a `NAME` other than the file's, a `SYNTHETIC_DATA`, and `DEFAULTS` for the runners'
flags. One that cannot express every combination of labels has a `check_labels(labels, chunks, name)`, which
refuses such data.
"""

import argparse
import functools
import importlib
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, make_dataclass
from fnmatch import fnmatchcase
from types import ModuleType
from typing import TYPE_CHECKING, Any

from densedemo import limits, models
from densedemo.console import not_negative, positive_int, positive_ints, up_to
from densedemo.embedding.table import DTYPE_ALIASES, EVICTIONS, INITIALIZERS
from densedemo.errors import DenseDemoError
from densedemo.flags import flag
from densedemo.kernels.rules import ALIASES, RULES

if TYPE_CHECKING:
    from keras import Model as Model
else:
    Model = object  # It annotates `build`, in files that may not load Keras yet.

DEFAULT_MODEL = "densedemo"
TableValues = Sequence[tuple[str, Any]] | None


def layers_flag(default: tuple[int, ...] | None, help: str) -> Any:
    """Returns a flag that gives the units of each layer, such as `512,256`."""

    def layer_sizes(text: str) -> tuple[int, ...]:
        sizes: tuple[int, ...] = up_to(limits.UNITS, positive_ints)(text)
        up_to(limits.LAYERS)(str(len(sizes)))
        return sizes

    return flag(default, help, layer_sizes)


def names(text: str) -> tuple[str, ...]:
    """Parses a flag that lists features, such as `video_id,tags`."""
    return tuple(name.strip() for name in text.split(",") if name.strip())


def names_table(pattern: str, table: str) -> bool:
    """Returns whether the TABLE of a `TABLE=VALUE` flag, which may have wildcards, means this table."""
    return pattern == table or fnmatchcase(table, pattern)


def _by_table(help: str, parse: Callable[[str], object], form: str) -> TableValues:
    """Returns a flag that takes `TABLE=VALUE`, with wildcards, or one value for all tables."""

    def setting(text: str) -> tuple[str, object]:
        pattern, _, value = text.rpartition("=")
        return pattern or "*", parse(value)

    return flag(None, help, setting, nargs="+", action="extend", metavar=f"[TABLE=]{form}")


def _table_limit(help: str, unit: str) -> TableValues:
    """Returns a flag like those of `_by_table`, which takes a count or `none`."""
    return _by_table(
        f"{help}; none lifts a limit that was taken over from a checkpoint",
        _or_none(positive_int),
        f"{unit}|none",
    )


def _or_none(parse: Callable[[str], object]) -> Callable[[str], object]:
    return lambda text: None if text == "none" else parse(text)


def _one_of(*known: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in known:
            raise argparse.ArgumentTypeError(f"must be one of {', '.join(known)}, not {text!r}")
        return text

    return parse


def _initializer(text: str) -> str:
    kind, colon, scale = text.partition(":")
    if kind not in INITIALIZERS and text != "zeros":
        raise argparse.ArgumentTypeError(f"must be uniform, normal or zeros, not {text!r}")
    return f"{kind}:{not_negative(scale)}" if colon else kind


@dataclass(frozen=True)
class ModelConfig:
    """The flags of every model. A model's `Config` adds its own."""

    model: str = DEFAULT_MODEL
    embedding_vec_size: int | None = flag(
        None,
        "the number of floats in each embedding vector (default: the model's own)",
        up_to(limits.WIDTH),
    )
    vocabulary_size: int | None = flag(
        None,
        "make each table a fixed one with this many rows, one for each key of a range "
        "(default: tables are fixed if the data states its range of keys, and else grow)",
        positive_int,
    )
    max_vocabulary_size_per_gpu: int | None = flag(
        None,
        "make each table a growing one, in which any int64 is a key; it is an error if a "
        "worker then needs more than this many rows",
        positive_int,
    )
    table_optimizer: TableValues = _by_table(
        "the rule that steps a table, in place of --optimizer. Like every flag that takes "
        "[TABLE=], it is for all tables unless you name one; the name may have wildcards, "
        "as in 'wide_*=ftrl'",
        _one_of(*RULES, *ALIASES),
        "RULE",
    )
    table_learning_rate: TableValues = _by_table(
        "a table's learning rate, in place of --embedding_learning_rate or --learning_rate",
        not_negative,
        "RATE",
    )
    table_initializer: TableValues = _by_table(
        "how a table's initial values are drawn: uniform, normal or zeros. A number after a "
        "colon, as in normal:0.01, is uniform's bound or normal's standard deviation",
        _initializer,
        "KIND",
    )
    table_l2: TableValues = _by_table(
        "an L2 penalty: each row that a step moves adds X times the sum of its squares to "
        "what is minimised",
        not_negative,
        "X",
    )
    table_l1: TableValues = _by_table(
        "an L1 penalty: each row that a step moves adds X times the sum of its absolute "
        "values to what is minimised; the table's rule must be ftrl",
        not_negative,
        "X",
    )
    table_weight_decay: TableValues = _by_table(
        "the weight decay of a table's rows, in place of --weight_decay", not_negative, "X"
    )
    table_dtype: TableValues = _by_table(
        "the type in which a table stores its values: fp32, fp16 or bf16. Optimizer state "
        "stays in fp32 (default: fp32)",
        _one_of(*DTYPE_ALIASES),
        "TYPE",
    )
    admit_after: TableValues = _table_limit(
        "give a key its row only once N steps have looked it up", "N"
    )
    expire_after: TableValues = _table_limit(
        "remove a key's row once no step has looked it up for more than so many steps", "STEPS"
    )
    table_capacity: TableValues = _table_limit(
        "every --cut_every steps, evict rows until the table has at most this many on all "
        "workers together",
        "ROWS",
    )
    evict: TableValues = _by_table(
        "which rows --table_capacity evicts first: lru for the least recently used, or lfu "
        "for the least often used (default: lru)",
        _or_none(_one_of(*EVICTIONS)),
        "ORDER",
    )
    cut_every: TableValues = _by_table(
        "how many steps pass between two cuts of a table to its --table_capacity and "
        "--max_waiting (default: one for each 16,384 rows of capacity, and at least 10)",
        _or_none(positive_int),
        "STEPS",
    )
    max_waiting: TableValues = _by_table(
        "under --admit_after, how many keys that still wait for a row are remembered; those "
        "seen longest ago are forgotten first (default: --table_capacity, or 4,194,304)",
        _or_none(positive_int),
        "KEYS",
    )

    def table_options(self, table: str) -> dict[str, Any]:
        """Returns the arguments of `Table` that the flags give this table. The last value wins."""
        options = {
            option: value
            for option, name in TABLE_FLAGS.items()
            for pattern, value in getattr(self, name) or ()
            if names_table(pattern, table)
        }
        if "initializer" in options:
            options["initializer"], _, scale = options["initializer"].partition(":")
            options |= {"init_scale": float(scale)} if scale else {}
        return options


# The flag for each argument of `Table`. A prefix tells some from the flags of the dense weights.
TABLE_FLAGS = {
    f.name.removeprefix("table_"): f.name for f in fields(ModelConfig) if f.type is TableValues
}


@dataclass(frozen=True)
class SyntheticData:
    """The shape of the samples that `--use_synthetic_data` gives a model.

    Attributes:
        table_per_slot: each slot has `--vocabulary_size` keys. Otherwise the slots divide them.
        history: if above 0, the samples are DIN's instead, with histories of up to so many items.
        sequences: if above 0, the samples are users' sequences instead, of which so many items are read.
    """

    slots: int = 10
    nnz: int = 2
    floats: int = 0
    table_per_slot: bool = False
    history: int = 0
    sequences: int = 0


LIKE_CRITEO = SyntheticData(slots=26, nnz=1, floats=13, table_per_slot=True)


@functools.cache
def built_in() -> dict[str, ModuleType]:
    """Returns the module of each built-in model, by the name that `--model` takes."""
    files = [info.name for info in pkgutil.iter_modules(models.__path__)]
    modules = {name: importlib.import_module(f"{models.__name__}.{name}") for name in files}
    return {getattr(m, "NAME", name): m for name, m in modules.items() if hasattr(m, "build")}


@functools.cache
def all_flags() -> type[ModelConfig]:
    """Returns one config class with the flags of every built-in model, as `ModelSpec.flags` has them."""
    configs = dict.fromkeys(
        module.Config for module in built_in().values() if hasattr(module, "Config")
    )
    declared: dict[str, object] = {}
    for item in (item for config in (ModelConfig, *configs) for item in fields(config)):
        if declared.setdefault(item.name, item) is not item:
            owners = [config.__module__ for config in configs if hasattr(config, item.name)]
            raise TypeError(
                f"two models declare --{item.name}: {', '.join(owners)}. Rename one flag, or give "
                "their Configs a common base."
            )
    model = flag(
        DEFAULT_MODEL,
        f"the model to train: {', '.join(built_in())}, or package.module:function for a function "
        "of your own that builds one",
    )
    leaves = [c for c in configs if not any(c in other.__mro__[1:] for other in configs)]
    bases = tuple(reversed(leaves))
    title = {"__doc__": "Model."}  # the heading of these flags in --help
    return make_dataclass(
        "Flags", [("model", str, model)], bases=bases, namespace=title, frozen=True
    )


def synthetic_data_for(name: str) -> SyntheticData:
    return getattr(built_in().get(name), "SYNTHETIC_DATA", SyntheticData())


def defaults_for(name: str) -> Mapping[str, Any]:
    return getattr(built_in().get(name), "DEFAULTS", {})


def label_check_for(name: str) -> Callable[..., None] | None:
    return getattr(built_in().get(name), "check_labels", None)


def find_model(name: str) -> Callable[..., object]:
    """Returns the function that builds a built-in model, or imports the one that `module:function` names."""
    if name in built_in():
        return built_in()[name].build
    module_name, _, function_name = name.partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), function_name)):
        raise DenseDemoError(
            f"unknown --model {name!r}. Choose {', '.join(built_in())}, or package.module:function."
        )
    if module_name not in sys.modules and not importlib.util.find_spec(module_name.split(".")[0]):
        sys.path.append(os.getcwd())  # `python -m` looks here, the `densedemo` command does not
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise DenseDemoError(
            f"--model {name} cannot be imported: {error}. Install it, run from its folder, or add "
            "its folder to PYTHONPATH."
        ) from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise DenseDemoError(f"{module_name} has no function {function_name!r}. Check --model.")
    return function
