"""The runners' flags, with one config for each part of a run. Nothing here imports TensorFlow.

The help texts are also the reference of all flags. After a change, run `python tools/flag_reference.py`.
"""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

from densedemo import console, limits, plugins
from densedemo.console import fraction, natural, not_negative, positive_float, positive_int, up_to
from densedemo.data.batches.base import DEFAULT_NEGATIVES
from densedemo.embedding.table import PLACEMENTS
from densedemo.flags import flag
from densedemo.kernels import KERNEL_CHOICES
from densedemo.kernels.rules import ALIASES, DEFAULT_RULE, RULES
from densedemo.models import catalog
from densedemo.plugins import Runner, RunOptions
from densedemo.runtime.settings import DEFAULT_TIMEOUT, TRANSPORTS, Settings
from densedemo.tiers import TierFlags

T = TypeVar("T")
ALLOCATORS = ("auto", "system", "jemalloc", "tcmalloc")
# The flags whose value is one path or URL.
PATH_FLAGS = (
    *("checkpoint_dir", "init_from", "warm_start", "initial_weights", "final_weights"),
    *("output_dir", "data_filename_prefix"),
)
RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("run_sok_mirrored", "mirrored"),
        Runner("run_sok_mpi", "mpi"),
        Runner("run_sok_horovod", "horovod"),
        *plugins.runners(),
    )
}


