"""Prometheus metrics, under the names that vLLM's dashboards know."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from time import monotonic
from typing import Literal, Protocol, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from bedplate import Delta, Stats
from bedplate_server.api.record import RequestRecord

State = Literal["unloaded", "loading", "ready", "asleep", "restarting", "failed"]
FailureKind = Literal["load", "worker", "replica"]

_LABELS = ["model_name"]
_BUCKETS_S = [step * 10**power / 1000 for power in range(6) for step in (1, 2.5, 5)]
_BUCKETS_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to a first token.",
    "inter_token_latency_seconds": "From a token to the next.",
    "time_per_output_token_seconds": "From a token to the next, under vLLM's earlier name.",
    "request_time_per_output_token_seconds": "A sequence's mean time from a token to the next.",
    "e2e_request_latency_seconds": "From arrival to a last token.",
    "request_queue_time_seconds": "From arrival to a first step, with any wait for the model.",
    "request_prefill_time_seconds": "From a first step to a first token.",
    "request_decode_time_seconds": "From a first token to a last.",
    "request_inference_time_seconds": "From a first step to a last token.",
    "request_prompt_tokens": "Tokens in a request's prompts.",
    "request_generation_tokens": "Tokens in a sequence's answer.",
    "request_max_num_generation_tokens": "Tokens in a request's longest answer.",
}
# Each name's field of `Stats`.
_GAUGES = {
    "num_requests_running": ("running", "Sequences in the running batch."),
    "lost_replicas": ("lost_replicas", "Replicas that have failed and are not back."),
}
_COUNTERS = {
    "prefix_cache_queries": ("prompt_tokens", "Prompt tokens that were looked up."),
    "prefix_cache_hits": ("cached_tokens", "Prompt tokens that the cache supplied."),
    "num_preemptions": ("preemptions", "Times that a sequence gave up its blocks."),
    "prompt_tokens": ("prompt_tokens", "Tokens in prompts."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "spec_decode_num_draft_tokens": ("drafted_tokens", "Draft tokens that a step checked."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens that were right."),
}


class Watched(Protocol):
    """A model, as a scrape reads it."""

    @property
    def name(self) -> str: ...

    @property
    def shown_state(self) -> State: ...

    @property
    def failures(self) -> Mapping[FailureKind, int]: ...

    @property
    def waiting(self) -> Collection[object]: ...

    def stats(self) -> Stats | None: ...


class Metrics(Collector):
    """One server's metrics. Requests record latencies, and each scrape reads the models' stats."""

    def __init__(self) -> None:
        self._models: Sequence[Watched] = ()
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._histograms = {
            name: Histogram(
                f"bedplate:{name}",
                meaning,
                _LABELS,
                registry=registry,
                buckets=_BUCKETS_S if name.endswith("seconds") else _BUCKETS_TOKENS,
            )
            for name, meaning in _HISTOGRAMS.items()
        }
        self.finished = Counter(
            "bedplate:request_success",
            "Sequences that ran to their end.",
            [*_LABELS, "finished_reason"],
            registry=registry,
        )
        self._failed = Counter(
            "bedplate:request_failure",
            "Requests that ended in an error or a disconnect.",
            [*_LABELS, "reason"],
            registry=registry,
        )

    def histogram(self, name: str, model_name: str) -> Histogram:
        return self._histograms[name].labels(model_name)

    def observe(self, record: RequestRecord) -> None:
        """Count a request that has ended."""
        name, started = record.model or "", record.ticket.started
        if record.error:
            self._failed.labels(name, record.error).inc()
        if started is None:
            return
        if record.prompt_tokens is not None:
            self.histogram("request_prompt_tokens", name).observe(record.prompt_tokens)
        if not record.is_simulated:
            self.histogram("request_queue_time_seconds", name).observe(started - record.arrival)
            if record.completion_tokens is None and not record.error:  # It has no tokens to time.
                elapsed_s = monotonic() - record.arrival
                self.histogram("e2e_request_latency_seconds", name).observe(elapsed_s)

    def render(self, models: Sequence[Watched]) -> bytes:
        self._models = models
        for model in models:
            for name in _HISTOGRAMS:
                self.histogram(name, model.name)  # so that it shows before the first request
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        found = [(model, model.stats()) for model in self._models]
        for family, rows in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, meaning) in rows.items():
                metric = family(f"bedplate:{name}", meaning, labels=_LABELS)
                for model, stats in found:
                    metric.add_metric([model.name], getattr(stats, field) if stats else 0)
                yield metric
        waiting = _gauge("num_requests_waiting", "Sequences that wait for a place, or their model.")
        cache = _gauge("kv_cache_usage_perc", "Share of the cache that sequences hold, 0 to 1.")
        states = _gauge("model_state", "1 for the state that the model is in.", "state")
        failures = CounterMetricFamily(
            "bedplate:model_failures", "Failed loads, and lost workers.", labels=[*_LABELS, "kind"]
        )
        for model, stats in found:
            name = model.name
            waiting.add_metric([name], len(model.waiting) + (stats.waiting if stats else 0))
            cache.add_metric([name], stats.used_blocks / (stats.total_blocks or 1) if stats else 0)
            for state in get_args(State):
                states.add_metric([name, state], state == model.shown_state)
            for kind in get_args(FailureKind):
                failures.add_metric([name, kind], model.failures.get(kind, 0))
        yield from (waiting, cache, states, failures)


def _gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"bedplate:{name}", meaning, labels=[*_LABELS, *labels])


class RequestTimer:
    """Records the latencies, length and finish reason of each sequence of one request."""

    def __init__(self, metrics: Metrics, model_name: str, record: RequestRecord) -> None:
        self._metrics, self._name, self._record = metrics, model_name, record
        names = "inter_token_latency_seconds", "time_per_output_token_seconds"
        self._gaps = [metrics.histogram(name, model_name) for name in names]
        self._first: dict[int, float] = {}
        self._latest: dict[int, float] = {}
        self._lengths: dict[int, int] = {}

    def record(self, choice: int, delta: Delta) -> None:
        if not delta.token_ids:  # The request only scored its prompt.
            return
        now, record = monotonic(), self._record
        length = self._lengths[choice] = self._lengths.get(choice, 0) + len(delta.token_ids)
        if delta.finish_reason:
            self._metrics.finished.labels(self._name, delta.finish_reason).inc()
            self._observe(request_generation_tokens=length)
        if record.is_simulated:  # A simulator's times say nothing about the device.
            return
        started = record.ticket.started or record.arrival
        if choice in self._latest:
            for histogram in self._gaps:
                histogram.observe(now - self._latest[choice])
        else:
            self._first[choice], record.first_token = now, record.first_token or now
            self._observe(
                time_to_first_token_seconds=now - record.arrival,
                request_prefill_time_seconds=now - started,
            )
        self._latest[choice] = now
        if delta.finish_reason:
            decode_s = now - self._first[choice]
            self._observe(
                e2e_request_latency_seconds=now - record.arrival,
                request_inference_time_seconds=now - started,
                request_decode_time_seconds=decode_s,
                request_time_per_output_token_seconds=decode_s / max(1, length - 1),
            )

    def end(self) -> None:
        if self._lengths:
            self._observe(request_max_num_generation_tokens=max(self._lengths.values()))

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self._metrics.histogram(name, self._name).observe(value)
