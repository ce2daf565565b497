"""The tests' way into the package's inside, so that a change there is followed in one place.

Imports wait until they are needed, because `join` must come before TensorFlow is loaded.
"""

from contextlib import nullcontext
from types import SimpleNamespace

from tests.support import nccl


def join(runner, workers=1, device="cpu", transport="auto", table_device="auto", verbose=True):
    """Joins the job as this runner does with these flags, and returns the communicator."""
    from densedemo.comm import backends

    flags = [f"--device={device}", f"--transport={transport}", f"--table_device={table_device}"]
    if runner == "run_sok_mirrored":
        flags.append(f"--num_devices={workers}")
    if verbose:
        flags.append("--verbose")
    with nccl.standing_in() if (transport, device) == ("nccl", "cpu") else nullcontext():
        return backends.join(parse(flags, runner).settings())


def use_engine(kernels, seed=0):
    """Layers made from now on keep their tables in a new engine, which is returned."""
    from densedemo.runtime.settings import Settings
    from densedemo.startup import start

    return start(Settings(kernels=kernels, seed=seed)).engine


def parse(flags, runner="run_sok_mirrored"):
    from densedemo.runner import config, parser

    return parser.parse(config.RUNNERS[runner], list(map(str, flags)))


def prepare(flags, runner="run_sok_mirrored"):
    """The job that these flags give, on the workers that this process has joined."""
    from densedemo.runner import job
    from densedemo.startup import start

    config = parse(flags, runner)
    return job.prepare(config, start(config.settings()))


def train(flags, runner="run_sok_mirrored"):
    """Returns the record of the run."""
    from densedemo.runner.loop import Loop

    return Loop(prepare(flags, runner)).run()


def traced_step(flags, runner):
    """The graph of the training step that these flags give."""
    from densedemo.training.inputs import batches

    job = prepare(flags, runner)
    trainer, batch = job.trainer, batches.as_tensors(next(job.training_batches()))
    trainer.learner.prepare(batch)
    driver = trainer.driver
    step = driver.lookahead_step if driver.may_look_ahead else driver.step
    return step.traced(batch).graph


def train_and_predict(flags, samples):
    """The logits that the model gives these samples, straight after training."""
    from densedemo.runner.loop import Loop
    from densedemo.training.inputs.tensors import as_batch

    job = prepare(flags)
    Loop(job).run()
    ((logits, _, _),) = job.trainer.predict([as_batch(samples, job.reader.schema)[0]])
    return logits.reshape(-1)


def report_rows(rows_by_table, optimizer):
    """Prints what a run prints about tables with so many rows on each worker."""
    from densedemo.embedding.placement.registry import Placements
    from densedemo.embedding.table import Table
    from densedemo.runner.terminal import Printer, Terminal

    catalog = SimpleNamespace(
        comm=SimpleNamespace(gather=lambda f: [f()]), is_primary=lambda *_: True
    )
    store = SimpleNamespace(catalog=catalog, row_counts=lambda table: rows_by_table[table.name])
    engine = SimpleNamespace(store=store, placements=Placements(3))
    run = SimpleNamespace(
        engine=engine,
        tables=[Table(name, 1) for name in rows_by_table],
        config=parse([f"--optimizer={optimizer}"]),
    )
    Terminal(run, Printer(is_first=True)).count_rows()


def step_on_all_workers(engine, layer, optimizer, gradients_of):
    """`gradients_of(rank)` looks keys up on that worker, and returns the layer's gradients."""
    import tensorflow as tf

    from densedemo.training.step.gradients import TapeGradients

    def work():
        taped = TapeGradients.of(engine, gradients_of(engine.comm.rank()), layer.trainable_weights)
        return update.reduce(taped.send_to_owners(engine, tf.constant(1.0)), {})

    optimizer.prepare(layer.trainable_weights, engine)
    update = optimizer.update_on(engine)
    update.apply(engine.comm.run(work))


def pretended_cluster(gpus=(), table_device="auto"):
    """One worker that believes in these GPUs, and was not told to use the CPU."""
    from densedemo.comm.base import Communicator
    from densedemo.runtime.devices import Devices

    return Communicator(Devices(gpus, 1, 1, table_device=table_device))


def choose_kernels(choice, cluster, announce=print):
    from densedemo.kernels.choice import choose_kernels

    return choose_kernels(choice, cluster, announce)
