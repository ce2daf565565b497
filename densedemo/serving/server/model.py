"""One version of a model, loaded into a session as TensorFlow Serving does it."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef, TensorInfo
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from densedemo.arrays import Array
from densedemo.errors import DenseDemoError
from densedemo.serving.external import library
from densedemo.serving.external.levels import map_levels
from densedemo.serving.external.snapshots import Snapshot
from densedemo.serving.manifest import (
    ATTACH,
    MANIFEST,
    MARK,
    ROWS,
    UPDATE,
    WARM_UP,
    Manifest,
    Traits,
    read_manifest,
)
from densedemo.serving.server.refusals import Code, RefusalError

Arrays = Mapping[str, Array]
_OF_BAD_INPUT = (tf.errors.InvalidArgumentError, tf.errors.OutOfRangeError, tf.errors.DataLossError)
_GRAPH = "saved_model.pb"
_TRIES_FOR_THE_CAUSE = 4
_NOT_FOR_CLIENTS = (UPDATE, ATTACH, "__saved_model_init_op", "__saved_model_train_op")


@dataclass(frozen=True)
class Spec:
    """An input's type and shape. None stands for any size, or for any shape."""

    dtype: np.dtype
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, info: TensorInfo) -> "Spec":
        shape = tf.TensorShape(info.tensor_shape)
        dtype = np.dtype(tf.as_dtype(info.dtype).as_numpy_dtype)
        return cls(dtype, None if shape.rank is None else tuple(shape))


class Signature:
    """One function of a loaded model."""

    def __init__(self, name: str, definition: SignatureDef, traits: Traits) -> None:
        self.name, self.definition, self.traits = name, definition, traits
        self.inputs = {key: Spec.of(info) for key, info in sorted(definition.inputs.items())}
        self.feeds = {key: info.name for key, info in definition.inputs.items()}
        self.fetches = {key: info.name for key, info in sorted(definition.outputs.items())}


class Model:
    """Any thread may call it, also while another updates it. Its memory goes with the last reference.

    Attributes:
        signatures: those that clients may call.
        manifest: that of its last update, or else its own. A SavedModel from elsewhere has none.
    """

    def __init__(self, version: int, folder: Path) -> None:
        self.version, self.manifest = version, read_manifest(folder)
        self._snapshot: Snapshot | None = None
        if manifest := self.manifest:
            manifest.verify(folder)
            if manifest.since:
                raise DenseDemoError("it is an update, and belongs into the folder `updates`")
            if manifest.tables is not None:
                library.ops()
                self._snapshot = Snapshot.of(map_levels(folder / ROWS, manifest.tables))
        elif _needs_manifest(folder):
            raise DenseDemoError(f"{MANIFEST} is missing")
        config = tf.compat.v1.ConfigProto(allow_soft_placement=True, device_count={"GPU": 0})
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        # A model from elsewhere may read its assets at any time, so it is loaded from where they stay.
        view = _sharing_rendezvous(folder) if manifest else nullcontext(str(folder))
        with _as_damage(), self._session.graph.as_default(), view as path:
            graph = tf.compat.v1.saved_model.load(self._session, ["serve"], path)
        traits = manifest.signatures if manifest else {}
        self._all = {
            name: Signature(name, _copy_of(definition), traits.get(name, Traits()))
            for name, definition in sorted(graph.signature_def.items())
        }
        self.signatures = {n: each for n, each in self._all.items() if n not in _NOT_FOR_CLIENTS}
        with _as_damage():
            if self._snapshot:
                self._run(self._all[ATTACH], {"snapshot": np.array([self._snapshot.number])})
            self._warm_up(folder / WARM_UP)

    def call(self, signature: Signature, inputs: Arrays) -> dict[str, Array]:
        try:
            return self._run(signature, inputs)
        except _OF_BAD_INPUT as error:
            raise RefusalError(_reason(error)) from None
        except tf.errors.OpError as error:
            raise RefusalError(_reason(error), Code.INTERNAL) from None

    def update(self, folder: Path, manifest: Manifest) -> None:
        """Applies an update wholly, or raises and changes nothing."""
        if UPDATE not in self._all:
            raise DenseDemoError(f"version {self.version} was exported without --updatable")
        manifest.verify(folder)
        inputs, snapshot = {"path": np.array([bytes(folder)], object)}, None
        if self._snapshot and manifest.tables is not None:
            snapshot = self._snapshot.after(map_levels(folder / ROWS, manifest.tables))
            inputs["snapshot"] = np.array([snapshot.number])
        with _as_damage():
            self._run(self._all[UPDATE], inputs)
        self._snapshot, self.manifest = snapshot, manifest

    def _run(self, signature: Signature, inputs: Arrays) -> dict[str, Array]:
        _snapshot = self._snapshot  # It keeps the rows that the call may read, and all later ones.
        feeds = {signature.feeds[name]: values for name, values in inputs.items()}
        # An op that fails cancels the others, and now and then TensorFlow reports one of those instead.
        for _ in range(_TRIES_FOR_THE_CAUSE):
            with suppress(tf.errors.CancelledError):
                return self._session.run(signature.fetches, feeds)
        return self._session.run(signature.fetches, feeds)

    def _warm_up(self, requests: Path) -> None:
        """A signature's first call takes a second or more, because it optimises the graph."""
        cold = dict(self._all)
        if requests.exists():
            for record in tf.data.TFRecordDataset(str(requests)).as_numpy_iterator():
                request = PredictionLog.FromString(record).predict_log.request
                name = request.model_spec.signature_name or "serving_default"
                if request.inputs:
                    inputs = {key: tf.make_ndarray(proto) for key, proto in request.inputs.items()}
                    self._run(self.signatures[name], inputs)
                    cold.pop(name, None)
        for name in cold.keys() & {*self.signatures, UPDATE}:
            # The graph is optimised also for a request that it then refuses, as `update` does this one.
            with suppress(*_OF_BAD_INPUT, tf.errors.NotFoundError):
                self._run(
                    cold[name], {key: _blank(spec) for key, spec in cold[name].inputs.items()}
                )


