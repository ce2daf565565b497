"""Puts a run together from its flags. Whatever can be refused is refused before the first step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras

from densedemo.checkpoint import state
from densedemo.checkpoint.directory import CheckpointDirectory
from densedemo.checkpoint.manager import CheckpointManager, Policy
from densedemo.checkpoint.weights import check_weights_output
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context
from densedemo.errors import SharedError
from densedemo.files import check_writable, claimed, local_path
from densedemo.models import catalog
from densedemo.planning import placing
from densedemo.planning.fit import build_if_it_fits
from densedemo.planning.layout import SampledRun
from densedemo.planning.planner import Plan
from densedemo.planning.probe import ModelProbe
from densedemo.ps import slicing
from densedemo.runner import builders, resume
from densedemo.runner.config import FilesConfig, RunConfig
from densedemo.runner.reporting.history import HistoryListener
from densedemo.runner.reporting.listener import Listener, RunInfo
from densedemo.runner.reporting.record import RUN_JSON, RecordListener
from densedemo.runner.reporting.terminal import Printer, TerminalListener
from densedemo.runtime import precision
from densedemo.runtime.folder_locks import claimed_folder
from densedemo.runtime.group import ProcessGroup
from densedemo.training.inputs import key_sources
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.optimizer import Optimizer
from densedemo.training.tasks import Task
from densedemo.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    config: RunConfig
    info: RunInfo
    reader: BatchSource
    task: Task
    trainer: Trainer
    optimizer: Optimizer
    start: resume.StartingPoint
    checkpoints: CheckpointManager | None
    terminal: TerminalListener
    listeners: list[Listener]  # the terminal among them

    def training_batches(self) -> Iterator[Any]:
        devices, start, end = self.info.engine.comm.devices, self.start.step, self.info.total_steps
        if devices.gpus or devices.count > 1:
            return self.reader.train_on(devices.names, start, end)
        return self.reader.train(steps=end, start=start)


@contextmanager
def claiming_outputs(files: FilesConfig, comm: ProcessGroup) -> Iterator[None]:
    """Around a whole run, so that two jobs cannot mix or replace each other's results."""
    with ExitStack() as stack:
        if folder := files.output_dir:
            comm.on_first(lambda: stack.enter_context(claimed_folder(folder)))
        if path := files.final_weights:
            comm.on_first(lambda: stack.enter_context(claimed(path)))
        yield


def prepare(config: RunConfig, context: Context) -> Job:
    """Every process calls this."""
    comm, system, printer = context.comm, config.system, Printer(context.is_first)
    config = config.with_batch_of(
        comm.pod.count("worker") if comm.pod and config.servers.is_synchronous else comm.size
    )
    for warning in filter(None, comm.gather(lambda: comm.devices.warning)):
        printer.warn(warning)
    comm.on_first(lambda: _check_outputs(config.files))
    chosen_precision = precision.choose(system.precision, comm)
    reader = builders.open_data(comm, config)
    manager = _checkpoint_manager(config, context)
    start = resume.find_start(comm, config.checkpoints, manager, reader.batches)
    if config.checkpoints.resume and not start.checkpoint:
        printer.info(f"No checkpoint in {config.checkpoints.checkpoint_dir} yet: starting afresh")
    config = resume.with_saved_flags(config, start, context.engine)
    context.engine.placements.default = config.system.placement
    build = partial(builders.build_model, comm, config, reader)
    model = comm.collectively(lambda: build_if_it_fits(build, config, reader, comm))
    loss_weights = dict(config.train.loss_weights or ())
    task = comm.collectively(lambda: Task.of(model, reader.batches, loss_weights))
    _check_evaluation_flags(config, task, reader)
    tables, steps = tables_of(model.weights), builders.total_steps(config, reader.steps_per_epoch)
    reader.batches.preload()

    is_own = config.model.model not in catalog.built_in()
    runner, engine = config.runner.name, context.engine
    info = RunInfo(runner, config.flags(), engine, chosen_precision, reader.batches, tables, steps)
    terminal = TerminalListener(info, printer)
    terminal.introduce()
    if is_own:
        comm.collectively(lambda: key_sources.check_shared_tables(model, reader.schema))
    if is_own and (unlearnt := [e.name for e in reader.spec.labels if e.name not in task.losses]):
        printer.warn(
            f"The model does not learn {', '.join(unlearnt)}: it has no output of that name."
        )
    _place_tables(config, info, model, reader, start)
    optimizer = builders.make_optimizer(config, reader.steps_per_epoch, start.earlier_updates)
    trainer = comm.collectively(lambda: make_trainer(config, model, optimizer, task))
    resume.restore(info, start, config, reader, model, optimizer, printer)
    listeners: list[Listener] = [terminal]
    staleness = trainer.dispatcher.tally.staleness if trainer.dispatcher else []
    if folder := config.files.output_dir or config.checkpoints.checkpoint_dir:
        listeners.append(
            HistoryListener(info, local_path(folder), start.step, terminal.count_rows, staleness)
        )
    if folder := config.files.output_dir:
        listeners.append(RecordListener(comm, Path(folder)))
    return Job(config, info, reader, task, trainer, optimizer, start, manager, terminal, listeners)


