"""Writes one answer: masks, samples, forces, detokenises and stops."""

from dataclasses import dataclass

from sightserve.engines.contract import Delta, Event, Finished, FinishReason, Request, TokenLogprobs
from sightserve.engines.decoding.detokeniser import Detokeniser
from sightserve.engines.decoding.grammar import Grammar, heal
from sightserve.engines.decoding.sampler import Sampler, logprobs_of
from sightserve.engines.decoding.sequence import Sequence
from sightserve.engines.tiles import Floats, TokenisedPrompt
from sightserve.engines.vocabulary import Vocabulary


@dataclass(frozen=True)
class Writing:
    """What all answers of one model have in common."""

    vocabulary: Vocabulary
    context_length: int
    opens_with_space: bool  # the space belongs to the chat format, not to the answer


@dataclass(frozen=True)
class Opening:
    """Where all choices of a request start."""

    prompt: TokenisedPrompt
    prompt_tokens: int  # before healing
    grammar: Grammar | None = None
    lead: str = ""  # what the grammar writes before the answer: healed text, and the chat format's space


def start_choices(request: Request, prompt: TokenisedPrompt, writing: Writing) -> list["Choice"]:
    """Compiles the grammar, so keep it off the step loop."""
    opening = Opening(prompt, len(prompt.tokens))
    if request.constraint:
        tokens, healed = heal(prompt.tokens, writing.vocabulary)
        lead = healed + " " * writing.opens_with_space
        grammar = Grammar.compile(request.constraint, lead, writing.vocabulary)
        opening = Opening(TokenisedPrompt(tokens, prompt.spans), len(prompt.tokens), grammar, lead)
    return [Choice(request, index, opening, writing) for index in range(request.num_choices)]


class Choice:
    def __init__(self, request: Request, index: int, opening: Opening, writing: Writing) -> None:
        prompt, grammar = opening.prompt, opening.grammar
        self.sequence = Sequence(request.id, list(prompt.tokens), prompt.spans, request.cache_scope)
        self.finish_reason: FinishReason | None = None
        self.has_spoken = False
        self._request = request
        self._index = index
        self._writing = writing
        self._grammar = grammar and grammar.fork()
        self._num_lead_bytes = len(opening.lead.encode())
        stopping, vocabulary = request.stopping, writing.vocabulary
        ignores_eos = stopping.ignore_eos and not grammar  # under a grammar, EOS is how an open end closes
        self._end_ids = stopping.token_ids | (frozenset() if ignores_eos else vocabulary.stop_ids)
        self._sampler = Sampler(request.sampling, index, prompt.tokens, vocabulary.unused_ids)
        drop_space = writing.opens_with_space and not grammar  # or it is part of the lead
        self._detokeniser = Detokeniser(stopping.strings, stopping.keep_string, drop_space)
        self._prompt_tokens = opening.prompt_tokens
        self._completion_tokens = 0
        self._unreported: list[int] = []  # the end of the sequence, not yet sent
        self._text = ""
        self._logprobs: list[TokenLogprobs] = []
        self._append_forced()
        self._ask_for_logits()

    def advance(self, logits: Floats, draft: list[int]) -> int:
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
                self._append_sampled(row)
                self._append_forced()
            self._report(row)
        self._report_forced()
        self._ask_for_logits()
        return num_right

    def _append_sampled(self, logits: Floats) -> None:
        too_early = self._completion_tokens < self._request.stopping.min_tokens
        allowed = self._grammar.allowed() if self._grammar else None
        token_id = self._sampler.sample(
            logits, self._completion_tokens, allowed, self._end_ids if too_early else ()
        )
        if self._grammar:
            self._grammar.consume(token_id)
        self._append([token_id])

    def _append_forced(self) -> None:
        """Forced tokens ride along with the next step instead of costing one each."""
        if self._grammar:
            room = self._writing.context_length - len(self.sequence.tokens)
            if max_tokens := self._request.stopping.max_tokens:
                spent = self._completion_tokens + len(self._unreported)
                room = min(room, max_tokens - spent + self._num_lead_bytes)
            self._append(self._grammar.take_forced(room))

    def _append(self, token_ids: list[int]) -> None:
        self.sequence.tokens += token_ids
        self._unreported += token_ids

    def _ask_for_logits(self) -> None:
        owed = 0 if self._request.top_logprobs is None else len(self._unreported)
        self.sequence.first_wanted = len(self.sequence.tokens) - 1 - owed

    def _report_forced(self) -> None:
        """Unless their logprobs are wanted, forced tokens need not wait for the model."""
        while self._unreported and self._request.top_logprobs is None and not self.finish_reason:
            self._report(None)

    def _report(self, logits: Floats | None) -> None:
        token_id = self._unreported.pop(0)
        data = self._writing.vocabulary.bytes_of(token_id)
        if self._num_lead_bytes >= len(data) > 0:  # the token is no part of the answer
            self._num_lead_bytes -= len(data)
        else:
            self._write(token_id, data[self._num_lead_bytes :], logits)
            self._num_lead_bytes = 0
        self.finish_reason = self._reason_to_finish(token_id)

    def _write(self, token_id: int, data: bytes, logits: Floats | None) -> None:
        request, vocabulary = self._request, self._writing.vocabulary
        self._completion_tokens += 1
        self._sampler.observe(token_id)
        if token_id in self._end_ids:
            return
        if token_id not in vocabulary.special_ids or request.spell_special_tokens:
            self._text += self._detokeniser.push(data)
        if request.top_logprobs is not None and logits is not None:
            self._logprobs.append(logprobs_of(logits, token_id, request.top_logprobs, vocabulary))

    def _reason_to_finish(self, token_id: int) -> FinishReason | None:
        is_last = not self._unreported
        if token_id in self._end_ids or self._detokeniser.has_stopped:
            return "stop"
        if is_last and self._grammar and self._grammar.is_complete:
            return "stop"
        is_full = is_last and len(self.sequence.tokens) >= self._writing.context_length
        return "length" if is_full or self._completion_tokens == self._request.stopping.max_tokens else None

    def take_events(self) -> list[Event]:
        events: list[Event] = []
        text = self._text + (self._detokeniser.flush() if self.finish_reason else "")
        if text or self._logprobs:
            events.append(Delta(self._index, text, self._logprobs))
            self._text, self._logprobs, self.has_spoken = "", [], True
        if self.finish_reason:
            cached_tokens = min(self.sequence.num_cached or 0, self._prompt_tokens)
            events.append(Finished(self._index, self.finish_reason, self._completion_tokens, cached_tokens))
        return events
