"""The evaluation samples of a `Reader`, or of any source of files."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import keras
import numpy as np

from densedemo.arrays import Array, Nest
from densedemo.data.batches.files import FileBatches
from densedemo.data.batches.sequences import SequenceBatches
from densedemo.data.converters import kept
from densedemo.data.features import Bucketized, Feature, Input, Label, Number, Renumbered
from densedemo.data.names import folded
from densedemo.data.renumbering import UNKNOWN
from densedemo.data.samples import Bags, Samples
from densedemo.data.schema import ITEM_IDS
from densedemo.data.texts import as_texts
from densedemo.errors import DenseDemoError
from densedemo.runtime.group import ProcessGroup
from densedemo.training.analysis.data import (
    SHUFFLE,
    ColumnReader,
    KeyReader,
    Listener,
    aligned_lists,
    spelled,
)
from densedemo.training.inputs.key_sources import features_by_table
from densedemo.training.inputs.reader import BatchSource


class StoredData:
    """An `EvaluationData`. Of each `ranked_among` samples, its readers see only the first."""

    def __init__(
        self, comm: ProcessGroup, source: BatchSource, batch_size: int, ranked_among: int
    ) -> None:
        self._ranked_among = ranked_among
        self._comm, self._source, self._batch_size = comm, source, batch_size
        self._batches, self._schema = source.batches, source.schema

    def batches(self, listener: Listener | None = None) -> Iterator[Nest]:
        def heard(samples: Samples) -> Samples:
            if listener and len(samples["keys"]):
                listener(self._with_texts(samples))
            return {name: column for name, column in samples.items() if name != "ids"}

        if isinstance(self._batches, FileBatches | SequenceBatches):
            stored = self._batches.eval_batches(self._batch_size, with_ids=bool(listener))
        else:
            stored = self._batches.eval_batches(self._batch_size)
        return self._source.as_batches(map(heard, stored))

    def column(self, name: str) -> ColumnReader:
        item = self._find(name, [*self._schema.inputs, *self._schema.labels])
        if not (item is None or _is_one_value(item, self._schema.nnz)):
            raise kept.holds_lists(name)
        texts = list(map(folded, self._source.kept_columns or [self._schema.id_column or ""]))
        if folded(name) in texts:
            place = texts.index(folded(name))
            return ColumnReader(lambda samples: samples["texts"][place], _is_number(item))
        if item is None:
            raise DenseDemoError(
                f"{self._batches.name} has no column {name!r}: it has {self._schema.describe()}. To "
                "slice by another, give the log itself, or convert it with that --id_column."
            )
        values = self._values_of(item)
        return ColumnReader(
            lambda samples: spelled(values(samples)),
            _is_number(item) and not isinstance(item, Feature),
        )

    def keys(self, name: str, model: keras.Model) -> KeyReader:
        schema = self._schema
        if not isinstance(feature := self._find(name, schema.features), Feature):
            names = ", ".join(map(schema.title_of, schema.features))
            raise DenseDemoError(f"unseen:{name} needs a feature with keys. Those are {names}.")
        place = schema.features.index(feature)
        lookups = features_by_table(model, schema)
        tables = [table for table, each in lookups.items() if any(place in some for some in each)]

        def read(samples: Samples) -> Bags:
            if feature.is_list:
                return samples[schema.list_names[place - schema.slots]]
            keys = samples["keys"][:, place]
            return Bags(keys.ravel(), np.full(len(keys), schema.nnz))

        return KeyReader(read, tables)

    def inputs_to_shuffle(self) -> list[list[str]]:
        schema, title = self._schema, self._schema.title_of
        lists = dict(zip(map(title, schema.list_features), schema.list_names, strict=True))
        batches = self._files().eval_batches(self._batch_size)
        lengths = ({name: samples[lists[name]].lengths for name in lists} for samples in batches)
        return [
            *([title(feature)] for feature in schema.single_features),
            *(aligned_lists(self._comm, lengths) if lists else []),
            *([title(number)] for number in schema.numbers),
        ]

    def shuffled(self, names: Sequence[str]) -> Iterator[Nest]:
        schema, files = self._schema, self._files()

        def mixed(samples: Samples, others: Samples) -> Samples:
            for slot, feature in enumerate(schema.single_features):
                if schema.title_of(feature) in names:
                    samples["keys"][:, slot] = others["keys"][:, slot]
            for array, feature in zip(schema.list_names, schema.list_features, strict=True):
                if schema.title_of(feature) in names:
                    arrays = filter(None, (array, schema.weights_names.get(feature.name)))
                    samples |= {each: others[each] for each in arrays}
            for number, place in zip(schema.numbers, schema.float_places.values(), strict=True):
                if schema.title_of(number) in names:
                    samples["floats"][:, place] = others["floats"][:, place]
            return samples

        donors = files.permuted_eval_batches(self._batch_size, SHUFFLE)
        return self._source.as_batches(map(mixed, files.eval_batches(self._batch_size), donors))

    def _files(self) -> FileBatches:
        if not isinstance(self._batches, FileBatches):
            raise DenseDemoError(
                f"the importance of features needs samples with labels, and {self._batches.name} has "
                "held-out items to rank."
            )
        if self._batches.evaluates_on_shards:
            raise DenseDemoError(
                "the importance of features draws on all samples, and a process reads only its own shards. "
                "Name the files to evaluate on as eval_files."
            )
        return self._batches

    def _with_texts(self, samples: Samples) -> Samples:
        if (group := self._ranked_among) > 1:
            return {name: column[::group] for name, column in samples.items()}
        if "ids" not in samples:
            return samples
        ids, count = samples["ids"], len(self._source.kept_columns)
        return samples | {"texts": kept.split(ids, count) if count else [as_texts(ids)]}

    def _find(self, name: str, items: Sequence[Input | Label]) -> Input | Label | None:
        spellings = {
            folded(each): item for item in items for each in (item.column or "", item.name)
        }
        return spellings.get(folded(name))

    def _values_of(self, item: Input | Label) -> Callable[[Samples], Array]:
        """Returns what a data file still knows of a column's values. Of a hashed id, that is its key."""
        schema = self._schema
        if isinstance(item, Label) and item.is_key:
            ids = ITEM_IDS.texts_in(self._batches.raw_ids)

            def held_out(samples: Samples) -> Array:
                keys = samples["labels"][:, 0]
                return np.where(
                    keys == UNKNOWN, "(unknown)", np.array(as_texts(ids.take(keys)), str)
                )

            return held_out
        if isinstance(item, Label):
            return lambda samples: schema.label_columns(samples)[item.name][:, 0]
        if isinstance(item, Number):
            place = schema.float_places[item.name].start
            return lambda samples: item.as_in_the_log(samples["floats"][:, place])
        assert isinstance(item, Feature)
        slot = schema.features.index(item)
        if isinstance(item.rule, Renumbered):
            names = self._batches.raw_ids[item.rule.array]
        elif isinstance(item.rule, Bucketized):
            bounds = pairwise(f"{edge:.9g}" for edge in (-np.inf, *item.rule.edges, np.inf))
            names = np.array(["", *(f"[{low}, {high})" for low, high in bounds)])
        elif item.rule:
            return lambda samples: np.char.add("key ", samples["keys"][:, slot, 0].astype(str))
        else:
            return lambda samples: samples["keys"][:, slot, 0]
        return lambda samples: names[samples["keys"][:, slot, 0]]


def _is_one_value(item: Input | Label, nnz: int) -> bool:
    if isinstance(item, Feature):
        return not item.is_list and nnz == 1
    return isinstance(item, Label) or (isinstance(item, Number) and not item.length)


def _is_number(item: Input | Label | None) -> bool:
    if isinstance(item, Feature):
        return isinstance(item.rule, Bucketized)
    return isinstance(item, Number) or (isinstance(item, Label) and item.is_real)
