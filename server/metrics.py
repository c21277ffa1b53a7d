"""What `/metrics` shows. Where vLLM has the same measure, it has the same name."""

from collections.abc import Iterator

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from sightserve.engines.contract import Engine, Load, Tally
from sightserve.server.admission import Admission

PREFIX = "sightserve:"
SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]
TALLIES: dict[Tally, str] = {
    "accepted_draft_tokens": "Drafted tokens that proved right",
    "drafted_tokens": "Guessed tokens that were computed",
    "engine_restarts": "Times that the engine came back after dying or hanging",
    "forced_tokens": "Generated tokens that a grammar left no choice in",
    "mm_cache_hits": "Tiles that needed no encoding",
    "mm_cache_queries": "Tiles in prompts",
    "num_preemptions": "Times that an answer gave up its slot",
    "prefix_cache_hits": "Prompt tokens found in the KV cache, for each answer",
    "prefix_cache_queries": "Prompt tokens, for each answer",
}

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]


class Metrics(Collector):
    def __init__(self, model: str, engine: Engine, admission: Admission) -> None:
        self._model, self._engine, self._admission = model, engine, admission
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, as in usage").labels(model)
        self.cached_tokens = self._counter("cached_tokens", "Cached prompt tokens, as in usage").labels(model)
        self.generation_tokens = self._counter("generation_tokens", "Generated tokens").labels(model)
        successes = self._counter("request_success", "Finished answers", "finished_reason")
        self.successes = {reason: successes.labels(model, reason) for reason in ("stop", "length")}
        self._failures = self._counter("request_failure", "Requests that ended in an error", "code")
        self._requests = self._counter("http_requests", "HTTP requests", "route", "status")

        self.first_token = self._histogram("time_to_first_token_seconds", "From arrival to the first text")
        self.between_tokens = self._histogram("inter_token_latency_seconds", "From one token to the next")
        self.queue_time = self._histogram("request_queue_time_seconds", "From arrival to getting a slot")
        self.latency = self._histogram("e2e_request_latency_seconds", "From arrival to the last token")

    @property
    def load(self) -> Load:
        """Answers whose media are still being fetched or prepared count as waiting."""
        running = (self._engine.load or Load()).running
        num_open = self._admission.live.answers + self._admission.background.answers
        return Load(running, max(num_open - running, 0))

    def count_request(self, route: str, status: int, error_code: str | None) -> None:
        self._requests.labels(self._model, route, status).inc()
        if error_code:
            self._failures.labels(self._model, error_code).inc()

    def collect(self) -> Iterator[Metric]:
        engine, load = self._engine, self.load
        for name, meaning, value in (
            ("num_requests_running", "Answers that hold a slot", load.running),
            ("num_requests_waiting", "Answers that are being prepared, or wait for a slot", load.waiting),
            ("kv_cache_usage_perc", "Share of the KV cache that running answers hold", engine.kv_usage),
            ("held_request_bytes", "Bodies and media of open requests", self._admission.live.num_bytes),
            ("engine_up", "Whether requests can be served", engine.load is not None),
            ("replicas_up", "Engines that can serve", engine.num_replicas),
        ):
            gauge = GaugeMetricFamily(PREFIX + name, meaning, labels=["model_name"])
            gauge.add_metric([self._model], value)
            yield gauge
        for name, meaning in TALLIES.items():
            counter = CounterMetricFamily(PREFIX + name, meaning, labels=["model_name"])
            counter.add_metric([self._model], engine.totals[name])
            yield counter

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, meaning, ["model_name", *labels], registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        histogram = Histogram(PREFIX + name, meaning, ["model_name"], registry=self.registry, buckets=SECONDS)
        return histogram.labels(self._model)
