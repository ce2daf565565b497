"""What the server tells Prometheus."""

from collections.abc import Callable, Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from densedemo.serving.server.versions import Versions

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics(Collector):
    """No label takes its value from a request, so clients cannot make it grow."""

    def __init__(self, versions: Versions, in_progress: Callable[[], int]) -> None:
        self._versions, self._in_progress = versions, in_progress
        self._registry = registry = prometheus.CollectorRegistry()
        self.requests = prometheus.Counter(
            "densedemo_requests", "Requests to predict.", ["protocol", "status"], registry=registry
        )
        self.seconds = prometheus.Histogram(
            "densedemo_request_seconds",
            "The time of those that were answered.",
            ["protocol"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batches = prometheus.Histogram(
            "densedemo_batch_requests",
            "The requests in each batch.",
            buckets=[2**i for i in range(9)],
            registry=registry,
        )
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        versions = self._versions
        yield GaugeMetricFamily(
            "densedemo_requests_in_progress", "Read, queued or running.", self._in_progress()
        )
        yield CounterMetricFamily("densedemo_updates", "Updates applied.", versions.updates_applied)
        yield GaugeMetricFamily(
            "densedemo_skipped", "Versions and updates that cannot be used.", len(versions.skipped)
        )
        yield GaugeMetricFamily(
            "densedemo_updates_waiting", "Updates that do not follow yet.", len(versions.waiting)
        )
        if model := versions.model:
            yield GaugeMetricFamily(
                "densedemo_model_version", "The version that is served.", model.version
            )
        if model and (manifest := model.manifest):
            yield GaugeMetricFamily(
                "densedemo_model_step", "Its training step, with updates.", manifest.step
            )
            yield InfoMetricFamily("densedemo_model", "Its checkpoint.", {"state": manifest.state})
