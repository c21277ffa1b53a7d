"""Constraints, enforced by llguidance."""

import json

import numpy as np
from llguidance import LLMatcher, LLParserLimits
from numpy.typing import NDArray

from sightserve.engines.contract import Constraint
from sightserve.engines.decoding.compiling import grammars_of, refuse
from sightserve.engines.errors import RequestError
from sightserve.engines.tiles import Token
from sightserve.engines.vocabulary import GRAMMAR_MARK, Vocabulary

LIMITS = LLParserLimits(verbose_errors=False)
HEALING_REACH = 4  # tokens


class Grammar:
    """Follows one answer. The matcher's errors raise nothing and look like a clean end, so we check."""

    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, param: str | None) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._param = param

    @classmethod
    def compile(cls, constraint: Constraint, lead: str, vocabulary: Vocabulary) -> "Grammar":
        """A grammar for `lead` followed by what the constraint allows. May take a second."""
        grammars = grammars_of(constraint, "answer")
        if lead:
            grammars.insert(0, {"lark_grammar": f"start: {json.dumps(lead)} @answer"})
        matcher = LLMatcher(
            vocabulary.for_grammars, json.dumps({"grammars": grammars}), log_level=0, limits=LIMITS
        )
        if matcher.is_error():
            refuse(constraint, _complaint(matcher))
        return cls(matcher, vocabulary, constraint.param)

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocabulary, self._param)

    def accepts(self, text: str) -> bool:
        """Whether this would be a whole answer, from here on."""
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(self._vocabulary.encode_within_answer(text)) and matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def forbid_stranded_space(self, allowed: NDArray[np.bool_]) -> None:
        """Takes a lone space out of the mask, if all that may follow would join a space in ordinary text.

        A model that hopes to write a number picks it, and then takes the opening quote for a closing one.
        """
        space, followers = self._vocabulary.punctuation.space, self._vocabulary.punctuation.after_space
        if space is not None and allowed[space] and np.count_nonzero(allowed) > 1:
            allowed[space] = any(self._matcher.validate_tokens([space, after]) == 2 for after in followers)

    def consume(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._check()

    def take_forced(self, limit: int) -> list[int]:
        """Consume and return the tokens that must come next."""
        forced = [] if self.is_complete else self._matcher.compute_ff_tokens()[:limit]
        if forced:
            self._matcher.consume_tokens(forced)
        self._check()
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The constraint cannot be enforced: {_complaint(self._matcher)}", self._param)


def heal(tokens: list[Token], vocabulary: Vocabulary) -> tuple[list[Token], str]:
    """Take back the end of the prompt where a longer token could cover it, and return it as text.

    The grammar then has to write that text first, in tokens of the model's choice. Healing never
    reaches past an image or a control token.
    """
    tail: list[int] = []
    for token in reversed(tokens[1:][-HEALING_REACH:]):
        if not isinstance(token, int) or token in vocabulary.control_ids:
            break
        tail.insert(0, token)
    if not tail:
        return tokens, ""
    kept, rest = vocabulary.for_grammars.tokenize_partial(vocabulary.for_grammars.decode_bytes(tail))
    if kept != tail[: len(kept)]:
        return tokens, ""  # the tail splits otherwise on its own than in the prompt
    try:
        return tokens[: len(tokens) - len(tail) + len(kept)], rest.decode()
    except UnicodeDecodeError:
        return tokens, ""  # a grammar cannot start inside a character


def _complaint(matcher: LLMatcher) -> str:
    return matcher.get_error().replace(GRAMMAR_MARK, "").partition("<backtrace>")[0].strip()[:500]
