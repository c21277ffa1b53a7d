"""One step of all running requests: schedule, run, record."""

from collections import Counter

from sightserve.engines.contract import Failed, Load, Tally
from sightserve.engines.decoding.choice import Choice
from sightserve.engines.decoding.encoder_cache import EncoderCache, TileKey
from sightserve.engines.decoding.scheduler import Chunk, Scheduler
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.errors import for_users
from sightserve.engines.reports import Addressed, Vitals
from sightserve.engines.runner import Row, Runner
from sightserve.engines.tiles import Floats, Tile, ids_of


class StepLoop:
    def __init__(self, runner: Runner, encoder_cache_bytes: int) -> None:
        self._runner = runner
        self._encoder_cache = EncoderCache(encoder_cache_bytes, runner.traits.hidden_size)
        self._counts = Counter[Tally]()
        self._scheduler = Scheduler(runner.traits, self._encoder_cache, self._counts)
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
        events = self._encode(plan.tiles, plan.encoding_for) if plan.tiles else []
        for sequence, logits in plan.repeats.items():
            events += self._advance(sequence, logits, [])
        return events + self._run(plan.chunks)

    def take_vitals(self) -> Vitals:
        counts = self._counts.copy()
        self._counts.clear()
        return Vitals(self.load, self._scheduler.kv_usage, counts)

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
        except BaseException as error:  # as a panic in Rust is
            return self._fail(sequence, error)
        if draft:
            self._scheduler.confirm_draft(sequence, len(draft), num_right)
        if choice.finish_reason:
            self._drop(sequence)
        elif choice.has_spoken:
            return []
        return [(sequence.request_id, event) for event in choice.take_events()]

    def _encode(self, tiles: dict[TileKey, Tile], owners: dict[TileKey, Sequence]) -> list[Addressed]:
        """What fails together is tried apart, to find whose fault it is."""
        try:
            encoded = dict(zip(tiles, self._runner.encode(list(tiles.values())), strict=True))
        except Exception as error:
            if len(tiles) > 1:
                return [event for key in tiles for event in self._encode({key: tiles[key]}, owners)]
            return self._fail(owners[next(iter(tiles))], error)
        for key, embeddings in encoded.items():
            self._encoder_cache.store(key, embeddings)
        return []

    def _run(self, chunks: list[Chunk]) -> list[Addressed]:
        if not (chunks := [chunk for chunk in chunks if chunk.sequence in self._choices]):
            return []
        try:
            logits = self._runner.run([self._row(chunk) for chunk in chunks])
        except Exception as error:
            if len(chunks) > 1:
                return [event for chunk in chunks for event in self._run([chunk])]
            return self._fail(chunks[0].sequence, error)
        for chunk in chunks:
            self._scheduler.record(chunk, logits[chunk.slot])
        return [event for c in chunks for event in self._advance(c.sequence, logits[c.slot], c.draft)]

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

    def _fail(self, sequence: Sequence, error: BaseException) -> list[Addressed]:
        self.cancel(sequence.request_id)
        return [(sequence.request_id, Failed(for_users(error)))]

    def _drop(self, sequence: Sequence) -> None:
        self._counts["forced_tokens"] += self._choices.pop(sequence).num_forced
        self._scheduler.remove(sequence)
