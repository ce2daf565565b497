"""Puts a run together from its flags. Whatever can be refused is refused before the first step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import keras

from densedemo import plugins
from densedemo.arrays import Nest
from densedemo.checkpoint import restoring
from densedemo.checkpoint.manager import CheckpointManager, Policy
from densedemo.checkpoint.weights import check_weights_output
from densedemo.comm.base import Communicator
from densedemo.embedding import checks
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import check_writable, claimed, locate
from densedemo.models import catalog
from densedemo.runner import inherited_flags, record, resolved, resume
from densedemo.runner.config import CheckpointConfig, FilesConfig, RunConfig
from densedemo.runner.data import open_data
from densedemo.runner.history import History
from densedemo.runner.optimizer import make_optimizer
from densedemo.runner.progress import RunInfo
from densedemo.runner.terminal import Printer, Terminal
from densedemo.runner.topology import Topology
from densedemo.runtime import precision
from densedemo.runtime.folder_locks import claimed_folder
from densedemo.runtime.group import ProcessGroup
from densedemo.training.building import create_weights, model_from_flags
from densedemo.training.inputs import key_sources
from densedemo.training.inputs.reader import BatchSource
from densedemo.training.optimizer import Optimizer
from densedemo.training.tasks import Task, check_outputs, drop_final_sigmoid
from densedemo.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """A run that is ready for its first step."""

    context: Context
    run: RunInfo
    reader: BatchSource
    task: Task
    trainer: Trainer
    optimizer: Optimizer
    start: resume.StartingPoint
    checkpoints: CheckpointManager | None
    terminal: Terminal
    history: History | None

    def training_batches(self) -> Iterator[Nest]:
        """Returns the batches of the steps that are still to be taken."""
        devices = self.run.engine.comm.devices
        if devices.gpus or devices.count > 1:
            return self.reader.train_on(devices.names, self.start.step, self.run.total_steps)
        return self.reader.train(steps=self.run.total_steps, start=self.start.step)


@contextmanager
def claiming_outputs(files: FilesConfig, comm: ProcessGroup) -> Iterator[None]:
    """Holds a run's outputs while it lasts, so that two jobs cannot mix or replace their results."""
    with ExitStack() as stack:
        if folder := files.output_dir:
            comm.on_first(lambda: stack.enter_context(claimed_folder(folder)))
        if path := files.final_weights:
            comm.on_first(lambda: stack.enter_context(claimed(path)))
        yield


def prepare(config: RunConfig, context: Context, topology: Topology | None = None) -> Job:
    """A collective that opens the data, builds the model, and gives it the state that it starts from."""
    comm, engine = context.comm, context.engine
    printer = Printer(context.is_first)
    config = config.with_batch_of(comm.size)
    for warning in filter(None, comm.gather(lambda: comm.devices.warning)):
        printer.warn(warning)
    comm.on_first(lambda: _check_outputs_writable(config.files))
    config, chosen_precision = choose_precision(comm, config, printer)
    reader = open_data(comm, config)

    manager = _checkpoint_manager(config.checkpoints, context)
    start = resume.find_start(comm, config.checkpoints, manager, reader.batches)
    if start.checkpoint:
        config = inherited_flags.with_saved_flags(config, start.checkpoint, start.resumed, engine)
    elif config.checkpoints.resume:
        printer.info(f"No checkpoint in {config.checkpoints.checkpoint_dir} yet: starting afresh")

    engine.placements.default = config.system.placement
    model = comm.collectively(lambda: _build_through_plugins(context, config, reader))
    task = comm.collectively(lambda: make_task(config, model, reader))
    _check_evaluation_flags(config, task, reader)
    reader.batches.preload()
    if manager:  # A save must not depend on files that may have failed by then.
        comm.collectively(lambda: reader.batches.reference)
    steps = config.train.total_steps(reader.steps_per_epoch)
    tables, topology = tables_of(model.weights), topology or Topology()
    run = RunInfo(config, engine, chosen_precision, reader.batches, tables, steps, topology)
    terminal = Terminal(run, printer)
    terminal.introduce()
    if config.model.model not in catalog.built_in():
        comm.collectively(lambda: key_sources.check_shared_tables(model, reader.schema))
        if unused := [label.name for label in reader.spec.labels if label.name not in task.losses]:
            printer.warn(
                f"The model does not learn {', '.join(unused)}: it has no output of that name."
            )
    _place_tables(run, model, start)
    optimizer = make_optimizer(config.train, reader.steps_per_epoch, start.earlier_updates)
    trainer = comm.collectively(lambda: make_trainer(config, model, optimizer, task))
    resume.restore(run, start, reader, model, optimizer, printer)

    history = None
    folder = config.files.output_dir or config.checkpoints.checkpoint_dir
    if folder and isinstance(on_disk := locate(folder), Path):  # An object cannot be appended to.
        history = History(run, on_disk, start.step, terminal.count_rows, trainer)
    if output_dir := config.files.output_dir:
        comm.on_first(lambda: record.check_replaceable(Path(output_dir)))
        found: dict[str, object] = {"global_batch_size": reader.global_batch_size}
        if start.checkpoint and not start.resumed:
            found["init_from"] = str(start.checkpoint.path)
        comm.on_first(lambda: resolved.write(Path(output_dir), config, found))
    return Job(context, run, reader, task, trainer, optimizer, start, manager, terminal, history)