def make_trainer(
    config: RunConfig, model: keras.Model, optimizer: Optimizer, task: Task
) -> Trainer:
    system, servers = config.system, config.servers
    trainer = Trainer(
        model,
        optimizer,
        task.losses,
        loss_weights=dict(config.train.loss_weights or ()),
        xla=system.xla,
        run_eagerly=system.run_eagerly,
        overlap=not system.no_overlap,
        sync=servers.is_synchronous,
        max_staleness=servers.max_staleness,
    )
    if trainer.dispatcher:
        trainer.dispatcher.options.dense_slice_bytes = servers.dense_layer_partitioner << 10
    return trainer


def _place_tables(
    config: RunConfig,
    info: RunInfo,
    model: keras.Model,
    reader: BatchSource,
    start: resume.StartingPoint,
) -> None:
    engine, comm = info.engine, info.engine.comm
    if engine.is_remote:
        slicing.place(engine, info.tables, config.servers.input_layer_partitioner << 20)
        return
    if start.checkpoint and start.resumed:
        state.keep_placements(engine, start.checkpoint.manifest, info.tables)

    def plan() -> Plan:
        kernels = engine.kernels.removesuffix("-emulated") if engine.pools else "portable"
        run = SampledRun.of(
            config, kernels, ModelProbe(model, reader), reader, comm.size, info.total_steps
        )
        on_gpu = not comm.devices.tables_on_host
        return run.lay_out(engine.placements, placing.memory_of_a_worker(comm), on_gpu).plan

    if comm.collectively(lambda: any([*map(engine.placements.is_open, info.tables)])):
        placing.settle(engine, info.tables, plan)


def _checkpoint_manager(config: RunConfig, context: Context) -> CheckpointManager | None:
    flags = config.checkpoints
    if not flags.checkpoint_dir:
        return None
    policy = Policy(
        flags.save_steps,
        flags.save_minutes,
        flags.keep_checkpoints,
        flags.keep_best,
        flags.full_every,
    )
    directory = CheckpointDirectory(context.comm, flags.checkpoint_dir)
    return CheckpointManager(context.engine, directory, policy)


def _check_outputs(files: FilesConfig) -> None:
    if files.final_weights:
        check_weights_output(files.final_weights)
    for path in (files.final_weights, files.output_dir and Path(files.output_dir) / RUN_JSON):
        if path:
            check_writable(path)


def _check_evaluation_flags(config: RunConfig, task: Task, reader: BatchSource) -> None:
    target, names = config.train.target_metric, task.metric_names()
    metrics = {"target_metric": target and target[0], "keep_best": config.checkpoints.keep_best}
    for flag, value in (metrics | {"eval_every": config.train.eval_every}).items():
        if value and not reader.eval_samples:
            raise SharedError(
                f"--{flag} needs samples to evaluate on. Give --eval_filename or --eval_fraction."
            )
        if value and flag in metrics and value not in names:
            raise SharedError(f"--{flag} names {value!r}, but this data gives {', '.join(names)}.")
    if target and target[0].startswith("calibration"):
        raise SharedError(
            "calibration is best at 1, so it cannot be a --target_metric. Choose another."
        )
