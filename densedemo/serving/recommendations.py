"""What `predict` does with a next-item model: it ranks all items for each user's whole sequence."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import tee

import keras
import numpy as np
import pyarrow as pa

from densedemo import console
from densedemo.arrays import Array, Nest
from densedemo.checkpoint import provenance
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data import renumbering
from densedemo.data.compatibility import check_same_times
from densedemo.data.format.datafile import DataFile
from densedemo.data.samples import Samples
from densedemo.data.schema import ITEM_IDS, TIMES
from densedemo.data.texts import as_texts
from densedemo.embedding.top_k import ranked
from densedemo.errors import DenseDemoError
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.training.inputs import feeding
from densedemo.training.trainer import Trainer


class Recommender:
    """Finds the `k` best items of the users of some files, which need not be the file that was trained on.

    A history loses the items that the checkpoint does not know, and a user with none gets no row.
    """

    COLUMNS = ("user", "rank", "item", "score")

    def __init__(
        self, checkpoint: Checkpoint, model: keras.Model, files: Sequence[DataFile], k: int
    ) -> None:
        layer = sampled_softmax_of(model)
        assert layer
        stored = dict(checkpoint.arrays("data/"))
        if not renumbering.has_item_ids(stored):
            raise DenseDemoError(
                f"{checkpoint.path} does not know its items' ids, since it was not saved with a file from "
                "`convert sequences`. Call densedemo.top_k in a program, or use `densedemo export`."
            )
        self._layer, self._k, self._ids = layer, k, ITEM_IDS.texts_in(stored)
        self._keys = {file.path: _keys_among(stored, file) for file in files}
        if (trained := provenance.schema_of(checkpoint)) and feeding.may_read(model, TIMES):
            for file in files:
                check_same_times(file.schema, file.path, trained, str(checkpoint.path))

    def warn_of_unknown_items(self) -> None:
        for path, keys in self._keys.items():
            if unknown := np.count_nonzero(keys == renumbering.UNKNOWN):
                console.warn(
                    f"The model does not know {unknown:,} of the {len(keys):,} items of {path}, and "
                    "leaves them out of the histories."
                )

    def renumbered(self, file: DataFile, samples: Samples) -> Samples:
        """Returns a file's samples with the checkpoint's keys."""
        return renumbering.renumbered(samples, self._keys[file.path])

    def run(self, trainer: Trainer, slices: Iterator[Nest]) -> Iterator[dict[str, Array]]:
        """A collective that yields the best keys for each of this process's batches."""
        layer, engine = self._layer, trainer.learner.context.engine
        for_model, for_ranking = tee(slices)
        for outputs, _, _ in trainer.predict(for_model):
            queries, seen = outputs["query"], layer.seen_in(next(for_ranking))
            keys, scores = ranked(engine, layer.table, queries, self._k, seen, layer.cosine)
            is_item = (scores > -np.inf) & queries.any(axis=1, keepdims=True)
            yield {"keys": keys, "scores": np.where(is_item, scores, 0), "is_item": is_item}

    def rows(self, samples: Samples, best: dict[str, Array]) -> pa.Table:
        """Returns a row for each of these users' best items, from the best on."""
        users, places = np.nonzero(best["is_item"])
        items, scores = best["keys"][users, places], best["scores"][users, places]
        columns = [
            as_texts(samples["ids"].take(users)),
            places + 1,
            as_texts(self._ids.take(items)),
            scores,
        ]
        return pa.table(columns, names=self.COLUMNS)


def _keys_among(stored: Mapping[str, Array], file: DataFile) -> Array:
    """Returns the checkpoint's key for each of a file's, and refuses a file that has none of its items."""
    if not file.schema.holds_sequences:
        raise DenseDemoError(
            f"a next-item model takes users' sequences, and {file.path} has none. Make such a file with "
            "`densedemo convert sequences`."
        )
    keys = renumbering.keys_among(stored, file.raw_ids())
    if (keys == renumbering.UNKNOWN).all():
        raise DenseDemoError(f"the model knows none of the items of {file.path}. Check --item.")
    return keys
