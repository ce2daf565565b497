"""The one parser of all runners, which also refuses flags that do not go together."""

import argparse
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from itertools import permutations, product
from typing import Any, NoReturn

from densedemo import console, plugins
from densedemo.errors import DenseDemoError
from densedemo.files import local_path, locate
from densedemo.flags import add_flag, read_flags, title_of
from densedemo.kernels.rules import RULES
from densedemo.models import catalog
from densedemo.object_stores.paths import refuse_credentials
from densedemo.plugins import Runner
from densedemo.runner import job_file, resolved
from densedemo.runner.config import (
    PATH_FLAGS,
    CheckpointConfig,
    DataConfig,
    FilesConfig,
    RunConfig,
    SystemConfig,
    TrainConfig,
)
from densedemo.tiers import TIER_FLAGS

# Each flag, with the flags that cannot be given beside it.
_EXCLUDES = {
    "data_filename": "data_filename_prefix",
    "eval_filename": "eval_fraction",
    "epochs": "steps",
    "batch_size": "global_batch_size",
    "no_eval": "eval_every target_metric keep_best",
    "xla": "run_eagerly",
    "init_from": "initial_weights",
    "warm_start": "init_from initial_weights",
    "eval_where": "eval_fraction",
    "use_synthetic_data": "features where eval_where data_filename data_filename_prefix data_splited "
    "eval_filename eval_fraction shuffle",
}
_COMMON = "Flags that most runs need"
# --help lists these flags under these headings, and all others under that of their config.
_HEADINGS = {
    _COMMON: "data_filename features model global_batch_size epochs optimizer learning_rate "
    "eval_fraction eval_where output_dir checkpoint_dir resume",
    "Evaluation": "eval_filename eval_negatives no_eval eval_batch_size eval_every target_metric",
    "Tables": "embedding_vec_size vocabulary_size max_vocabulary_size_per_gpu placement "
    + " ".join((*TIER_FLAGS.values(), *catalog.TABLE_FLAGS.values())),
}
_USE_OWN_ENGINE = "use a run_sok_* runner on its own engine"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises, so that one worker reports the mistake and not all of them."""
        raise DenseDemoError(f"{message}. --help lists the flags.")


def _parts() -> tuple[type, ...]:
    """Returns the configs, in the order of `RunConfig`'s fields."""
    model = catalog.all_flags()
    return DataConfig, model, TrainConfig, SystemConfig, FilesConfig, CheckpointConfig


def _plugin_groups() -> list[type]:
    return [group for plugin in plugins.installed() for group in plugin.flag_groups]


def configs() -> list[type]:
    """Returns all dataclasses of the runners' flags."""
    return [*_parts(), *_plugin_groups()]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds all of the runners' flags, in groups. Those that most runs need come first."""
    add_group = functools.cache(parser.add_argument_group)
    add_group(_COMMON).add_argument(
        "--config",
        action=console.Once,
        metavar="TOML",
        help="a job's file, which has any of these flags by name; those given here override it",
    )
    headings = {name: title for title, names in _HEADINGS.items() for name in names.split()}
    for part in configs():
        add_group(title_of(part))
        for item in fields(part):
            add_flag(add_group(headings.get(item.name, title_of(part))), item)


def given_flags(args: argparse.Namespace, further: Sequence[type] = ()) -> dict[str, Any]:
    """Returns the flags of the command line and of its --config, which may have those of `further` too."""
    if args.config is None:
        return vars(args)
    return _overridden(job_file.read(args.config, [*configs(), *further]), vars(args))


