"""Opens training and evaluation files as the kind of batches that they call for."""

from collections.abc import Callable, Sequence

from densedemo import limits
from densedemo.data.batches.base import DEFAULT_BATCH_SIZE, DEFAULT_NEGATIVES, Batches, Peers
from densedemo.data.batches.files import FileBatches
from densedemo.data.batches.fileset import open_files, open_shards
from densedemo.data.batches.interactions import InteractionBatches
from densedemo.data.batches.overlap import find_leak
from densedemo.data.batches.sequences import SEQUENCES_IN_A_BATCH, SequenceBatches
from densedemo.data.batches.statistics import number_statistics
from densedemo.errors import DenseDemoError


def open_batches(
    files: Sequence[str],
    shard_prefix: str | None,
    peers: Peers,
    batch_size: int | None = None,
    *,
    eval_files: Sequence[str] = (),
    eval_fraction: float = 0.0,
    shuffle: bool = False,
    seed: int = 0,
    eval_negatives: int = DEFAULT_NEGATIVES,
    held_out: str | None = None,
    names: tuple[str, str] | None = None,
    on_progress: Callable[[], object] = lambda: None,
) -> Batches:
    """Returns this process's batches. All processes call this together, and an error is raised in all.

    `names` are what to call the training and the evaluation files, if they are copies of logs.
    `on_progress` is called often while the numbers are read for their statistics.
    """
    evaluation = open_files(eval_files, peers) if eval_files else None
    train = (
        open_files(files, peers, held_out=evaluation)
        if shard_prefix is None
        else open_shards(shard_prefix, peers)
    )
    if names:
        train.name = names[0]
        if evaluation:
            evaluation.name = names[1]
    if batch_size is None:
        usual = SEQUENCES_IN_A_BATCH if train.schema.holds_sequences else DEFAULT_BATCH_SIZE
        batch_size = train.schema.source.get("global_batch_size", usual)
    opened: list[Batches] = []
    schema = train.schema

    def open_own() -> None:
        if not hasattr(batch_size, "__index__") or batch_size < 1:
            raise DenseDemoError(
                f"global_batch_size must be a whole number above 0, not {batch_size!r}."
            )
        limits.NEGATIVES.check(eval_negatives, "eval_negatives")
        if not 0 <= eval_fraction < 1 or (eval_fraction and evaluation):
            raise DenseDemoError("eval_fraction must lie in [0, 1), and excludes evaluation files.")
        if held_out and not schema.holds_sequences:
            raise DenseDemoError(f"held_out is for sequences, and {train.name} has none.")
        if not (schema.holds_interactions or schema.holds_sequences):
            order = seed if shuffle else None
            opened.append(FileBatches(train, batch_size, peers, evaluation, eval_fraction, order))
        elif len(train.sizes) > 1 or evaluation or eval_fraction:
            kind = "sequences" if schema.holds_sequences else "interactions"
            raise DenseDemoError(
                f"{train.name} holds {kind}, which are one file with its own held-out part. "
                "Convert all logs together, and leave out --eval_filename and --eval_fraction."
            )
        elif schema.holds_sequences:
            opened.append(SequenceBatches(train.files[0], batch_size, peers, seed, held_out))
        else:
            file = train.files[0]
            opened.append(InteractionBatches(file, batch_size, peers, seed, eval_negatives))

    peers.gather(open_own)  # for its errors: the batches themselves stay in each process
    (batches,) = opened
    if evaluation:
        leaks = peers.gather(lambda: find_leak(train.files.values(), evaluation.files.values()))
        batches.leak = next(filter(None, leaks), None)
    if train.schema.named and train.schema.numbers:  # floats that go by place are not standardised
        batches.statistics = number_statistics(train, eval_fraction, peers, on_progress)
    return batches


def open_evaluation(
    files: Sequence[str],
    name: str,
    peers: Peers,
    fraction: float = 0.0,
    seed: int = 0,
    negatives: int = DEFAULT_NEGATIVES,
) -> Batches:
    """Returns batches that only evaluate: on all samples, or on this last part of each file.

    It is a collective. Interactions bring their own held-out part, and sequences give that for the test.
    """
    found = open_files(files, peers)
    found.name = name
    if found.schema.holds_sequences:
        return open_batches(files, None, peers, eval_fraction=fraction, held_out="test")
    if not found.schema.holds_interactions:
        return FileBatches(found, DEFAULT_BATCH_SIZE, peers, None if fraction else found, fraction)
    return open_batches(
        files, None, peers, eval_fraction=fraction, seed=seed, eval_negatives=negatives
    )
