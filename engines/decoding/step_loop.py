"""One step of all running requests: schedule, run, record."""

import logging
from collections.abc import Iterable

from sightserve.engines.contract import Event, Failed, Load
from sightserve.engines.decoding.choice import Choice
from sightserve.engines.decoding.encoder_cache import EncoderCache
from sightserve.engines.decoding.scheduler import Chunk, Plan, Scheduler
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.errors import EngineError, RequestError
from sightserve.engines.runner import Row, Runner
from sightserve.engines.tiles import Floats, ids_of

Addressed = tuple[str, Event]  # with its request's id

log = logging.getLogger(__name__)


def failure(error: Exception) -> Failed:
    """Only errors that were written for users reach them."""
    if isinstance(error, RequestError | EngineError):
        return Failed(error)
    log.error("A request failed in the engine", exc_info=error)
    return Failed(EngineError("The engine failed on this request. The server's log has the details."))


class StepLoop:
    def __init__(self, runner: Runner, encoder_cache_bytes: int) -> None:
        self._runner = runner
        self._encoder_cache = EncoderCache(encoder_cache_bytes, runner.traits.hidden_size)
        self._scheduler = Scheduler(runner.traits, self._encoder_cache)
        self._choices: dict[Sequence, Choice] = {}

    @property
    def load(self) -> Load:
        return self._scheduler.load

    @property
    def has_work(self) -> bool:
        return bool(self._choices)

    def add(self, choices: list[Choice]) -> None:
        for choice in choices:
            self._choices[choice.sequence] = choice
            self._scheduler.add(choice.sequence)

    def cancel(self, request_id: str) -> None:
        for sequence in [sequence for sequence in self._choices if sequence.request_id == request_id]:
            self._drop(sequence)

    def step(self) -> list[Addressed]:
        plan = self._scheduler.plan()
        for move in plan.moves:
            self._runner.keep(*move)
        try:
            self._encode(plan)
        except Exception as error:
            return self._fail(plan.encoding_for, error)
        try:
            logits = self._runner.run([self._row(chunk) for chunk in plan.chunks]) if plan.chunks else {}
        except Exception as error:
            return self._fail([chunk.sequence for chunk in plan.chunks], error)

        for chunk in plan.chunks:
            self._scheduler.record(chunk, logits[chunk.slot])
        ready = [(sequence, rows, list[int]()) for sequence, rows in plan.repeats.items()]
        ready += [(chunk.sequence, logits[chunk.slot], chunk.draft) for chunk in plan.chunks]
        return [event for outcome in ready for event in self._advance(*outcome)]

    def take_text(self) -> list[Addressed]:
        """What has been written since the last call. `step` gives only the start and the end of an answer."""
        return [
            (s.request_id, event) for s, choice in self._choices.items() for event in choice.take_events()
        ]

    def _advance(self, sequence: Sequence, logits: Floats, draft: list[int]) -> list[Addressed]:
        choice = self._choices.get(sequence)  # gone if another choice of its request has just failed
        if not (choice and len(logits)):
            return []
        try:
            num_right = choice.advance(logits, draft)
        except Exception as error:
            return self._fail([sequence], error)
        if draft:
            self._scheduler.confirm_draft(sequence, num_right)
        if choice.finish_reason:
            self._drop(sequence)
        elif choice.has_spoken:
            return []
        return [(sequence.request_id, event) for event in choice.take_events()]

    def _encode(self, plan: Plan) -> None:
        if plan.tiles:
            for key, embeddings in zip(
                plan.tiles, self._runner.encode(list(plan.tiles.values())), strict=True
            ):
                self._encoder_cache.store(key, embeddings)

    def _row(self, chunk: Chunk) -> Row:
        sequence, start, end = chunk.sequence, chunk.sequence.num_computed, chunk.end
        token_ids = ids_of(sequence.tokens[start:end]) + chunk.draft
        media = []
        for span in sequence.spans_before(end):
            first = max(start, span.start)
            embeddings = self._encoder_cache.embeddings(sequence, span)
            media.append((first - start, embeddings[first - span.start : end - span.start]))
        num_logits = max(end - max(start, sequence.first_wanted), 0) + len(chunk.draft)
        return Row(chunk.slot, start, token_ids, num_logits, media, chunk.long_rope)

    def _fail(self, sequences: Iterable[Sequence], error: Exception) -> list[Addressed]:
        request_ids, event = {sequence.request_id for sequence in sequences}, failure(error)
        for request_id in request_ids:
            self.cancel(request_id)
        return [(request_id, event) for request_id in request_ids]

    def _drop(self, sequence: Sequence) -> None:
        del self._choices[sequence]
        self._scheduler.remove(sequence)
