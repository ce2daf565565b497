"""The runners' flags, one config for each part of a run. Nothing here imports TensorFlow."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from densedemo import console, limits
from densedemo.console import fraction, natural, not_negative, positive_float, positive_int, up_to
from densedemo.embedding.table import PLACEMENTS
from densedemo.flags import flag
from densedemo.kernels import KERNEL_CHOICES
from densedemo.kernels.rules import ALIASES, DEFAULT_RULE, RULES
from densedemo.models.catalog import ModelConfig
from densedemo.runtime.settings import DEFAULT_TIMEOUT, TRANSPORTS, Settings


@dataclass(frozen=True)
class Runner:
    name: str
    backend: str
    baseline: bool = False

    @property
    def default_optimizer(self) -> str:
        return "adam" if self.baseline else DEFAULT_RULE


RUNNERS = {
    runner.name: runner
    for runner in (
        Runner("run_tf", "mpi", baseline=True),
        Runner("run_sok_mirrored", "mirrored"),
        Runner("run_sok_mpi", "mpi"),
        Runner("run_sok_horovod", "horovod"),
        Runner("run_ps", "ps"),
    )
}


def _target(text: str) -> tuple[str, float]:
    name, _, value = text.partition("=")
    return name.strip(), console.number(float, lambda _: True, "NAME=VALUE, such as auc=0.8")(value)


class _OneTarget(console.Once):
    def repeated(self, earlier: Any, later: Any) -> None:
        if earlier[0] != later[0]:  # another value for the same metric overrides, like any number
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
        "files or globs, read in order (default: ./data.file)",
        nargs="+",
        action=console.LastList,
        metavar="FILE",
    )
    data_splited: int = flag(0, "1: --data_filename is the prefix of shards", int, choices=[0, 1])
    data_filename_prefix: str | None = flag(None, "read the shards <prefix><i>.file")
    features: str | None = flag(
        None, "describes the columns of logs, which are then read as they are", metavar="TOML"
    )
    where: Sequence[str] | None = flag(
        None,
        'the rows of those logs to train on, such as "date<=20220504"',
        action="append",
        metavar="TEST",
    )
    eval_where: Sequence[str] | None = flag(
        None,
        "the rows to evaluate on, of --eval_filename or else of the same logs",
        action="append",
        metavar="TEST",
    )
    use_synthetic_data: bool = flag(False, "generate batches in memory and read no file")
    global_batch_size: int | None = flag(
        None, "samples a step on all workers (default: the generator's, or 1536)", positive_int
    )
    batch_size: int | None = flag(
        None, "samples a step on each worker, in place of that", positive_int
    )
    slot_num: int | None = flag(None, "checked against the data", up_to(limits.SLOTS))
    nnz_per_slot: int | None = flag(None, "checked against the data", up_to(limits.NNZ))
    eval_filename: Sequence[str] | None = flag(
        None, "files or globs to evaluate on", nargs="+", action=console.LastList, metavar="FILE"
    )
    eval_fraction: float = flag(0.0, "evaluate on this last part of each file", fraction)
    eval_negatives: int = flag(
        99, "the items that a held-out one is ranked against", up_to(limits.NEGATIVES)
    )
    no_eval: bool = flag(False, "do not evaluate at the end")
    shuffle: bool = flag(False, "give each file a new order every epoch")
    eval_batch_size: int | None = flag(None, "default: --global_batch_size", positive_int)

    @property
    def shard_prefix(self) -> str | None:
        if self.data_splited and self.data_filename_prefix is None:
            return self.data_filename[0] if self.data_filename else "./data_"
        return self.data_filename_prefix


@dataclass(frozen=True)
class TrainConfig:
    """Training."""

    optimizer: str = flag(
        None, f"default: adam for run_tf, else {DEFAULT_RULE}", choices=[*RULES, *ALIASES]
    )
    learning_rate: float = flag(0.001, "the highest rate of the schedule", positive_float)
    embedding_learning_rate: float | None = flag(None, "for the tables alone", positive_float)
    lr_schedule: str = flag(
        "constant", "how rates fall to 0", choices=["constant", "linear", "quadratic", "cosine"]
    )
    warmup_steps: int = flag(0, "steps over which rates first rise", natural)
    decay_steps: int | None = flag(None, "steps of the fall (default: all the rest)", positive_int)
    beta1: float = flag(0.9, "Adam's decay of the mean", fraction)
    beta2: float = flag(0.999, "Adam's decay of the variance", fraction)
    epsilon: float = flag(1e-7, "of Adam and Adagrad", positive_float)
    weight_decay: float = flag(
        0.0, "decoupled, of dense weights and of each step's rows", not_negative
    )
    global_clipnorm: float | None = flag(
        None, "the most for the whole gradient's norm", positive_float
    )
    accumulation_steps: int = flag(
        1, "update once in so many steps, by their mean gradient", positive_int
    )
    loss_weights: Sequence[tuple[str, float]] | None = flag(
        None,
        "what a label's loss is multiplied by",
        _loss_weight,
        nargs="+",
        action="extend",
        metavar="LABEL=X",
    )
    epochs: int | None = flag(None, "passes over the data (default: 1)", positive_int)
    steps: int | None = flag(None, "train this many steps, cycling the data", natural)
    stop_at_iter: int = flag(-1, "stop after this many steps, if above 0", int)
    eval_every: int | None = flag(None, "also evaluate every N steps", positive_int, metavar="N")
    target_metric: tuple[str, float] | None = flag(
        None,
        "stop at the first evaluation (by default, one an epoch) that reaches this",
        _target,
        action=_OneTarget,
        metavar="NAME=VALUE",
    )
    seed: int = flag(
        0, "of all randomness", console.number(int, lambda n: 0 <= n < 2**32, "from 0 to 2^32 - 1")
    )


@dataclass(frozen=True)
class SystemConfig:
    """Devices and kernels."""

    device: str = flag(
        "auto", "auto takes GPUs where there are any", choices=["auto", "cpu", "gpu"]
    )
    num_devices: int | None = flag(
        None, "for run_sok_mirrored (default: all GPUs, or one CPU)", up_to(limits.DEVICES)
    )
    engine: str = flag(
        "densedemo", "nvidia: NVIDIA's SOK, on run_sok_horovod", choices=["densedemo", "nvidia"]
    )
    table_device: str = flag(
        "auto", "cpu keeps tables in host memory, beside GPU workers", choices=["auto", "cpu"]
    )
    placement: str | None = flag(
        None,
        "of the tables that name none; auto chooses from the keys (default: a resumed run's, or rows)",
        choices=PLACEMENTS,
    )
    kernels: str = flag(
        "auto",
        "auto is native for tables in host memory, and cuda for tables on a GPU",
        choices=KERNEL_CHOICES,
    )
    precision: str = flag(
        "auto",
        "of computing; weights stay float32. auto is tf32 on GPUs that have it, else fp32",
        choices=["auto", "fp32", "tf32", "bf16", "fp16"],
    )
    bf16: bool = flag(False, "the same as --precision=bf16")
    tf: bool = flag(False, "the stock baseline: plain TensorFlow variables and ops")
    xla: bool = flag(False, "compile the dense part with XLA")
    no_overlap: bool = flag(False, "run a step's collectives one after another, to compare")
    run_eagerly: bool = flag(False, "run steps op by op, for debugging")
    inter: int | None = flag(None, "threads that run ops side by side", up_to(limits.THREADS))
    intra: int | None = flag(
        None, "threads within an op (default: a share of the cores)", up_to(limits.THREADS)
    )
    allocator: str = flag(
        "auto",
        "auto has glibc keep freed memory",
        choices=["auto", "system", "jemalloc", "tcmalloc"],
    )
    affinity: bool = flag(False, "pin each worker to cores of one NUMA node", also=["dgx_a100"])
    transport: str = flag(
        "auto",
        "how run_sok_mpi moves data; auto is nccl on GPUs, and else mpi where there is one",
        choices=list(TRANSPORTS),
    )
    profile: bool = flag(False, "time the phases of the step")
    memory_limit_gb: float | None = flag(
        None,
        "refuse a job that needs more on a host (default: its memory)",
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
    """Results."""

    output_dir: str | None = flag(None, "write run.json and other records here", metavar="DIR")
    log_every: int = flag(
        100, "steps between lines of metrics.jsonl and TensorBoard", positive_int, metavar="N"
    )
    initial_weights: str | None = flag(
        None, "start from these arrays, or from a checkpoint's weights", metavar="F.npz"
    )
    initial_table: Sequence[tuple[str, str]] | None = flag(
        None,
        "start a table from an .npz or Parquet file, or a SOK dump",
        _table_file,
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
    )
    final_weights: str | None = flag(None, "write the trained arrays", metavar="F.npz")


@dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints."""

    checkpoint_dir: str | None = flag(
        None, "save here at the end, and on SIGTERM or Ctrl-C", metavar="DIR"
    )
    save_steps: int | None = flag(None, "also save every N steps", positive_int, metavar="N")
    save_minutes: float | None = flag(
        None, "also save every M minutes", positive_float, metavar="M"
    )
    full_every: int = flag(
        1, "one save in K is full, and the others are deltas", positive_int, metavar="K"
    )
    keep_checkpoints: int = flag(3, "how many of the newest stay", positive_int, metavar="K")
    keep_best: str | None = flag(
        None, "also keep the best by this evaluation metric, as DIR/best", metavar="METRIC"
    )
    resume: bool = flag(False, "continue from DIR's newest whole checkpoint, if it has one")
    init_from: str | None = flag(
        None, "take weights and optimizer state on to other data", metavar="CHECKPOINT"
    )
    warm_start: str | None = flag(
        None, "take the tables and layers that fit into a changed model", metavar="CHECKPOINT"
    )


