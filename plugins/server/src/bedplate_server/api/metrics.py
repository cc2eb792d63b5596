"""Prometheus metrics, under the names that vLLM's dashboards know."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bedplate import AsyncEngine, Delta

_LABELS = ["model_name"]
_BUCKETS_S = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """One server's metrics. Requests record latencies, and each scrape reads the engine's stats."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.model_name = ""
        self.is_simulated = engine.plan.config.settings.simulate
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self.first_token = self._histogram("time_to_first_token", "From arrival to a first token.")
        self.next_token = self._histogram("time_per_output_token", "From a token to the next.")
        self.last_token = self._histogram("e2e_request_latency", "From arrival to a last token.")
        self.finished = Counter(
            "bedplate:request_success",
            "Sequences that ran to their end.",
            [*_LABELS, "finished_reason"],
            registry=self._registry,
        )

    def render(self) -> bytes:
        for histogram in (self.first_token, self.next_token, self.last_token):
            histogram.labels(self.model_name)  # so that it shows before the first request
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        cache_use = stats.used_blocks / (stats.total_blocks or 1)
        gauges = [
            ("num_requests_running", stats.running, "Sequences in the running batch."),
            ("num_requests_waiting", stats.waiting, "Sequences that wait for a place in it."),
            ("kv_cache_usage_perc", cache_use, "Share of the cache that sequences hold, 0 to 1."),
        ]
        counters = [
            ("prefix_cache_queries", stats.prompt_tokens, "Prompt tokens that were looked up."),
            ("prefix_cache_hits", stats.cached_tokens, "Prompt tokens that the cache supplied."),
            ("num_preemptions", stats.preemptions, "Times that a sequence gave up its blocks."),
            ("prompt_tokens", stats.prompt_tokens, "Tokens in prompts."),
            ("generation_tokens", stats.generated_tokens, "Tokens generated."),
        ]
        for family, rows in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, value, meaning in rows:
                metric = family(f"bedplate:{name}", meaning, labels=_LABELS)
                metric.add_metric([self.model_name], value)
                yield metric

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(
            f"bedplate:{name}_seconds",
            meaning,
            _LABELS,
            registry=self._registry,
            buckets=_BUCKETS_S,
        )


class RequestTimer:
    """Records the latencies and finish reason of each sequence of one request."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._name = metrics.model_name
        self._next_token = metrics.next_token.labels(self._name)
        self._arrival = monotonic()
        self._latest: dict[int, float] = {}

    def record(self, choice: int, delta: Delta) -> None:
        metrics = self._metrics
        if not delta.token_ids:  # The request only scored its prompt.
            return
        if delta.finish_reason:
            metrics.finished.labels(self._name, delta.finish_reason).inc()
        if metrics.is_simulated:  # A simulator's times say nothing about the device.
            return
        now = monotonic()
        if choice in self._latest:
            self._next_token.observe(now - self._latest[choice])
        else:
            metrics.first_token.labels(self._name).observe(now - self._arrival)
        self._latest[choice] = now
        if delta.finish_reason:
            metrics.last_token.labels(self._name).observe(now - self._arrival)
