"""Counts a request's tokens and times them, for its reply, the log and the metrics."""

from dataclasses import dataclass, field

from sightserve.engines.contract import Accepted, Delta, Finished
from sightserve.server.exchange import Exchange
from sightserve.server.metrics import Metrics


@dataclass
class Usage:
    """So far."""

    prompt_tokens: int = 0
    image_tokens: int = 0
    cached_by_prompt: dict[int, int] = field(default_factory=dict)  # by the number of its first choice
    completion_by_choice: dict[int, int] = field(default_factory=dict)

    @property
    def cached_tokens(self) -> int:
        return sum(self.cached_by_prompt.values())

    @property
    def completion_tokens(self) -> int:
        return sum(self.completion_by_choice.values())

    def add_prompt(self, accepted: Accepted, first_choice: int) -> None:
        self.prompt_tokens += accepted.prompt_tokens
        self.image_tokens += accepted.image_tokens
        self.cached_by_prompt[first_choice] = 0

    def add(self, event: Delta | Finished) -> None:
        self.completion_by_choice[event.choice] = event.completion_tokens
        if event.choice in self.cached_by_prompt:  # the other choices copy from the first
            self.cached_by_prompt[event.choice] = event.cached_tokens


class Meter:
    """Counts what the engine has done, which a stream's reader may be behind."""

    def __init__(self, metrics: Metrics, exchange: Exchange) -> None:
        self._metrics, self._exchange = metrics, exchange
        self._usage = Usage()
        self._last_heard: dict[int, float] = {}  # by choice

    def count_prompt(self, accepted: Accepted, first_choice: int) -> None:
        self._usage.add_prompt(accepted, first_choice)
        self._metrics.prompt_tokens.inc(accepted.prompt_tokens)

    def count(self, event: Delta | Finished) -> None:
        metrics, usage = self._metrics, self._usage
        num_new = event.completion_tokens - usage.completion_by_choice.get(event.choice, 0)
        metrics.generation_tokens.inc(num_new)
        if usage.cached_by_prompt.get(event.choice) == 0:
            metrics.cached_tokens.inc(event.cached_tokens)
        usage.add(event)
        if isinstance(event, Finished):
            metrics.successes[event.reason].inc()
            self._exchange.notes["finish_reason"] = event.reason
        if not self._exchange.ticket.is_background:  # which sleeps on purpose
            self._time(event, num_new)

    def note_totals(self) -> None:
        if self._usage.prompt_tokens:
            names = ("prompt_tokens", "cached_tokens", "completion_tokens")
            self._exchange.notes |= {name: getattr(self._usage, name) for name in names}

    def _time(self, event: Delta | Finished, num_new: int) -> None:
        metrics, seconds = self._metrics, self._exchange.seconds
        if event.choice in self._last_heard:
            for _ in range(num_new):  # tokens that come together share the gap
                metrics.between_tokens.observe((seconds - self._last_heard[event.choice]) / num_new)
        else:
            metrics.first_token.observe(seconds)
            self._exchange.notes.setdefault("first_token_seconds", round(seconds, 3))
        self._last_heard[event.choice] = seconds
        if isinstance(event, Finished):
            metrics.latency.observe(seconds)
            metrics.queue_time.observe(max(seconds - event.running_seconds, 0))