def _target(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    return name.strip(), console.number(float, lambda _: True, "NAME=VALUE, such as auc=0.8")(value)


class _OneTarget(console.Once):
    """Refuses a second metric. Another value for the same metric overrides, as any number does."""

    def repeated(self, earlier: tuple[str, float], later: tuple[str, float]) -> None:
        if earlier[0] != later[0]:
            super().repeated(earlier[0], later[0])


def _loss_weight(text: str) -> tuple[str, float]:
    label, _, weight = text.rpartition("=")
    if not label:
        raise argparse.ArgumentTypeError(f"must be a label, = and a number, not {text!r}")
    return label, not_negative(weight)


def _table_file(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"must be a table's name, = and a file, not {text!r}")
    return name, path


@dataclass(frozen=True)
class DataConfig:
    """Data."""

    data_filename: Sequence[str] | None = flag(
        None,
        "the files, globs or URLs to train on, separated by spaces or commas and read in order, with "
        "day_2 before day_10; with --features, also folders of logs (default: ./data.file)",
        nargs="+",
        action=console.LastList,
        metavar="FILE",
    )
    data_splited: int = flag(
        0, "1 makes --data_filename mean --data_filename_prefix", int, choices=[0, 1]
    )
    data_filename_prefix: str | None = flag(
        None, "train on the shards PREFIX0.file, PREFIX1.file and so on", metavar="PREFIX"
    )
    features: str | Mapping[str, object] | None = flag(
        None, "describes the columns of logs, which are then read unconverted", metavar="TOML"
    )
    where: Sequence[str] | None = flag(
        None,
        'train only on the rows of the logs that pass this test, such as "date<=20220504"',
        action="append",
        metavar="TEST",
    )
    eval_where: Sequence[str] | None = flag(
        None,
        "evaluate on the rows that pass this test, in --eval_filename or else in the training logs",
        action="append",
        metavar="TEST",
    )
    use_synthetic_data: bool = flag(False, "generate batches in memory, and read no file")
    global_batch_size: int | None = flag(
        None,
        "the samples of a step, on all workers together (default: the number that the file was "
        "generated for, or 1536)",
        positive_int,
    )
    batch_size: int | None = flag(
        None, "the samples of a step on each worker, in place of --global_batch_size", positive_int
    )
    slot_num: int | None = flag(
        None,
        "the slots of a sample; it is checked against a file, and shapes synthetic data",
        up_to(limits.SLOTS),
    )
    nnz_per_slot: int | None = flag(
        None,
        "the keys in each slot; it is checked against a file, and shapes synthetic data",
        up_to(limits.NNZ),
    )
    eval_filename: Sequence[str] | None = flag(
        None,
        "the files or globs to evaluate on",
        nargs="+",
        action=console.LastList,
        metavar="FILE",
    )
    eval_fraction: float = flag(
        0.0, "evaluate on this last part of each file or shard, and do not train on it", fraction
    )
    eval_negatives: int = flag(
        DEFAULT_NEGATIVES,
        "for MovieLens data, the items that each held-out one is ranked against",
        up_to(limits.NEGATIVES),
    )
    no_eval: bool = flag(False, "do not evaluate at the end")
    shuffle: bool = flag(
        False,
        "give each file a new order every epoch; reads are then random, so the file should fit in "
        "the page cache",
    )
    eval_batch_size: int | None = flag(
        None, "the samples of an evaluation batch (default: --global_batch_size)", positive_int
    )

    @property
    def shard_prefix(self) -> str | None:
        """The prefix of the shards to read, whichever flag gave it, or None for whole files."""
        if self.data_splited and self.data_filename_prefix is None:
            return self.data_filename[0] if self.data_filename else "./data_"
        return self.data_filename_prefix


@dataclass(frozen=True)
class TrainConfig:
    """Training."""

    optimizer: str = flag(
        None,
        f"the rule that steps the tables and the dense weights (default: {DEFAULT_RULE}; but a "
        "continued checkpoint keeps its own, and run_tf, --tf and --engine nvidia have adam)",
        choices=[*RULES, *ALIASES],
    )
    learning_rate: float = flag(0.001, "the rate at the top of the schedule", positive_float)
    embedding_learning_rate: float | None = flag(
        None, "the same for the tables alone (default: --learning_rate)", positive_float
    )
    lr_schedule: str = flag(
        "constant",
        "how the rates fall to 0 after the warm-up; constant keeps them",
        choices=["constant", "linear", "quadratic", "cosine"],
    )
    warmup_steps: int = flag(0, "the first steps, over which the rates rise in a line", natural)
    decay_steps: int | None = flag(
        None, "the steps over which the rates fall (default: the rest of the run)", positive_int
    )
    beta1: float = flag(0.9, "Adam's decay of the mean gradient", fraction)
    beta2: float = flag(0.999, "Adam's and RMSprop's decay of the mean squared gradient", fraction)
    epsilon: float = flag(
        1e-7, "what keeps the divisor of Adam, RMSprop and Adagrad above 0", positive_float
    )
    weight_decay: float = flag(
        0.0,
        "decoupled decay: the dense weights, and the rows that a step moves, shrink by X times "
        "their rate",
        not_negative,
        metavar="X",
    )
    global_clipnorm: float | None = flag(
        None, "scale the whole model's gradient down to this norm, if it is larger", positive_float
    )
    accumulation_steps: int = flag(
        1, "update once in so many steps, by their mean gradient", positive_int
    )
    loss_weights: Sequence[tuple[str, float]] | None = flag(
        None,
        "multiply a label's loss by X",
        _loss_weight,
        nargs="+",
        action="extend",
        metavar="LABEL=X",
    )
    epochs: int | None = flag(None, "the passes over the data (default: 1)", positive_int)
    steps: int | None = flag(
        None, "train so many steps in place of --epochs, going round the data as needed", natural
    )
    stop_at_iter: int = flag(
        -1, "if above 0, stop after so many steps, without shortening the schedule", int
    )
    eval_every: int | None = flag(
        None, "evaluate every N steps, as well as at the end", positive_int, metavar="N"
    )
    target_metric: tuple[str, float] | None = flag(
        None,
        "stop at the first evaluation that reaches this, such as auc=0.8; without --eval_every, "
        "there is one after each epoch",
        _target,
        action=_OneTarget,
        metavar="NAME=VALUE",
    )
    seed: int = flag(
        0,
        "decides the initial weights, shuffles, negatives and all other random numbers",
        console.number(int, lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1"),
    )

    def scheduled_steps(self, steps_per_epoch: int) -> int:
        """Returns the length of the schedule, which --stop_at_iter does not shorten."""
        return (self.epochs or 1) * steps_per_epoch if self.steps is None else self.steps

    def total_steps(self, steps_per_epoch: int) -> int:
        """Returns the step at which the run ends."""
        steps = self.scheduled_steps(steps_per_epoch)
        return min(steps, self.stop_at_iter) if self.stop_at_iter > 0 else steps


@dataclass(frozen=True)
class SystemConfig(TierFlags):
    """Devices and kernels."""

    device: str = flag(
        "auto",
        "what the workers compute on; auto takes GPUs where there are any",
        choices=["auto", "cpu", "gpu"],
    )
    num_devices: int | None = flag(
        None,
        "the workers of run_sok_mirrored (default: all GPUs, or one CPU worker)",
        up_to(limits.DEVICES),
    )
    engine: str = flag(
        "densedemo",
        "what holds the tables; nvidia is NVIDIA's SparseOperationKit, and needs run_sok_horovod",
        choices=["densedemo", "nvidia"],
    )
    placement: str | None = flag(
        None,
        "which workers hold the rows of the tables that do not say; auto chooses from a sample of "
        "the keys (default: a resumed run's, or rows)",
        choices=PLACEMENTS,
    )
    kernels: str = flag(
        "auto",
        "the code that works on the tables; auto is native for tables in host memory, and cuda for "
        "tables on a GPU",
        choices=KERNEL_CHOICES,
    )
    precision: str = flag(
        "auto",
        "what the model computes in, while its weights stay float32; auto is tf32 on GPUs that "
        "have it, and else fp32. On a CPU with no bfloat16 instructions, bf16 means fp32",
        choices=["auto", "fp32", "tf32", "bf16", "fp16"],
    )
    bf16: bool = flag(False, "the same as --precision=bf16")
    tf: bool = flag(
        False,
        "keep the tables in plain TensorFlow variables, as a baseline for one worker or for "
        "parameter servers",
    )
    xla: bool = flag(False, "compile the dense part of the model with XLA")
    no_overlap: bool = flag(
        False, "run a step's collectives one after another; only the speed changes"
    )
    run_eagerly: bool = flag(False, "run steps op by op, for debugging")
    inter: int | None = flag(
        None, "TensorFlow's threads for running ops side by side", up_to(limits.THREADS)
    )
    intra: int | None = flag(
        None,
        "TensorFlow's threads within one op (default: the process's share of the cores)",
        up_to(limits.THREADS),
    )
    allocator: str = flag(
        "auto",
        "the process's memory allocator; auto tells glibc's to keep freed memory",
        choices=ALLOCATORS,
    )
    affinity: bool = flag(False, "pin each worker to cores of one NUMA node", also=["dgx_a100"])
    transport: str = flag(
        "auto",
        "how run_sok_mpi moves data; auto is nccl on GPUs, and else mpi where there is one",
        choices=list(TRANSPORTS),
    )
    profile: bool = flag(False, "time the phases of the step, and count each worker's traffic")
    memory_limit_gb: float | None = flag(
        None,
        "refuse a job that needs more memory than this on a host (default: the host's memory, or "
        "its container's limit)",
        positive_float,
    )
    timeout: float = flag(
        DEFAULT_TIMEOUT,
        "end the job so long after a worker dies, freezes or hangs",
        console.number(float, lambda seconds: seconds >= 5, "5 seconds or more"),
        metavar="SECONDS",
    )
    verbose: bool = flag(False, "show TensorFlow's own messages")


@dataclass(frozen=True)
class FilesConfig:
    """Results and initial weights."""

    output_dir: str | None = flag(
        None,
        "write run.toml, run.json, results.yaml, metrics.jsonl and TensorBoard's events here",
        metavar="DIR",
    )
    log_every: int = flag(
        100,
        "print a line, and add to metrics.jsonl and TensorBoard, every N steps",
        positive_int,
        metavar="N",
    )
    initial_weights: str | None = flag(
        None,
        "start from the arrays in this file, or from the weights in a checkpoint's folder",
        metavar="PATH",
    )
    initial_table: Sequence[tuple[str, str]] | None = flag(
        None,
        "start the table NAME from an .npz or Parquet file, or from a SOK dump",
        _table_file,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
    )
    final_weights: str | None = flag(
        None, "write the trained tables and dense weights as plain arrays", metavar="F.npz"
    )


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints."""

    checkpoint_dir: str | None = flag(
        None, "save a checkpoint here at the end, and on SIGTERM or Ctrl-C", metavar="DIR"
    )
    save_steps: int | None = flag(
        None,
        "also save every N steps; with --output_dir and no --checkpoint_dir, the run saves in its "
        "checkpoints/ and resumes from there",
        positive_int,
        metavar="N",
    )
    save_minutes: float | None = flag(
        None, "also save every M minutes", positive_float, metavar="M"
    )
    full_every: int = flag(
        1, "make one save in K a full one, and the others deltas", positive_int, metavar="K"
    )
    keep_checkpoints: int = flag(3, "keep the K newest checkpoints", positive_int, metavar="K")
    keep_best: str | None = flag(
        None,
        "also keep the best checkpoint by this evaluation metric, as best in --checkpoint_dir",
        metavar="METRIC",
    )
    resume: bool = flag(
        False, "continue from the newest whole checkpoint in --checkpoint_dir, if there is one"
    )
    init_from: str | None = flag(
        None,
        "start a new run, perhaps on other data, from this checkpoint's weights and optimizer state",
        metavar="CHECKPOINT",
    )
    warm_start: str | None = flag(
        None,
        "start a changed model from those of this checkpoint's tables and layers that still fit",
        metavar="CHECKPOINT",
    )


@dataclass(frozen=True)
class RunConfig:
    """A runner and all its flags.

    Attributes:
        plugin_groups: the flags that plug-ins add, in a dataclass for each group.
        names_optimizer: whether --optimizer was given. If not, `train.optimizer` is a default, and
            the rule of a continued checkpoint takes its place.
    """

    runner: Runner
    data: DataConfig
    model: catalog.ModelConfig
    train: TrainConfig
    system: SystemConfig
    files: FilesConfig
    checkpoints: CheckpointConfig
    plugin_groups: tuple[Any, ...]
    names_optimizer: bool = True

    @property
    def stock(self) -> str | None:
        """The flag or runner that asks for a stock engine, with fixed tables and Keras's optimizers."""
        if self.system.engine == "nvidia":
            return "--engine=nvidia"
        if self.runner.engine:
            return self.runner.name
        return "--tf" if self.system.tf else None

    def group(self, kind: type[T]) -> T:
        """Returns one of the groups of flags that plug-ins add."""
        return next(group for group in self.plugin_groups if isinstance(group, kind))

    def with_batch_of(self, workers: int) -> "RunConfig":
        """Returns the config with a global batch of --batch_size for each worker, unless it has one."""
        if self.data.global_batch_size or not self.data.batch_size:
            return self
        data = replace(self.data, global_batch_size=self.data.batch_size * workers)
        return replace(self, data=data)

    def settings(self) -> Settings:
        """Returns how the process is to join its job. Most settings are the flags of the same names."""
        runner, system = self.runner, self.system
        values = self.flags()
        values |= {
            "backend": runner.backend,
            "engine": runner.engine or ("plain" if system.tf else system.engine),
            "transport": runner.transport or system.transport,
        }
        return Settings(**{item.name: values[item.name] for item in fields(Settings)})

    def options(self) -> RunOptions:
        """Returns what the plug-ins are told of this run."""
        return RunOptions(
            settings=self.settings(),
            optimizer=self.train.optimizer,
            placement=self.system.placement,
            eval_batch_size=self.data.eval_batch_size,
            saves_deltas=self.checkpoints.full_every > 1,
            overlaps_collectives=not self.system.no_overlap,
            model_is_built_in=self.model.model in catalog.built_in(),
            accumulation_steps=self.train.accumulation_steps,
        )

    def flags(self) -> dict[str, Any]:
        """Returns every flag by name, as run.json and checkpoints record them."""
        parts: tuple[Any, ...] = (
            self.data,
            self.model,
            self.train,
            self.system,
            self.files,
            self.checkpoints,
            *self.plugin_groups,
        )
        return {name: value for part in parts for name, value in asdict(part).items()}
