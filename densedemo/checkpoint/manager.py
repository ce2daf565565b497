"""The one place that decides when to save and what to keep, for the runners, `save` and `fit` alike."""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras

from densedemo.arrays import Array
from densedemo.checkpoint import finding
from densedemo.checkpoint.chain import Chain, moves_every_row
from densedemo.checkpoint.contents import Optimizer
from densedemo.checkpoint.format import folder, retention
from densedemo.checkpoint.format.manifest import is_damaged, stated_checksum
from densedemo.checkpoint.format.names import is_step_name, order, step_of
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.checkpoint.saving import Draft, Save
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.context import Context
from densedemo.errors import DenseDemoError, SharedError
from densedemo.files import Location, Name, locate
from densedemo.runtime import watchdog
from densedemo.runtime.folder_locks import lock_folder
from densedemo.runtime.signals import Signals

Position = tuple[int, int]  # the step, and under `fit` the epoch, which also moves between steps


@dataclass(frozen=True)
class Policy:
    """When to save, and what to keep.

    Attributes:
        keep: how many of the newest checkpoints stay, or None for all.
        keep_best: the metric whose best checkpoint stays too.
        full_every: one save in so many is full, and the others are deltas.
    """

    save_steps: int | None = None
    save_minutes: float | None = None
    keep: int | None = None
    keep_best: str | None = None
    full_every: int = 1

    def __post_init__(self) -> None:
        if not hasattr(self.full_every, "__index__") or self.full_every < 1:
            raise DenseDemoError(
                f"full_every must be a whole number above 0, not {self.full_every!r}."
            )
        if self.keep is not None and self.keep < 1:
            raise DenseDemoError(f"keep must be 1 or more, or None for all, not {self.keep}.")
        if self.keep_best:
            retention.goal_of(self.keep_best)  # It refuses a metric that may as well fall as rise.

    @property
    def metric(self) -> str | None:
        """The name of the `keep_best` metric, without any "min:" or "max:"."""
        return retention.goal_of(self.keep_best).metric if self.keep_best else None


@dataclass
class _Ownership:
    """Which checkpoints of one folder belong to one model. Checkpoints go by their names.

    Attributes:
        checksums: of those that the model has written, or gone on from. Only the first process needs them.
        newest: the last of those.
        optimizer: the `_identity` of the one that may replace `newest` by saving its step again.
        damaged: those that a restore has passed over, and that the next save sets aside.
    """

    checksums: dict[str, int | None] = field(default_factory=dict)
    newest: str | None = None
    optimizer: object = None
    damaged: list[str] = field(default_factory=list)
    is_locked: bool = False
    chain: Chain = field(default_factory=Chain)


class _Ownerships(weakref.WeakKeyDictionary[keras.Model, dict[Location, _Ownership]]):
    """What each model of a context owns, by the resolved path of the folder."""