def _overridden(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values with the given flags, which also replace those that cannot stand beside them."""
    values = dict(values)
    for name, others in (_EXCLUDES | {"bf16": "precision"}).items():
        for pair in product([name], others.split()):
            for flag, displaced in permutations(pair):
                if given.get(flag) or (flag == "steps" and given.get(flag) == 0):
                    values.pop(displaced, None)
    return values | dict(given)


def parse(runner: Runner, argv: Sequence[str] | None = None) -> RunConfig:
    """Returns the config that a command line gives this runner."""
    parser = _Parser(
        prog=f"python -m densedemo.{runner.name}",
        description="Train a recommendation model whose embedding tables are sharded over workers.",
        formatter_class=console.HelpFormatter,
        usage="%(prog)s [--config job.toml] [flags]",
        allow_abbrev=False,
    )
    add_arguments(parser)
    args = parser.parse_args(argv)
    config = from_flags(runner, given_flags(args))
    if args.config:
        resolved.check_not_replaced(args.config, config)
    return config


def from_flags(runner: Runner, values: Mapping[str, Any]) -> RunConfig:
    """Returns the checked config, with the defaults that depend on other flags filled in."""
    defaults = dict(catalog.defaults_for(values.get("model", catalog.DEFAULT_MODEL)))
    usual_optimizer = defaults.pop("optimizer", runner.default_optimizer)
    values = _overridden(defaults, values)
    parts: list[Any] = [read_flags(values, part) for part in _parts()]
    parts.append(tuple(read_flags(values, group) for group in _plugin_groups()))
    config = RunConfig(runner, *parts)
    as_given = argparse.Namespace(**config.flags())
    if not config.train.optimizer:
        optimizer = "adam" if config.stock else usual_optimizer
        train = replace(config.train, optimizer=optimizer)
        config = replace(config, train=train, names_optimizer=False)
    config = _with_deeprec_flags(config)
    _check_combinations(config)
    if config.stock:
        _check_for_stock_engine(config, config.stock)
    if config.system.placement == "auto":
        plugins.require("planning", "--placement=auto")
    for plugin in plugins.installed():
        plugin.check_flags(runner, as_given)
    return config


def _with_deeprec_flags(config: RunConfig) -> RunConfig:
    """Returns the config with DeepRec's --bf16 and its use of --save_steps put in our terms."""
    system, checkpoints = config.system, config.checkpoints
    if system.bf16:
        if system.precision not in ("auto", "bf16"):
            raise DenseDemoError(
                f"--bf16 contradicts --precision={system.precision}. Give one of them."
            )
        system = replace(system, precision="bf16")
    if checkpoints.save_steps and config.files.output_dir and not checkpoints.checkpoint_dir:
        folder = os.path.join(config.files.output_dir, "checkpoints")
        checkpoints = replace(checkpoints, checkpoint_dir=folder, resume=True)
    return replace(config, system=system, checkpoints=checkpoints)


def _check_combinations(config: RunConfig) -> None:
    """Refuses flags that exclude each other, and flags that lack another which they need."""
    flags = config.flags()
    for name, others in _EXCLUDES.items():
        for other in others.split():
            if flags[name] and flags[other]:
                raise DenseDemoError(
                    f"--{name} and --{other} exclude each other. Give one of them."
                )
    saving = [name for name in ("save_steps", "save_minutes", "keep_best", "resume") if flags[name]]
    if config.checkpoints.full_every > 1:
        saving.append("full_every")
    if saving and not config.checkpoints.checkpoint_dir:
        raise DenseDemoError(
            f"--{saving[0]} needs a folder for checkpoints. Give --checkpoint_dir."
        )
    for value in flags.values():  # All of them go into run.json and into checkpoints.
        refuse_credentials(str(value))
    for name in filter(flags.get, PATH_FLAGS):
        locate(flags[name])  # It refuses a URL of an unknown kind.
    if config.files.output_dir:
        local_path(config.files.output_dir)
    if config.data.data_splited and len(config.data.data_filename or ()) > 1:
        raise DenseDemoError(
            "with --data_splited=1, --data_filename is one prefix, such as ./data_."
        )
    if config.train.decay_steps and config.train.lr_schedule == "constant":
        raise DenseDemoError("--decay_steps needs a --lr_schedule that decays. Choose one.")
    if config.system.transport in ("mpi", "nccl") and config.runner.name != "run_sok_mpi":
        raise DenseDemoError("--transport is for run_sok_mpi. Leave it out.")


def _check_for_stock_engine(config: RunConfig, stock: str) -> None:
    """Refuses what only the sharded engine can do. `stock` is what asked for another one."""
    plugins.require("baselines", stock)
    system, train, model = config.system, config.train, config.model
    if system.engine == "nvidia" and config.runner.backend != "horovod":
        raise DenseDemoError(
            "NVIDIA's SOK 2 talks through Horovod alone; it dropped tf.distribute. Use "
            "`horovodrun ... python -m densedemo.run_sok_horovod --engine nvidia`."
        )
    if system.engine == "nvidia" and system.tf:
        raise DenseDemoError("--engine=nvidia and --tf each choose an engine. Give one of them.")
    if system.engine == "nvidia" and system.table_device == "cpu":
        raise DenseDemoError(
            "--engine=nvidia keeps its tables on the GPUs. Leave out --table_device."
        )
    if system.table_device == "disk" or system.table_cache_mb or system.table_dir:
        raise DenseDemoError(f"{stock} has no caches. To keep rows behind one, {_USE_OWN_ENGINE}.")
    keras_rules = [name for name, rule in RULES.items() if rule.in_keras]
    if train.optimizer not in keras_rules:
        raise DenseDemoError(
            f"{stock} uses stock Keras optimizers, which have no {train.optimizer}. "
            f"Choose from {', '.join(keras_rules)}, or {_USE_OWN_ENGINE}."
        )
    if train.weight_decay:
        raise DenseDemoError(
            f"{stock} would decay every row, and not those of the step. Leave out --weight_decay, or "
            f"{_USE_OWN_ENGINE}."
        )
    if system.kernels in ("native", "cuda"):
        raise DenseDemoError(
            f"{stock} steps rows with stock TensorFlow ops only. Leave out --kernels={system.kernels}."
        )
    if system.placement not in (None, "rows"):
        raise DenseDemoError(
            f"{stock} places every table by rows. Leave out --placement, or {_USE_OWN_ENGINE}."
        )
    grows = model.max_vocabulary_size_per_gpu and not model.vocabulary_size
    if grows and config.settings().engine != "nvidia":  # NVIDIA's makes a fixed table of the cap.
        raise DenseDemoError(
            f"{stock} has no growing table. Leave out --max_vocabulary_size_per_gpu, or give "
            "--vocabulary_size."
        )