def _protocol(text: str) -> str:
    if text != "grpc":
        whose = " is DeepRec's own, and stock TensorFlow lacks it" * (
            text in ("grpc++", "star_server")
        )
        raise argparse.ArgumentTypeError(f"must be grpc; {text}{whose or ' is unknown'}")
    return text


@dataclass(frozen=True)
class ServerConfig:
    """Parameter servers (run_ps)."""

    num_ps: int | None = flag(
        None, "start a job with so many servers on this host", up_to(limits.DEVICES)
    )
    num_workers: int | None = flag(None, "and so many workers (default: 1)", up_to(limits.DEVICES))
    sync: bool = flag(False, "divide each batch among the workers, as by default")
    asynchronous: bool = flag(
        False, "give each worker batches of its own, and wait for none", also=["async"]
    )
    max_staleness: int | None = flag(
        None,
        "--async, with at most N batches applied between a worker's weights and gradients",
        natural,
        metavar="N",
    )
    protocol: str = flag("grpc", "how pods talk", _protocol)
    input_layer_partitioner: int = flag(
        0, "the smallest slice of a fixed table", natural, metavar="MiB"
    )
    dense_layer_partitioner: int = flag(
        0, "the smallest slice of the dense weights", natural, metavar="KiB"
    )

    @property
    def is_synchronous(self) -> bool:
        return self.sync or not (self.asynchronous or self.max_staleness is not None)


