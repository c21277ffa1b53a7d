"""One step of all running requests: schedule, run, record."""

from collections import Counter
from typing import NamedTuple

from sightserve.engines.arrays import Array
from sightserve.engines.contract import Failed, Load, Tally
from sightserve.engines.decoding.choice import Choice, Drawing
from sightserve.engines.decoding.draws import UNUSABLE, Draw, pick_tokens
from sightserve.engines.decoding.encoder_cache import EncoderCache, TileKey
from sightserve.engines.decoding.scheduler import Chunk, Scheduler
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.errors import EngineError, for_users
from sightserve.engines.reports import Addressed, Vitals
from sightserve.engines.runner import Row, Runner
from sightserve.engines.tiles import Tile, ids_of


class _Turn(NamedTuple):
    """A choice that is working through a step's logits."""

    sequence: Sequence
    num_drafted: int
    drawing: Drawing[int]


class StepLoop:
    def __init__(self, runner: Runner, encoder_cache_bytes: int) -> None:
        self._runner, self._arrays = runner, runner.traits.arrays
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
        events += self._advance([(sequence, logits, []) for sequence, logits in plan.repeats.items()])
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

    def _advance(self, results: list[tuple[Sequence, Array, list[int]]]) -> list[Addressed]:
        """In rounds: each choice says what it would draw next, and all of those draws are made together.

        The first round's masks need no logits, so they are built while a device is still computing them.
        """
        events: list[Addressed] = []
        turns: list[tuple[_Turn, int | None]] = [
            (_Turn(sequence, len(draft), choice.advance(logits, draft)), None)
            for sequence, logits, draft in results
            if (choice := self._choices.get(sequence)) and len(logits)
        ]
        while turns:
            draws = {turn: draw for turn, token_id in turns if (draw := self._resume(turn, token_id, events))}
            turns = list(zip(draws, pick_tokens(list(draws.values()), self._arrays), strict=True))
        return events

    def _resume(self, turn: _Turn, token_id: int | None, events: list[Addressed]) -> Draw | None:
        sequence = turn.sequence
        if not (choice := self._choices.get(sequence)):  # another choice of its request has just failed
            return None
        try:
            if token_id == UNUSABLE:
                raise EngineError("The model gave no usable logits.")
            return next(turn.drawing) if token_id is None else turn.drawing.send(token_id)
        except StopIteration as end:
            num_right = end.value
        except BaseException as error:  # as a panic in Rust is
            events += self._fail(sequence, error)
            return None
        if turn.num_drafted:
            self._scheduler.confirm_draft(sequence, turn.num_drafted, num_right)
        if choice.finish_reason:
            self._drop(sequence)
        elif choice.has_spoken:
            return None
        events += [(sequence.request_id, event) for event in choice.take_events()]
        return None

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
        return self._advance([(chunk.sequence, logits[chunk.slot], chunk.draft) for chunk in chunks])

    def _row(self, chunk: Chunk) -> Row:
        sequence, start, end = chunk.sequence, chunk.sequence.num_computed, chunk.end
        token_ids = ids_of(sequence.tokens[start:end]) + chunk.draft
        media = []
        for span in sequence.spans_before(end):
            first = max(start, span.start)
            embeddings = self._encoder_cache.embeddings(sequence, span)
            media.append((first - start, embeddings[first - span.start : end - span.start]))
        num_logits = max(end - max(start, sequence.first_wanted), 0) + len(chunk.draft)
        bundle = None if start else sequence.bundle
        return Row(chunk.slot, start, token_ids, num_logits, media, chunk.long_rope, bundle)

    def _fail(self, sequence: Sequence, error: BaseException) -> list[Addressed]:
        self._arrays.check()  # then only a new process can go on
        self.cancel(sequence.request_id)
        return [(sequence.request_id, Failed(for_users(error)))]

    def _drop(self, sequence: Sequence) -> None:
        self._counts["forced_tokens"] += self._choices.pop(sequence).num_forced
        self._scheduler.remove(sequence)