def choose_precision(
    comm: Communicator, config: RunConfig, printer: Printer | None = None
) -> tuple[RunConfig, precision.Precision]:
    """Sets the precision up on all workers. The config that it returns has the one that will be used."""
    reached = precision.within_reach(config.system.precision, comm)
    if printer and reached != config.system.precision:
        printer.info(
            "A CPU of this job has no bfloat16 instructions, so it runs in fp32, which is faster."
        )
    config = replace(config, system=replace(config.system, precision=reached))
    return config, precision.choose(reached, comm)


def build_model(comm: Communicator, config: RunConfig, reader: BatchSource) -> keras.Model:
    """Returns the run's model with its dense weights, once it is known to suit the data and the flags."""
    flags, schema = config.model, reader.schema
    cap = flags.max_vocabulary_size_per_gpu
    if config.system.engine == "nvidia" and cap and not flags.vocabulary_size:
        flags = replace(flags, vocabulary_size=cap * comm.size)
    model = model_from_flags(comm, flags, reader.spec, config.train.seed, config.system.precision)
    check_outputs(flags.model, model, create_weights(comm, model, schema), schema)
    tables = tables_of(model.weights)
    _check_table_flags(flags, tables)
    drop_final_sigmoid(flags.model, model, schema)
    if config.stock:
        for plugin in plugins.installed():
            plugin.check_stock_tables(tables, config.stock)
    return model


def make_task(config: RunConfig, model: keras.Model, reader: BatchSource) -> Task:
    """Returns what the model is to learn from the data's labels."""
    return Task.of(model, reader.batches, dict(config.train.loss_weights or ()))


def make_trainer(
    config: RunConfig, model: keras.Model, optimizer: Optimizer, task: Task
) -> Trainer:
    """Returns the run's trainer."""
    system = config.system
    return Trainer(
        model,
        optimizer,
        task.losses,
        loss_weights=dict(config.train.loss_weights or ()),
        xla=system.xla,
        run_eagerly=system.run_eagerly,
        overlap=not system.no_overlap,
    )


def _build_through_plugins(context: Context, config: RunConfig, reader: BatchSource) -> keras.Model:
    """Returns `build_model`'s result, after each plug-in has had its chance to refuse the run."""
    comm = context.comm
    options = replace(config.options(), rows_in_own_memory=context.engine.catalog.in_own_memory)
    build = partial(build_model, comm, config, reader)
    for plugin in plugins.installed():
        build = partial(plugin.build_model, build, comm, reader.batches, options)
    with checks.memory_for("the model's dense weights", "Use fewer or smaller layers"):
        return build()


def _place_tables(run: RunInfo, model: keras.Model, start: resume.StartingPoint) -> None:
    engine = run.engine
    if run.topology.place_tables(engine, run.tables):
        return
    if start.checkpoint and start.resumed:
        restoring.keep_placements(engine, start.checkpoint.manifest, run.tables)
    # `is_open` also refuses a placement that does not suit its table, so it must see every table.
    are_open = engine.comm.collectively(
        lambda: list(map(engine.placements.is_undecided, run.tables))
    )
    if any(are_open):
        options = run.config.options()
        for plugin in plugins.installed():
            plugin.place_tables_of_run(engine, model, run.batches, options, run.total_steps)


def _checkpoint_manager(flags: CheckpointConfig, context: Context) -> CheckpointManager | None:
    if not flags.checkpoint_dir:
        return None
    policy = Policy(
        flags.save_steps,
        flags.save_minutes,
        flags.keep_checkpoints,
        flags.keep_best,
        flags.full_every,
    )
    return CheckpointManager(context, flags.checkpoint_dir, policy)


def _check_outputs_writable(files: FilesConfig) -> None:
    if files.final_weights:
        check_weights_output(files.final_weights)
        check_writable(files.final_weights)
    if files.output_dir:
        check_writable(Path(files.output_dir) / record.RUN_JSON)


def _check_table_flags(flags: catalog.ModelConfig, tables: list[Table]) -> None:
    """Refuses a flag for tables that names none of them, or that the model has not followed."""
    for name in catalog.TABLE_FLAGS.values():
        for pattern, _ in getattr(flags, name) or ():
            if not any(catalog.names_table(pattern, table.name) for table in tables):
                names = ", ".join(table.name for table in tables)
                raise DenseDemoError(f"--{name} names {pattern!r}; the model has {names}.")
    for table in tables:
        if vars(replace(table, **flags.table_options(table.name))) != vars(table):
            raise DenseDemoError(
                f"the flags for tables reach only the tables of spec.table, and {table.name!r} is none. Make "
                "it so, or give its Table these options."
            )


def _check_evaluation_flags(config: RunConfig, task: Task, reader: BatchSource) -> None:
    """Refuses flags that need an evaluation which this data cannot give."""
    target = config.train.target_metric[0] if config.train.target_metric else None
    metrics = {"target_metric": target, "keep_best": config.checkpoints.keep_best}
    names = task.metric_names()
    for flag, value in (metrics | {"eval_every": config.train.eval_every}).items():
        if value and not reader.eval_samples:
            raise SharedError(
                f"--{flag} needs samples to evaluate on. Give --eval_filename or --eval_fraction."
            )
        if value and flag in metrics and value not in names:
            raise SharedError(f"--{flag} names {value!r}, but this data gives {', '.join(names)}.")
    if target and target.startswith("calibration"):
        raise SharedError(
            "calibration is best at 1, so it cannot be a --target_metric. Choose another."
        )
