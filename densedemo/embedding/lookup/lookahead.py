"""Exchanges the next batch's keys during this batch's step.

A lookup takes part if its keys follow from the batch alone. The ops that route them are then copied
out of the step's graph, and run on the next batch before the step. Variables carry their results on:

    stage(next batch)   routes its keys, on this worker alone            -> the staged variables
    the step            looks up with the exchanged variables, and meanwhile
                        sends the staged headers and keys                -> the exchanged variables
    catch_up()          only sends them, for a step that had none before it

A lone worker sends nothing. It stages the keys themselves, so that their rows can be read from a disk.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, cached_property
from typing import ParamSpec, TypeVar

import tensorflow as tf

from densedemo.arrays import Nest, Tensor
from densedemo.comm.ordering import Arrival
from densedemo.embedding.lookup.carried import CarriedTensors
from densedemo.embedding.lookup.exchange import ExchangedKeys, Headers, KeyExchange
from densedemo.embedding.lookup.subgraph import Subgraph
from densedemo.kernels.routing import Route
from densedemo.runtime.devices import HOST

P = ParamSpec("P")
T = TypeVar("T")


class EarlyKeys:
    """One lookup's keys. Its step calls `exchanged`, `send_headers`, `send_keys` and `receive`."""

    def __init__(self, exchange: KeyExchange, route: Route, headers: Tensor, ops: Subgraph) -> None:
        self._exchange = exchange
        self._route = route
        self._ops = ops
        device = exchange.comm.devices.names[0]
        keys = tf.TensorSpec([None], tf.int64)
        self._staged_route = CarriedTensors(route.tensors, device)
        self._staged_headers = CarriedTensors(headers, HOST)
        self._route_and_keys = CarriedTensors((route.tensors, keys), device)
        self._headers = CarriedTensors(Headers(headers, headers), HOST)
        self._header_arrival: Arrival
        self._key_arrival: Arrival
        self._sent: tuple[Nest, Headers]

    def stage(self, inputs: Sequence[Tensor]) -> None:
        headers, *routed = self._ops(inputs)
        self._staged_headers.write(headers)
        self._staged_route.write(routed)

    def exchanged(self) -> ExchangedKeys:
        """Returns the keys that arrived a step ago. Their bad input is reported now, in its own step."""
        routed, keys = self._route_and_keys.read()
        headers = self._headers.read()
        self._exchange.report_bad_input(headers)
        return self._exchange.result(self._route.with_tensors(routed), headers, keys)

    def send_headers(self) -> None:
        self._header_arrival = self._exchange.comm.start_host_all_to_all(
            self._staged_headers.read()
        )

    def send_keys(self) -> None:
        headers = Headers(self._staged_headers.read(), self._header_arrival())
        routed = self._staged_route.read()
        outgoing = self._exchange.outgoing_keys(self._route.with_tensors(routed), headers)
        self._sent = routed, headers
        self._key_arrival = cache(self._exchange.comm.start_all_to_all(*outgoing))

    def upcoming(self) -> ExchangedKeys:
        """Waits for the keys of `send_keys` now, and not at the end of the step."""
        routed, headers = self._sent
        return self._exchange.result(self._route.with_tensors(routed), headers, self._key_arrival())

    def receive(self) -> None:
        routed, headers = self._sent
        self._route_and_keys.write((routed, self._key_arrival()))
        self._headers.write(headers)


class StagedKeys:
    """The keys of a lone worker's lookup in the next batch."""

    def __init__(self, keys: Sequence[Tensor], ops: Subgraph, device: str) -> None:
        self._ops = ops
        self.keys = CarriedTensors(list(keys), device)

    def stage(self, inputs: Sequence[Tensor]) -> None:
        self.keys.write(self._ops(inputs))


class Lookahead:
    """The early keys of one trace of a step, whose inputs are the placeholders of `batch`."""

    def __init__(self, batch: Nest) -> None:
        self._inputs = _tensors_of(batch)
        self._lookups: list[EarlyKeys] = []
        self._staged_keys: list[StagedKeys] = []

    def around(self, work: Callable[P, T]) -> Callable[P, T]:
        """Wraps a worker's part of the step, whose checks must be collected. The keys arrive at its end."""

        def looking_ahead(*args: P.args, **kwargs: P.kwargs) -> T:
            token = _current.set(self)
            try:
                result = work(*args, **kwargs)
            finally:
                _current.reset(token)
            for lookup in self._lookups:
                lookup.receive()
            return result

        return looking_ahead

    def register(self, exchange: KeyExchange, route: Route) -> EarlyKeys | None:
        """Makes a lookup take part, or returns None if its keys do not follow from the batch alone."""
        headers = exchange.write_headers(route)
        if ops := Subgraph.between(self._inputs, [headers, *tf.nest.flatten(route.tensors)]):
            self._lookups.append(EarlyKeys(exchange, route, headers, ops))
        return self._lookups[-1] if ops else None

    def upcoming(self, keys: Sequence[Tensor], device: str) -> list[Tensor] | None:
        """Returns what these keys will be in the next batch, or None if they do not follow from it alone."""
        if not (ops := Subgraph.between(self._inputs, keys)):
            return None
        self._staged_keys.append(StagedKeys(keys, ops, device))
        return list(self._staged_keys[-1].keys.read())

    def stage(self, batch: Nest) -> None:
        """Routes a batch's keys, for the next step or `catch_up` to send."""
        self._stage(*_tensors_of(batch))

    def catch_up(self) -> None:
        """A collective that exchanges the staged keys outside a step."""
        self._catch_up()

    @cached_property
    def _stage(self) -> Callable[..., None]:
        def stage(*inputs: Tensor) -> None:
            for lookup in self._lookups:
                lookup.stage(inputs)
            for keys in self._staged_keys:
                keys.stage(inputs)

        specs = [tf.TensorSpec(tensor.shape, tensor.dtype) for tensor in self._inputs]
        return tf.function(stage, autograph=False).get_concrete_function(*specs)

    @cached_property
    def _catch_up(self) -> Callable[..., None]:
        def send() -> None:
            for lookup in self._lookups:
                lookup.send_headers()
                lookup.send_keys()
                lookup.receive()

        return tf.function(send, autograph=False).get_concrete_function()


_current: ContextVar[Lookahead | None] = ContextVar("lookahead", default=None)


def current_lookahead() -> Lookahead | None:
    return _current.get()


def _tensors_of(batch: Nest) -> list[Tensor]:
    return [leaf for leaf in tf.nest.flatten(batch, expand_composites=True) if leaf is not None]
