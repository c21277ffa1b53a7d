"""Constraints, enforced by llguidance."""

import copy
import json
import time
from collections.abc import Iterable

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from sightserve.engines.contract import CALLS_OPENED, Constraint
from sightserve.engines.decoding.compiling import LIMITS, TOO_COSTLY, refusal
from sightserve.engines.decoding.forcing import LONGEST_RUN
from sightserve.engines.decoding.trial import tried
from sightserve.engines.tiles import Token
from sightserve.engines.vocabulary import GRAMMAR_MARK, Vocabulary

HEALING_REACH = 4  # tokens
# Several times what a mask takes when llguidance has to try every token.
SECONDS_PER_MASK_AND_TOKEN = 2e-7
SECONDS_IN_RESERVE = 1.0


class Allowance:
    """The step loop's time that the choices of a request may take. llguidance tells us no count of its work.

    Its limits hold for one step, and an ambiguous grammar can stay just within them for a whole answer.
    """

    def __init__(self, vocabulary_size: int, param: str | None) -> None:
        self._per_mask = SECONDS_PER_MASK_AND_TOKEN * vocabulary_size
        self._param = param
        self._left = SECONDS_IN_RESERVE

    def earn(self) -> None:
        self._left = min(self._left + self._per_mask, SECONDS_IN_RESERVE)

    def __enter__(self) -> None:
        if self._left < 0:
            raise refusal(TOO_COSTLY, self._param)
        self._left += time.thread_time()

    def __exit__(self, *_: object) -> None:
        self._left -= time.thread_time()


class Grammar:
    """Follows one answer. The matcher's errors raise nothing and look like a clean end, so we check."""

    def __init__(
        self, matcher: LLMatcher, vocabulary: Vocabulary, param: str | None, is_forcing: bool
    ) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._param = param
        self._is_forcing = is_forcing
        self._allowance = Allowance(vocabulary.size, param)
        self._check()

    @classmethod
    def compile(cls, constraint: Constraint, lead: str, vocabulary: Vocabulary, scope: str = "") -> "Grammar":
        """A grammar for `lead` followed by what the constraint allows. May take a second or two."""
        grammars, is_forcing = tried(constraint, vocabulary.for_grammars.vocab_size, scope)
        if lead:
            grammars = json.dumps({"lark_grammar": f"start: {json.dumps(lead)} @answer"}) + f", {grammars}"
        matcher = LLMatcher(
            vocabulary.for_grammars, f'{{"grammars": [{grammars}]}}', log_level=0, limits=LIMITS
        )
        return cls(matcher, vocabulary, constraint.param, is_forcing)

    def fork(self) -> "Grammar":
        """It shares the allowance."""
        self._allowance.earn()
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def accepts(self, text: str, after: Iterable[int] = ()) -> bool:
        """Whether this would be a whole answer, from here on and after those tokens."""
        token_ids = [*after, *self._vocabulary.encode_within_answer(text)]
        with self._allowance:
            matcher = self._matcher.deep_copy()
            return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def is_calling(self) -> bool:
        return self._matcher.get_capture(CALLS_OPENED) is not None

    def allowed(self) -> NDArray[np.bool_]:
        self._allowance.earn()
        with self._allowance:
            bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def forbid_stranded_space(self, allowed: NDArray[np.bool_]) -> None:
        """Takes a lone space out of the mask, if all that may follow would join a space in ordinary text.

        A model that hopes to write a number picks it, and then takes the opening quote for a closing one.
        """
        space, followers = self._vocabulary.punctuation.space, self._vocabulary.punctuation.after_space
        if space is not None and allowed[space] and np.count_nonzero(allowed) > 1:
            with self._allowance:
                allowed[space] = any(
                    self._matcher.validate_tokens([space, after]) == 2 for after in followers
                )

    def consume(self, token_id: int) -> None:
        with self._allowance:
            self._matcher.consume_token(token_id)
        self._check()

    def take_forced(self, limit: int) -> list[int]:
        """Consume and return the tokens that must come next."""
        if self.is_complete or not self._is_forcing:
            return []
        with self._allowance:
            if (
                len(self._matcher.compute_ff_bytes()) > LONGEST_RUN
            ):  # making tokens of them is the dearer half
                raise refusal(f"it forces more than {LONGEST_RUN:,} bytes in a row.", self._param)
            if forced := self._matcher.compute_ff_tokens()[:limit]:
                self._matcher.consume_tokens(forced)
        self._check()
        return forced

    def _check(self) -> None:
        if self._matcher.is_error():
            raise refusal(self._matcher.get_error().replace(GRAMMAR_MARK, ""), self._param)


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
