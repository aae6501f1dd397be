"""The service's figures, in Prometheus's format."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tokenmill_serve.backend import Order, Progress
from tokenmill_serve.board import Board

_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)]
_GAUGES = {
    "running": ("running_requests", "Choices in the batch"),
    "waiting": ("waiting_requests", "Choices that wait for room in the batch or the cache"),
    "kv_used": ("kv_cache_usage_ratio", "The share of the KV cache that running requests hold"),
}


class Metrics:
    def __init__(self, board: Board, version: Callable[[], str]) -> None:
        self._board, self._version, self.registry = board, version, CollectorRegistry()
        self.registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"tokenmill_{name}", meaning, labels, registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            name = f"tokenmill_{name}_seconds"
            return Histogram(name, meaning, buckets=_SECONDS, registry=self.registry)

        self.errors = counter("errors", "Refusals and failures, also within a stream", "status")
        self._requests = counter("requests", "Requests that an engine began to answer")
        self._tokens = counter(
            "tokens", "Of kind prompt, cached (part of prompt) or generated", "kind"
        )
        self._first_token = seconds("time_to_first_token", "From the front, queueing included")
        self._inter_token = seconds("inter_token", "Each request's mean time between tokens")

    def count(self, order: Order, before: Progress | None, now: Progress, seconds: float) -> None:
        """`seconds` have passed since the order was made."""
        if before is None:
            self._requests.inc()
            self._tokens.labels("prompt").inc(sum(map(len, order.prompts)))
            self._first_token.observe(seconds - now.seconds_since_first)
        self._tokens.labels("generated").inc(now.tokens - (before.tokens if before else 0))
        self._tokens.labels("cached").inc(
            now.cached_tokens - (before.cached_tokens if before else 0)
        )
        if now.done and now.tokens > order.choices:
            self._inter_token.observe(now.seconds_since_first / (now.tokens / order.choices - 1))

    def collect(self) -> Iterator[Metric]:
        reports = self._board.reports()
        able = sum(report.can_serve for report in reports.values())
        yield GaugeMetricFamily("tokenmill_replicas", "Replicas that can answer", able)
        version = GaugeMetricFamily(
            "tokenmill_model_info", "What is in service", labels=["version"]
        )
        version.add_metric([self._version()], 1)
        yield version
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            field: GaugeMetricFamily(f"tokenmill_{name}", meaning, labels=["replica"])
            for field, (name, meaning) in _GAUGES.items()
        }
        families["preemptions"] = CounterMetricFamily(
            "tokenmill_preemptions", "Requests put back for lack of cache", labels=["replica"]
        )
        for field, family in families.items():
            for replica, report in reports.items():
                family.add_metric([replica], getattr(report, field))
            yield family
