"""Traces a trained model, with its tables and converter, into a SavedModel."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import keras
import msgspec
import numpy as np
import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.checkpoint import contents, provenance, restoring, vocabularies
from densedemo.checkpoint.contents import dense_weights
from densedemo.checkpoint.format.reader import Checkpoint
from densedemo.data.schema import TIMES
from densedemo.embedding.anchor import tables_of
from densedemo.embedding.engine import Engine
from densedemo.embedding.placeholder import answered_by
from densedemo.embedding.table import Table
from densedemo.errors import DenseDemoError
from densedemo.kernels.requests import Request
from densedemo.layers.fusion import stock_ops_only
from densedemo.layers.preprocessing import layers_in
from densedemo.layers.sampled_softmax import sampled_softmax_of
from densedemo.serving import probes, signatures, tables, trained, updates
from densedemo.serving.best_items import BestItems
from densedemo.serving.external.tables import ExternalTables
from densedemo.serving.frozen import FrozenTables
from densedemo.serving.manifest import ATTACH, MARK, UPDATE, Traits
from densedemo.serving.options import DEFAULT_TOP_K, Options
from densedemo.serving.outputs import named_outputs
from densedemo.serving.ranking import Ranking, shaped
from densedemo.serving.signatures import Columns, Inputs, RawValues
from densedemo.serving.user_once import Candidates, UserOnce
from densedemo.training.inputs import feeding

Outputs = dict[str, Tensor]


class ServedModel:
    """A checkpoint's model, whose lookups go to whole tables.

    Attributes:
        signatures: the inputs of each one that takes samples, apart from `rank`.
        raw: how the model takes a log's values, if its data was converted.
        ranking: the inputs of `rank`, if it has that signature.
        best_items: what ranks the table, if it is a next-item model.
    """

    def __init__(self, engine: Engine, checkpoint: Checkpoint, options: Options) -> None:
        self.checkpoint = checkpoint
        self._options = options
        schema = provenance.schema_of(checkpoint)
        rebuilt = trained.rebuild(engine.comm, checkpoint, schema, options.model, options.inputs)
        self._model = rebuilt.model
        if schema and schema.item_times and not feeding.may_read(self._model, TIMES):
            schema = replace(schema, source={**schema.source, "times": False})
        self.schema = schema
        is_raw = schema and schema.is_converted
        self.raw = (
            RawValues(schema, dict(checkpoint.arrays("data/"))) if schema and is_raw else None
        )
        if options.candidate and not self.raw:
            raise DenseDemoError(
                f"--candidate names columns of a log, and {checkpoint.path} was not trained on one."
            )
        self.ranking = (
            Ranking(self.raw, options.candidate) if self.raw and options.candidate else None
        )
        self.best_items = self._best_items()
        self._gives_logits = rebuilt.gives_logits or options.logits
        restoring.check_fits(engine, checkpoint, self._model, None, same_rows=False)
        self._weights = list(dense_weights(self._model).values())
        if self._model is options.model:
            self._dense = _saved_beside(checkpoint, self._model, self._weights)
        else:
            restoring.assign_arrays(checkpoint, self._model, None)
            self._dense = [weight.value for weight in self._weights]
        self._initializers = contents.initializers_in(checkpoint.manifest)
        self.state = self.state_in(options.quantize)
        self.signatures = signatures.all_inputs(self._model, schema, self.raw, rebuilt.inputs)
        self._graphs: dict[object, Callable[..., Outputs]] = {}
        self._default = self._trace("serving_default")

    def _best_items(self) -> BestItems | None:
        layer, options = sampled_softmax_of(self._model), self._options
        if layer and options.candidate:
            raise DenseDemoError("a next-item model ranks all items. Leave out --candidate.")
        ids, k = self.raw.ids if self.raw else {}, options.top_k or DEFAULT_TOP_K
        best = BestItems(layer, self.schema, ids, k) if layer else None
        if options.top_k and not (best and best.keys):
            raise DenseDemoError(
                "--top_k needs a model with a SampledSoftmax, whose table is fixed or was trained on a file "
                "from `convert sequences`."
            )
        return best

    def state_in(self, quantize: str | None) -> updates.ServedState:
        """Returns the dense weights and the tables, with the rows stored as `quantize` says."""
        options, checkpoint, of_model = (
            self._options,
            self.checkpoint,
            tables_of(self._model.weights),
        )
        updatable = options.updatable or options.is_external or bool(options.since)
        stored: tables.Tables
        if options.is_external:
            stored = ExternalTables(checkpoint, of_model, quantize)
        else:
            stored = FrozenTables(checkpoint, of_model, quantize, updatable)
        form = f" in {quantize}" * bool(quantize) + " with external tables" * options.is_external
        return updates.ServedState(checkpoint, self._dense, stored, form, updatable)

    def outputs(
        self,
        x: Nest,
        state: updates.ServedState,
        strict: bool,
        change: Callable[[Request[Table]], Request[Table]] = lambda r: r,
        once: tuple[UserOnce, Candidates] | None = None,
    ) -> Outputs:
        """Runs the model on this state. `change` gets each request before its table does.

        With `strict`, a key outside a fixed table is an error. With `once`, its model runs instead.
        """
        (dense, held, _), best = state.read(), self.best_items
        x = best.checked(x) if best else x

        def answer(request: Request[Table]) -> Tensor:
            request = change(request)
            rows, found = state.tables.find(request.table, request.keys, held)
            return tables.answer(
                request, rows, found, self._initializers[request.table.name], strict
            )

        with (
            stock_ops_only(),
            once[0].ranking(once[1], answer) if once else answered_by(answer),
            keras.StatelessScope(list(zip(self._weights, dense, strict=True))),
        ):
            model = once[0].model if once else self._model
            output = model(feeding.inputs_for(model, x), training=False)
            if best and isinstance(output, Mapping) and "query" in output:
                find = partial(state.tables.find, best.layer.table, held=held)
                return best.outputs(output["query"], x, find)
        return named_outputs(output, self._gives_logits, self.schema)

    def takes(self, signature: str, request: Columns) -> bool:
        """Returns whether a signature answers this request."""
        with suppress(*probes.REFUSALS):
            if signature == "rank":
                return bool(self._rank(self._user_once, request))
            inputs = self.signatures[signature]
            return bool(self.outputs(inputs.prepare(request), self.state, inputs.is_strict))
        return False

    def write(self, folder: Path) -> tuple[dict[str, Traits], list[str]]:
        """Writes the SavedModel. Returns the traits of its signatures, and lines that describe it."""
        default = self.signatures["serving_default"]
        functions = {
            name: self._default if inputs is default else self._trace(name)
            for name, inputs in self.signatures.items()
        }
        is_built_in = "run" in self.checkpoint.manifest.notes and not self._options.model
        by_sample = is_built_in or probes.scores_each_sample_alone(
            partial(self.outputs, state=self.state, strict=False), self.signatures["keys"]
        )
        traits = {
            n: Traits(bool(self.schema) or by_sample, by_sample and not i.ragged, i.ragged, i.lists)
            for n, i in self.signatures.items()
        }
        outputs = dict(sorted(self._default.structured_outputs.items()))
        lines = [f"Inputs: {_with_types(default.specs)}", f"Outputs: {_with_types(outputs)}"]
        lines += [
            f"The input {n} is the column {column!r}." for n, column in default.renamed.items()
        ]
        if ranking := self.ranking:
            rank = tf.function(partial(self._rank, self._user_once), autograph=False)
            functions["rank"] = rank.get_concrete_function(ranking.specs)
            traits["rank"] = Traits(lists=default.lists, candidates=ranking.candidates)
            if not self._user_once:
                lines.append(
                    "This model cannot be taken apart, so `rank` only hashes the user's ids once."
                )
        if self.schema and self.schema.kind == "criteo":
            for name in traits.keys() & {"serving_default", "rank"}:
                traits[name] = msgspec.structs.replace(traits[name], is_hexadecimal=True)
        if not by_sample:
            lines.append(
                "A score may depend on the other samples of its batch, so requests must not be batched."
            )
        lines.append(f"Signatures: {', '.join(functions)}")
        if self._options.updatable or self._options.is_external:
            functions[UPDATE] = self.state.update_signature(self.fingerprint())
        if isinstance(self.state.tables, ExternalTables):
            functions[ATTACH] = self.state.tables.attach_signature()
            self.state.tables.detach()
        root = tf.Module()
        setattr(root, MARK, tf.Variable(True, False))
        root.state = self.state.variables
        root.ids = list(self.raw.known_ids.values()) if self.raw else []
        root.others = list(self._default.variables)  # such as seeds, and the items' ids
        root.vocabularies = [
            layer.lookup_table for layer in layers_in(self._model) if hasattr(layer, "lookup_table")
        ]
        no_gradients = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, str(folder), functions, no_gradients)
        return traits, lines

    def fingerprint(self) -> str:
        """Returns a digest of all in the model that no update can change."""
        specs = self.signatures["serving_default"].specs
        names = sorted(specs), sorted(self._default.structured_outputs)
        tokens = [array.tobytes() for array in vocabularies.arrays_of(self._model).values()]
        return updates.fingerprint(self._default, [repr(names).encode(), *tokens])

    def _trace(self, signature: str) -> tf.types.experimental.ConcreteFunction:
        inputs: Inputs = self.signatures[signature]

        def serve(request: Columns) -> Outputs:
            outputs = self._shared_outputs(inputs.prepare(request), inputs.is_strict)
            return {inputs.only: outputs[inputs.only]} if inputs.only else outputs

        return tf.function(serve, autograph=False).get_concrete_function(inputs.specs)

    def _shared_outputs(self, x: Nest, strict: bool) -> Outputs:
        """Returns `outputs` from a graph that all signatures with batches of this form share."""
        is_given = [value is not None for value in tf.nest.flatten(x)]
        specs = tf.nest.map_structure(lambda v: v if v is None else tf.type_spec_from_value(v), x)
        form = strict, repr(keras.tree.flatten_with_path(specs))

        def run(*given: Tensor) -> Outputs:
            values = iter(given)
            flat = [next(values) if is_there else None for is_there in is_given]
            return self.outputs(tf.nest.pack_sequence_as(specs, flat), self.state, strict)

        graph = self._graphs.setdefault(form, tf.function(run, autograph=False))
        return graph(*(value for value in tf.nest.flatten(x) if value is not None))

    def _rank(self, user_once: UserOnce | None, request: Columns) -> Outputs:
        assert self.ranking and self.raw
        x, candidates, shape = self.ranking.prepare(request)
        once = (user_once, candidates) if user_once else None
        return shaped(self.outputs(x, self.state, not self.raw.known_ids, once=once), shape)

    @cached_property
    def _user_once(self) -> UserOnce | None:
        assert self.ranking and self.raw
        return probes.rewired(self._model, self.raw, self.ranking, self._rank)


def _saved_beside(
    checkpoint: Checkpoint, model: keras.Model, weights: list[keras.Variable]
) -> list[tf.Variable]:
    """Returns new variables with the checkpoint's dense weights, so that a program's model keeps its own."""
    arrays = (array for _, array in checkpoint.arrays("weights/"))
    saved = {id(weight): array for weight, array in zip(weights, arrays, strict=True)}
    for layer in layers_in(model):
        is_copied = isinstance(layer, keras.layers.Normalization)  # it computes with copies
        if is_copied and not all(np.array_equal(w.numpy(), saved[id(w)]) for w in layer.weights):
            raise DenseDemoError(
                f"layer {layer.name!r} is adapted otherwise than in {checkpoint.path}. Restore that "
                "checkpoint into the model first."
            )
    return [tf.Variable(tf.cast(saved[id(w)], w.value.dtype), False) for w in weights]


def _with_types(tensors: Mapping[str, tf.TensorSpec]) -> str:
    return ", ".join(f"{name} ({tensor.dtype.name})" for name, tensor in tensors.items())
