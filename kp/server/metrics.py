"""Prometheus metrics: the engine's statistics as they are when scraped, and what only the server sees."""

from collections.abc import Iterator
from dataclasses import fields

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from kp.request import Completion
from kp.server.service import Service

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics(Collector):
    def __init__(self, service: Service) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._service = service
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.errors = Counter("kp_errors", "Replies with an error's status", ["status"], registry=registry)
        self.broken_streams = Counter("kp_broken_streams", "Streams ended by an error", registry=registry)
        self.disconnects = Counter("kp_disconnects", "Requests whose client left", registry=registry)
        self._answers = Counter("kp_answers", "Finished answers", ["finish_reason"], registry=registry)
        self._first_token = Histogram(
            "kp_first_token_seconds",
            "From submission to the first token",
            buckets=_SECONDS,
            registry=registry,
        )
        self._next_token = Histogram(
            "kp_next_token_seconds",
            "An answer's mean time between tokens",
            buckets=_SECONDS,
            registry=registry,
        )

    def record(self, completion: Completion) -> None:
        usage = completion.usage
        self._answers.labels(completion.finish_reason).inc()
        self._first_token.observe(usage.first_token_seconds)
        if usage.completion_tokens > 1:
            self._next_token.observe(usage.decode_seconds / (usage.completion_tokens - 1))

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        service = self._service
        yield GaugeMetricFamily("kp_ready", "Whether requests are taken", service.state == "ok")
        yield GaugeMetricFamily("kp_open_requests", "Places taken in the queue", service.open_requests)
        yield CounterMetricFamily("kp_restarts", "Failures of the engine", service.restarts)
        if llm := service.llm:
            stats = llm.stats()
            for field in fields(stats):
                if about := field.metadata:
                    family = CounterMetricFamily if about["kind"] == "counter" else GaugeMetricFamily
                    yield family(f"kp_{field.name}", about["help"], getattr(stats, field.name))