@dataclass(frozen=True)
class RunConfig:
    runner: Runner
    data: DataConfig
    model: ModelConfig
    train: TrainConfig
    system: SystemConfig
    files: FilesConfig
    checkpoints: CheckpointConfig
    servers: ServerConfig
    # Otherwise `train.optimizer` is a default, and a checkpoint's rule takes its place.
    names_optimizer: bool = True

    @property
    def stock(self) -> str | None:
        """What makes this a run of fixed tables and Keras optimizers, if anything does."""
        if self.system.engine == "nvidia":
            return "--engine=nvidia"
        return "run_tf" if self.runner.baseline else "--tf" if self.system.tf else None

    def with_batch_of(self, workers: int) -> "RunConfig":
        """Turns --batch_size into the batch of a step that so many workers share."""
        own = self.data.batch_size
        return (
            replace(self, data=replace(self.data, global_batch_size=own * workers)) if own else self
        )

    def settings(self) -> Settings:
        """The flags of these names, but `run_tf` has an engine and a transport of its own."""
        flags = self.flags()
        flags |= {
            "backend": self.runner.backend,
            "bfloat16": self.system.precision == "bf16",
        }
        if self.runner.baseline:
            flags |= {"engine": "baseline", "transport": "tensorflow"}
        elif self.system.tf:
            flags |= {"engine": "plain"}
        return Settings(**{item.name: flags[item.name] for item in fields(Settings)})

    def flags_of_the_gradient(self) -> dict[str, str]:
        """Those that a worker of parameter servers goes by. For all others, the chief's count."""
        names = [*asdict(self.model), "loss_weights", "global_clipnorm", "precision"]
        return {name: str(value) for name, value in self.flags().items() if name in names}

    def flags(self) -> dict[str, Any]:
        parts = (
            self.data,
            self.model,
            self.train,
            self.system,
            self.files,
            self.checkpoints,
            self.servers,
        )
        return {name: value for part in parts for name, value in asdict(part).items()}