class CheckpointManager:
    """Saves one model's checkpoints to one folder, and finds the one to go on from.

    Every process makes one, and calls the same methods. All managers that are given the same `model` and
    folder know of each other's checkpoints. A runner has only one, and makes it before there is a model.
    """

    def __init__(
        self,
        context: Context,
        path: Name,
        policy: Policy,
        model: keras.Model | None = None,
    ) -> None:
        self._context = context
        self._comm = context.comm
        self.path = self._comm.collectively(lambda: folder.named(path))
        self._medium = folder.medium_of(self.path)
        self.policy = policy
        if policy.full_every > 1 and not context.engine.snapshots:
            raise SharedError(
                "full_every needs the native or CUDA kernels, and this is "
                f"{context.engine.description}. Leave it out, or use a run_sok_* runner on those."
            )
        self._folders = {} if model is None else context.state_of(_Ownerships).setdefault(model, {})
        self._owned = self._ownership_of(self.path)
        # Where the job stood at this manager's newest checkpoint.
        self.saved: Position | None = None
        self._saved_with_metrics = False
        self._best: float | None = None
        self._clock: Signals | None = None
        self._saved_at = 0.0

    @property
    def newest(self) -> Location | None:
        """The last checkpoint here that the model has written or gone on from."""
        return self.path / self._owned.newest if self._owned.newest else None

    # Taking a folder over

    def lock(self) -> None:
        """Checks that all processes can write one and the same folder, and keeps other jobs out of it."""
        if self._owned.is_locked:
            return

        def lock_and_probe() -> str:
            if folder.is_checkpoint(self.path):
                raise DenseDemoError(
                    f"{self.path} is one checkpoint. Name the folder that holds it."
                )
            lock_folder(self.path)
            return self._medium.new_probe(self.path).name

        probe = self.path / self._comm.on_first(lock_and_probe)
        try:
            self._comm.gather(lambda: folder.check_shared(probe))
        except SharedError:
            self._medium.abandon(probe)
            raise
        self._comm.on_first(lambda: self._medium.abandon(probe))
        self._owned.is_locked = True

    def claim(self, cure: str) -> None:
        """Locks the folder, and refuses it if it has a checkpoint that is not the model's."""

        def check() -> None:
            for path in folder.checkpoints_in(self.path):
                if path.name not in self._owned.damaged and not self._owns(path):
                    raise DenseDemoError(
                        f"{self.path} already holds checkpoints, up to {path.name}, that this model "
                        f"has neither saved nor restored. {cure}, or name another folder."
                    )

        self.lock()
        self._comm.on_first(check)

    def find(self) -> Checkpoint | None:
        """Returns the newest whole checkpoint, if any. To go on from it, call `continue_from`."""
        checkpoint, damaged = finding.newest_whole(self._comm, self.path)
        self._owned.damaged = [path.name for path in damaged]
        if not checkpoint:
            self._owned.newest = None
        return checkpoint

    def continue_from(self, checkpoint: Checkpoint, optimizer: Optimizer | None = None) -> None:
        """Notes that the model goes on from a checkpoint, and so owns it and the older ones beside it."""
        for owned in self._folders.values():
            owned.optimizer = None
        path, owned = checkpoint.path, self._owned
        if path == self.path:  # It was named itself, and not by its folder.
            path = locate(self._comm.on_first(lambda: str(folder.resolve(self.path))))
            if not is_step_name(path.name):
                return
            owned = self._ownership_of(path.parent)

        def note_checksums() -> None:
            beside = folder.checkpoints_in(path.parent)
            older = [other for other in beside if order(other) <= order(path)]
            owned.checksums = {other.name: stated_checksum(other) for other in older}

        owned.newest = path.name
        self._comm.on_first(note_checksums)
        # Saving its step again may replace it, unless that would lose an optimizer's or a runner's state.
        manifest = checkpoint.manifest
        if bool(manifest.optimizer) == bool(optimizer) and "run" not in manifest.notes:
            owned.optimizer = _identity(optimizer)

    def _ownership_of(self, directory: Location) -> _Ownership:
        return self._folders.setdefault(folder.resolve(directory), _Ownership())

    def _owns(self, path: Location) -> bool:
        """The name alone does not tell, as the folder may have been emptied and filled again."""
        checksums = self._owned.checksums
        return path.name in checksums and (
            stated_checksum(path) == checksums[path.name] or is_damaged(path)
        )

    # Deciding when to save

    def start_clock(self, signals: Signals) -> None:
        """Makes `save_minutes` go by the seconds of `signals`, which are the same in all processes."""
        self._clock = signals
        self._saved_at = 0.0

    def resume_at(self, position: Position, has_metrics: bool = True) -> None:
        """Notes that this position is saved already, and looks up the best value of the metric so far."""
        self.saved = position
        self._saved_with_metrics = has_metrics
        if keep_best := self.policy.keep_best:
            self._best = self._comm.on_first(lambda: retention.best_in(self.path, keep_best)[1])

    def is_due(self, step: int) -> bool:
        """Returns whether `save_steps` or `save_minutes` asks for a save after this step."""
        steps, minutes = self.policy.save_steps, self.policy.save_minutes
        is_late = minutes and self._clock and self._clock.seconds - self._saved_at >= 60 * minutes
        return bool(is_late or (steps and step % steps == 0))

    def is_best(self, metrics: Mapping[str, float]) -> bool:
        """Returns whether these metrics beat all saved ones by `keep_best`."""
        if not self.policy.keep_best:
            return False
        value = metrics.get(self.policy.metric or "", math.nan)
        return math.isfinite(value) and retention.is_better(
            self.policy.keep_best, value, self._best
        )

    def needs_saving(self, position: Position, metrics: Mapping[str, float]) -> bool:
        """Returns whether a position is unsaved, or has been evaluated since and is the best so far."""
        return position != self.saved or (not self._saved_with_metrics and self.is_best(metrics))

    # Saving

    def save(
        self,
        model: keras.Model,
        optimizer: Optimizer | None,
        position: Position,
        notes: Mapping[str, Any],
        data_arrays: Mapping[str, Array],
        background: bool = False,
        announce: Callable[[Location], object] | None = None,
        may_replace: bool = True,
    ) -> Location:
        """Adds a checkpoint, removes those that the policy does not keep, and returns its path.

        Args:
            notes: those of the manifest. They must have "metrics".
            background: return before the checkpoint is there, if the engine and the rules allow it.
            announce: is called with the path once it is there.
            may_replace: whether it replaces an earlier save of this step by the same model and optimizer.
        """
        context, owned, policy = self._context, self._owned, self.policy
        engine = context.engine
        step, _ = position
        metrics = notes["metrics"]
        tables = tables_of(model.weights)
        context.finish_saving()
        context.drain()
        before = self.saved, self._saved_with_metrics, self._best

        def on_end(path: Location | None, crc32: int) -> None:
            if not path:
                self.saved, self._saved_with_metrics, self._best = before
                return
            owned.newest = path.name
            owned.optimizer = _identity(optimizer)
            owned.checksums[path.name] = crc32
            owned.chain.complete(path.name, crc32)
            if announce:
                announce(path)

        with watchdog.phase("saving a checkpoint"):
            self._prepare_folder(step)
            replaces = self._earlier_save_of(step, optimizer) if may_replace else None
            # A step that is saved again keeps the metrics that it had.
            if replaces and not metrics:
                notes = {
                    **notes,
                    "metrics": self._comm.on_first(lambda: retention.metrics_of(replaces)),
                }
            if optimizer:
                optimizer.prepare(model.trainable_weights, engine)
            delta = owned.chain.begin(
                engine, self.path, tables, optimizer is not None, step, policy.full_every
            )
            draft = Draft(model, optimizer, step, notes, data_arrays, delta, replaces)
            if not engine.snapshots or moves_every_row(engine, tables):
                background = False
            prune = partial(retention.prune, self.path, policy.keep, policy.keep_best)
            path = Save(context, self.path, draft, background, prune, on_end).path
        self.saved = position
        self._saved_with_metrics = bool(metrics)
        if self.is_best(metrics):
            self._best = metrics[policy.metric]
        if not background:
            context.finish_saving()
        if self._clock:
            self._clock.poll()
            self._saved_at = self._clock.seconds
        return path

    def _prepare_folder(self, step: int) -> None:
        """Refuses a folder that cannot take this step, and sets its damaged checkpoints aside."""
        self.claim("Restore the newest into it first")
        if self.newest and step < step_of(self.newest):
            raise SharedError(f"step {step} comes before {self.newest}. Name another folder.")
        damaged = [self.path / name for name in self._owned.damaged]
        self._comm.on_first(lambda: list(map(self._medium.set_aside, damaged)))
        self._owned.damaged = []

    def _earlier_save_of(self, step: int, optimizer: Optimizer | None) -> Location | None:
        """Returns the newest checkpoint, if it is of this step and of this very training."""
        if not self.newest or step_of(self.newest) != step:
            return None
        is_same_training = self.saved or self._owned.optimizer == _identity(optimizer)
        return self.newest if is_same_training else None


def _identity(optimizer: Optimizer | None) -> object:
    """Returns a value that is equal only for the same optimizer, and does not keep it alive."""
    return weakref.ref(optimizer) if optimizer else "no optimizer"