@contextmanager
def _sharing_rendezvous(folder: Path) -> Iterator[str]:
    """Yields a view of a SavedModel whose functions use their caller's rendezvous.

    TensorFlow never frees the own rendezvous of a function that has failed, so each bad request would
    leak a kilobyte. To share one is safe only on a single device, so the export itself cannot say it.
    """
    saved = SavedModel.FromString((folder / _GRAPH).read_bytes())
    for graph in saved.meta_graphs:
        for function in graph.graph_def.library.function:
            function.attr["shared_rendezvous"].b = True
    with tempfile.TemporaryDirectory(prefix="densedemo-") as view:
        Path(view, _GRAPH).write_bytes(saved.SerializeToString())
        for entry in folder.iterdir():
            if entry.name != _GRAPH:
                Path(view, entry.name).symlink_to(entry.absolute())
        yield view


def _needs_manifest(folder: Path) -> bool:
    if not (folder / "variables/variables.index").exists():
        return False
    with _as_damage():
        variables = tf.train.list_variables(str(folder / "variables/variables"))
    return any(name.startswith(f"{MARK}/") for name, _ in variables)


def _blank(spec: Spec) -> Array:
    shape = [1 if size is None else size for size in spec.shape or (1,)]
    return np.full(shape, b"" if spec.dtype == object else 0, spec.dtype)


def _copy_of(definition: SignatureDef) -> SignatureDef:
    """A part of a message would keep the whole graph's alive."""
    return SignatureDef.FromString(definition.SerializeToString())


def _reason(error: tf.errors.OpError) -> str:
    """Returns TensorFlow's message without its nodes, and without the files and lines of this host."""
    lines = (
        re.split(r"\n\s*\[\[|=== Source|\nOriginal stack", error.message)[0].strip().splitlines()
    )
    reason = re.sub(r"\{\{.*?\}\}|\[\[.*?\]\]", "", lines[-1] if lines else "")
    return re.sub(r"\] \[", " ", re.sub(r".*assertion failed: \[(.*)\]", r"\1", reason)).strip()


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        raise DenseDemoError(_reason(error)) from error
