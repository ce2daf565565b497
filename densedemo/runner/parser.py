"""The one parser of all five runners, which also refuses flags that do not go together."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from densedemo import console
from densedemo.errors import DenseDemoError
from densedemo.files import local_path
from densedemo.flags import add_flags, read_flags
from densedemo.kernels.rules import RULES
from densedemo.models import catalog
from densedemo.runner.config import (
    CheckpointConfig,
    DataConfig,
    FilesConfig,
    RunConfig,
    Runner,
    ServerConfig,
    SystemConfig,
    TrainConfig,
)
from densedemo.runtime.launch import Launch


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Raises, so that one worker reports the mistake and not all of them."""
        raise DenseDemoError(f"{message}. --help lists the flags.")


def _parts() -> tuple[type, ...]:
    """In the order of RunConfig's fields."""
    return (
        DataConfig,
        catalog.all_flags(),
        TrainConfig,
        SystemConfig,
        FilesConfig,
        CheckpointConfig,
        ServerConfig,
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for part in _parts():
        add_flags(parser, part)


def parse(runner: Runner, argv: Sequence[str] | None = None) -> RunConfig:
    parser = _Parser(
        prog=f"python -m densedemo.{runner.name}",
        description="Train a recommendation model whose embedding tables are sharded over workers.",
        formatter_class=console.HelpFormatter,
        usage="%(prog)s [flags]",
        allow_abbrev=False,
    )
    add_arguments(parser)
    return from_arguments(runner, parser.parse_args(argv))


def from_arguments(runner: Runner, args: argparse.Namespace) -> RunConfig:
    config = RunConfig(runner, *(read_flags(args, part) for part in _parts()))
    config = replace(config, names_optimizer=bool(config.train.optimizer))
    optimizer = config.train.optimizer or ("adam" if config.stock else runner.default_optimizer)
    config = replace(config, train=replace(config.train, optimizer=optimizer))
    config = _with_deeprecs_flags(config)
    _refuse_contradictions(config)
    _refuse_for_servers(config)
    return config


def _with_deeprecs_flags(config: RunConfig) -> RunConfig:
    system, saving, folder = config.system, config.checkpoints, config.files.output_dir
    if system.bf16 and system.precision not in ("auto", "bf16"):
        raise DenseDemoError(
            f"--bf16 contradicts --precision={system.precision}. Give one of them."
        )
    if saving.save_steps and folder and not saving.checkpoint_dir:
        saving = replace(saving, checkpoint_dir=os.path.join(folder, "checkpoints"), resume=True)
    return replace(
        config,
        system=replace(system, precision="bf16") if system.bf16 else system,
        checkpoints=saving,
    )


def _refuse_for_servers(config: RunConfig) -> None:
    servers, flags = config.servers, config.flags()
    for name in ("num_ps", "num_workers", "max_staleness"):
        if flags[name] is not None and config.runner.backend != "ps":
            raise DenseDemoError(f"--{name} is for run_ps. Leave it out.")
    if servers.asynchronous and config.runner.backend != "ps":
        raise DenseDemoError("--async is for run_ps. Leave it out.")
    if servers.asynchronous and servers.sync:
        raise DenseDemoError("--sync and --async exclude each other. Give one of them.")
    if config.runner.backend != "ps":
        return
    has_pod = "TF_CONFIG" in os.environ and Launch.detect().pod
    if not (has_pod or servers.num_ps):
        if servers.num_workers:
            raise DenseDemoError("--num_workers needs servers for them. Give --num_ps.")
        return
    lacking = {
        "--profile": config.system.profile,
        "--run_eagerly": config.system.run_eagerly,
        "--num_devices": config.system.num_devices,
        "--accumulation_steps": config.train.accumulation_steps > 1,
        "--precision=fp16": config.system.precision == "fp16",
        f"--placement={config.system.placement}": config.system.placement in ("auto", "replicated"),
        f"--kernels={config.system.kernels}": config.system.kernels not in ("auto", "native"),
        "--device=gpu": config.system.device == "gpu",
    }
    if config.system.tf:
        names = ("max_staleness", "global_clipnorm")
        lacking |= {
            f"--{name} with --tf": flags[name] is not None and flags[name] is not False
            for name in names
        }
    for what in (what for what, is_given in lacking.items() if is_given):
        raise DenseDemoError(
            f"parameter servers do not take {what}. Leave it out, or use a run_sok_* runner."
        )


def _refuse_contradictions(config: RunConfig) -> None:
    runner, flags = config.runner, config.flags()
    rivals = [
        ("data_filename", "data_filename_prefix"),
        ("eval_filename", "eval_fraction"),
        ("epochs", "steps"),
        ("batch_size", "global_batch_size"),
        ("sync", "max_staleness"),
        *(("no_eval", name) for name in ("eval_every", "target_metric", "keep_best")),
        ("xla", "run_eagerly"),
        ("init_from", "initial_weights"),
        *(("warm_start", name) for name in ("init_from", "initial_weights")),
        ("eval_where", "eval_fraction"),
        *(("use_synthetic_data", name) for name in ("features", "where", "eval_where")),
        *(
            ("use_synthetic_data", name)
            for name in ("data_filename", "data_filename_prefix", "data_splited")
        ),
        *(("use_synthetic_data", name) for name in ("eval_filename", "eval_fraction", "shuffle")),
    ]
    for first, second in rivals:
        if flags[first] and flags[second]:
            raise DenseDemoError(f"--{first} and --{second} exclude each other. Give one of them.")
    for name in ("save_steps", "save_minutes", "keep_best", "resume"):
        if flags[name] and not flags["checkpoint_dir"]:
            raise DenseDemoError(f"--{name} needs a folder for checkpoints. Give --checkpoint_dir.")
    if flags["full_every"] > 1 and not flags["checkpoint_dir"]:
        raise DenseDemoError("--full_every needs a folder for checkpoints. Give --checkpoint_dir.")
    for name in (
        "checkpoint_dir",
        "init_from",
        "warm_start",
        "initial_weights",
        "final_weights",
        "output_dir",
    ):
        if flags[name]:
            local_path(flags[name])
    if config.data.data_splited and len(config.data.data_filename or ()) > 1:
        raise DenseDemoError(
            "with --data_splited=1, --data_filename is one prefix, such as ./data_."
        )
    if config.train.decay_steps and config.train.lr_schedule == "constant":
        raise DenseDemoError("--decay_steps needs a --lr_schedule that decays. Choose one.")
    if config.system.engine == "nvidia" and runner.backend != "horovod":
        raise DenseDemoError(
            "NVIDIA's SOK 2 talks through Horovod alone; it dropped tf.distribute. Use "
            "`horovodrun ... python -m densedemo.run_sok_horovod --engine nvidia`."
        )
    if config.system.engine == "nvidia" and config.system.table_device == "cpu":
        raise DenseDemoError(
            "--engine=nvidia keeps its tables on the GPUs. Leave out --table_device."
        )
    stock_rules = [name for name, rule in RULES.items() if rule.in_keras]
    if config.stock and config.train.optimizer not in stock_rules:
        raise DenseDemoError(
            f"{config.stock} uses stock Keras optimizers, which have no {config.train.optimizer}. "
            f"Choose from {', '.join(stock_rules)}, or use a run_sok_* runner on its own engine."
        )
    if config.stock and config.train.weight_decay:
        raise DenseDemoError(
            f"{config.stock} would decay every row, and not those of the step. Leave out --weight_decay, or "
            "use a run_sok_* runner on its own engine."
        )
    if config.system.transport in ("mpi", "nccl") and runner.name != "run_sok_mpi":
        raise DenseDemoError("--transport is for run_sok_mpi. Leave it out.")
    if config.stock and config.system.kernels in ("native", "cuda"):
        raise DenseDemoError(
            f"{config.stock} steps rows with stock TensorFlow ops only. Leave out "
            f"--kernels={config.system.kernels}."
        )
    if config.stock and config.system.placement not in (None, "rows"):
        raise DenseDemoError(
            f"{config.stock} places every table by rows. Leave out --placement, or use a run_sok_* "
            "runner on its own engine."
        )
    if (
        (runner.baseline or config.system.tf)
        and flags["max_vocabulary_size_per_gpu"]
        and not flags["vocabulary_size"]
    ):
        raise DenseDemoError(
            f"{config.stock} has no growing table. Leave out --max_vocabulary_size_per_gpu, or give "
            "--vocabulary_size."
        )
