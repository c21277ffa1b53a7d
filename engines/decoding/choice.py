"""Writes one answer: masks, samples, forces and stops."""

import functools
import time
from collections.abc import Generator
from dataclasses import replace
from typing import TypeAlias, TypeVar

from sightserve.engines.arrays import Array
from sightserve.engines.contract import Event, FinishReason, Request, TokenLogprobs
from sightserve.engines.decoding.draws import Draw
from sightserve.engines.decoding.hints import Hints
from sightserve.engines.decoding.logprobs import log_odds_among, logprobs_of
from sightserve.engines.decoding.opening import Opening, Writing
from sightserve.engines.decoding.sampler import Sampler
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.decoding.transcript import Transcript, Written
from sightserve.engines.tiles import TokenisedPrompt

Result = TypeVar("Result")
# Yields each draw that it needs and is sent the token, so that many answers can draw together.
Drawing: TypeAlias = Generator[Draw, int, Result]


def start_choices(request: Request, prompt: TokenisedPrompt, writing: Writing) -> list["Choice"]:
    opening = Opening.of(request, prompt, writing)
    writing = replace(writing, context_length=writing.context_length - prompt.extra_tokens)
    return [Choice(request, index, opening, writing) for index in range(request.num_choices)]


class Choice:
    def __init__(self, request: Request, index: int, opening: Opening, writing: Writing) -> None:
        prompt, stopping, vocabulary = opening.prompt, request.stopping, writing.vocabulary
        self.sequence = Sequence(
            request.id,
            list(prompt.tokens),
            prompt.spans,
            request.cache_scope,
            request.priority,
            request.is_background,
            request.group or request.id,
            prompt.bundle,
        )
        self.num_forced = 0
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._writing = writing
        self._grammar = opening.grammar and opening.grammar.fork()
        ignores_eos = stopping.ignore_eos and not request.constraint  # EOS is how a grammar's open end closes
        self._end_ids = stopping.token_ids | (frozenset() if ignores_eos else vocabulary.stop_ids)
        is_free = request.constraint and request.constraint.starts_free  # then EOS can at least be held back
        self._ignored_ids = vocabulary.stop_ids if stopping.ignore_eos and is_free else frozenset()
        self._sampler = Sampler(request.sampling, index, prompt.tokens, vocabulary.num_ids)
        self._hints = Hints(request.key_meanings, vocabulary)
        self._transcript = Transcript(request, index, opening, vocabulary, self._end_ids)
        # The end of the sequence, not yet in the transcript. None is a hint's token, which never will be.
        self._unreported: list[Written | None] = []
        self._append_with_forced([])
        self._ask_for_logits()

    @property
    def has_spoken(self) -> bool:
        return self._transcript.has_spoken

    def advance(self, logits: Array, draft: list[int]) -> Drawing[int]:
        """Take the logits from `sequence.first_wanted` on, whose last rows follow the tokens of `draft`.

        Returns how many of those tokens proved right.
        """
        tokens, draft_start, num_right = self.sequence.tokens, len(self.sequence.tokens), 0
        self._report_forced()
        for position, row in enumerate(logits, self.sequence.first_wanted):
            if self.finish_reason or (position >= draft_start and tokens[position] != draft[num_right]):
                break
            num_right += position >= draft_start
            if not self._unreported:
                self._append_with_forced([(yield from self._sample(row))])
            self._report(row)
        self._report_forced()
        self._ask_for_logits()
        return num_right

    def take_events(self) -> list[Event]:
        seconds = time.monotonic() - self.sequence.admitted_at
        return self._transcript.take_events(self.finish_reason, self.sequence.num_cached or 0, seconds)

    def _sample(self, logits: Array) -> Drawing[Written]:
        request, position = self._request, self._transcript.num_tokens
        if not (request.constraint or self._transcript.num_lead_bytes):
            self._grammar = None  # if there was one, it was only to write the healed text
        draw = functools.partial(self._sampler.draw, logits, position)
        avoided = self._end_ids if position < request.stopping.min_tokens else frozenset()
        if not self._grammar:
            token_id = yield draw(None, avoided)
            return Written(token_id, self._logprobs(logits, token_id))
        allowed, punctuation = self._grammar.allowed(), self._writing.vocabulary.punctuation
        is_calling = self._grammar.is_calling
        avoided |= frozenset() if is_calling else self._ignored_ids
        ends_greedily = request.sampling.ends_greedily or is_calling
        token_id = yield draw(allowed, avoided, ends_greedily and self._grammar.may_end)
        if token_id == punctuation.space or request.wants_odds:  # too slow to check at every step
            self._grammar.forbid_stranded_space(allowed)
            token_id = token_id if allowed[token_id] else (yield draw(allowed, avoided))
        self._grammar.consume(token_id)
        log_odds = None
        if request.wants_odds:
            alike = punctuation.ending_alike(token_id)
            log_odds = log_odds_among(self._writing.arrays.get(logits), allowed, token_id, alike)
        return Written(token_id, self._logprobs(logits, token_id), log_odds)

    def _append_with_forced(self, written: list[Written]) -> None:
        """Forced tokens ride along with the next step instead of costing one each."""
        tokens = self.sequence.tokens
        room = self._writing.context_length - len(tokens) - len(written)
        if self._grammar:
            allowance = room
            if max_tokens := self._request.stopping.max_tokens:
                spent = self._transcript.num_tokens + len(written)
                allowance = min(room, max_tokens - spent + self._transcript.num_lead_bytes)
            forced = self._grammar.take_forced(allowance)
            written = written + [Written(token_id, is_forced=True) for token_id in forced]
            room -= len(forced)
        hints = self._hints.for_tokens([token.token_id for token in written])
        if 2 * sum(map(len, hints.values())) > room:
            hints = {}  # the answer itself needs what is left
        if hints and self._grammar and self._grammar.is_calling:
            hints = {}  # they are about the other kind of answer
        for index, token in enumerate(written):
            hint = hints.get(index, [])
            tokens += [*hint, token.token_id]
            self._unreported += [*[None] * len(hint), token]

    def _ask_for_logits(self) -> None:
        owed = 0 if self._request.top_logprobs is None else len(self._unreported)
        self.sequence.first_wanted = len(self.sequence.tokens) - 1 - owed

    def _report_forced(self) -> None:
        """Unless their logprobs are wanted, forced tokens need not wait for the model."""
        while self._unreported and self._request.top_logprobs is None and not self.finish_reason:
            self._report(None)

    def _report(self, logits: Array | None) -> None:
        if not (token := self._unreported.pop(0)):
            return
        if logits is not None and not token.logprobs and self._request.top_logprobs is not None:
            token = token._replace(logprobs=self._logprobs(logits, token.token_id))
        num_before = self._transcript.num_tokens
        self.finish_reason = self._transcript.add(token) or self._reason_to_finish()
        if self._transcript.num_tokens > num_before:
            self._sampler.observe(token.token_id)
            self.num_forced += token.is_forced

    def _logprobs(self, logits: Array, token_id: int) -> TokenLogprobs | None:
        if (num_best := self._request.top_logprobs) is None:
            return None
        return logprobs_of(self._writing.arrays.get(logits), token_id, num_best, self._writing.vocabulary)

    def _reason_to_finish(self) -> FinishReason | None:
        is_last = not self._unreported
        if is_last and self._grammar and self._grammar.is_complete:
            return "stop"
        is_full = is_last and len(self.sequence.tokens) >= self._writing.context_length
        return (
            "length" if is_full or self._transcript.num_tokens == self._request.stopping.max_tokens else None
        )
