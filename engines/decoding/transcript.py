"""One answer as its reader gets it: tokens in, events out."""

from typing import NamedTuple

from sightserve.engines.contract import Delta, Event, Finished, FinishReason, Odds, Request, TokenLogprobs
from sightserve.engines.decoding.detokeniser import Detokeniser
from sightserve.engines.decoding.opening import Opening
from sightserve.engines.vocabulary import Vocabulary


class Written(NamedTuple):
    """A token of the answer, with what is known of how likely it was."""

    token_id: int
    logprobs: TokenLogprobs | None = None
    log_odds: tuple[float, float] | None = None  # as in `Odds`
    is_forced: bool = False


class Transcript:
    def __init__(
        self, request: Request, index: int, opening: Opening, vocabulary: Vocabulary, end_ids: frozenset[int]
    ) -> None:
        self.num_tokens = 0
        self.num_lead_bytes = len(opening.lead.encode())  # still to come
        self.has_spoken = False
        self._index = index
        self._opening = opening
        self._vocabulary = vocabulary
        self._end_ids = end_ids
        spelt_ids = request.constraint.spelt_ids if request.constraint else frozenset()
        self._unspoken_ids = (
            frozenset() if request.spell_special_tokens else vocabulary.special_ids - spelt_ids
        )
        stopping = request.stopping
        self._detokeniser = Detokeniser(stopping.strings, stopping.keep_string, opening.drops_space)
        self._is_constrained = request.constraint is not None
        self._token_ids: list[int] = []  # with those of the lead
        self._control_ends: list[tuple[int, int]] = []  # of each control token, in those ids and in bytes
        self._text = ""
        self._num_sent = 0  # characters
        self._num_bytes = 0
        self._logprobs: list[TokenLogprobs] = []
        self._odds: list[Odds] = []

    def add(self, token: Written) -> FinishReason | None:
        """Returns a reason if the token ends the answer."""
        data = self._vocabulary.bytes_of(token.token_id)
        self._token_ids.append(token.token_id)
        if self.num_lead_bytes >= len(data) > 0:  # the token is no part of the answer
            self.num_lead_bytes -= len(data)
            return None
        data, self.num_lead_bytes = data[self.num_lead_bytes :], 0
        if self._opening.drops_space and not self.num_tokens:
            self._num_bytes -= data.startswith(b" ")
        self.num_tokens += 1
        if token.log_odds is not None:
            self._odds.append(Odds(self._num_bytes, self._num_bytes + len(data), *token.log_odds))
        if token.token_id in self._end_ids:
            return "stop" if token.token_id in self._vocabulary.stop_ids else self._reason_when_cut()
        shown = b"" if token.token_id in self._unspoken_ids else data
        if token.logprobs:
            self._logprobs.append(token.logprobs._replace(shown=shown))
        self._text += self._detokeniser.push(shown)
        self._num_bytes += len(shown)
        if token.token_id in self._vocabulary.control_ids:
            self._control_ends.append((len(self._token_ids), self._num_bytes))
        return self._reason_when_cut() if self._detokeniser.has_stopped else None

    def take_events(
        self, reason: FinishReason | None, num_cached: int, running_seconds: float
    ) -> list[Event]:
        events: list[Event] = []
        cached_tokens = min(num_cached, self._opening.prompt_tokens)
        text = self._text[self._num_sent :] + (self._detokeniser.flush() if reason else "")
        if text or self._logprobs:
            events.append(Delta(self._index, text, self._logprobs, self.num_tokens, cached_tokens))
            self._num_sent, self._logprobs, self.has_spoken = len(self._text), [], True
        if reason:
            events.append(
                Finished(self._index, reason, self.num_tokens, cached_tokens, self._odds, running_seconds)
            )
        return events

    def _reason_when_cut(self) -> FinishReason:
        """`stop` promises that the answer fits its constraint, which a caller's own stop may have broken."""
        if not (self._is_constrained and (grammar := self._opening.grammar)):
            return "stop"
        kept = (self._text + self._detokeniser.flush()).encode()
        # A grammar tells a control token from its spelling, so up to the last one it gets the very tokens.
        count, end = max((mark for mark in self._control_ends if mark[1] <= len(kept)), default=(0, 0))
        rest = self._opening.lead * (not count) + kept[end:].decode(errors="replace")
        return "stop" if grammar.accepts(rest, self._token_ids[:count]) else "length"
