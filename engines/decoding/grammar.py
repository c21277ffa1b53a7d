"""Constraints, enforced by llguidance."""

import json
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import any_to_lark
from numpy.typing import NDArray

from sightserve.engines.contract import Constraint
from sightserve.engines.errors import RequestError
from sightserve.engines.tiles import Token
from sightserve.engines.vocabulary import GRAMMAR_MARK, Vocabulary

# Fixed spacing cannot run on for ever, and lets the grammar force about twice as many tokens.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LIMITS = LLParserLimits(verbose_errors=False)
MAX_SOURCE_LENGTH = 500_000
HEALING_REACH = 4  # tokens


class Grammar:
    """Follows one answer. The matcher's errors raise nothing and look like a clean end, so we check."""

    def __init__(self, matcher: LLMatcher, vocab_size: int, param: str | None) -> None:
        self._matcher = matcher
        self._vocab_size = vocab_size
        self._param = param
        self._check()

    @classmethod
    def compile(cls, constraint: Constraint, lead: str, vocabulary: Vocabulary) -> "Grammar":
        """A grammar for `lead` followed by what the constraint allows. May take a second."""
        try:
            grammars = _grammars(constraint)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The constraint is not valid: {error}", constraint.param) from error
        if lead:
            start = {"lark_grammar": f"start: {json.dumps(lead)} @answer"}
            grammars = [start, grammars[0] | {"name": "answer"}]
        matcher = LLMatcher(
            vocabulary.for_grammars, json.dumps({"grammars": grammars}), log_level=0, limits=LIMITS
        )
        return cls(matcher, vocabulary.size, constraint.param)

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._vocab_size, self._param)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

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
            reason = (
                self._matcher.get_error().replace(GRAMMAR_MARK, "").partition("<backtrace>")[0].strip()[:500]
            )
            raise RequestError(f"The constraint cannot be enforced: {reason}", self._param)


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


def _grammars(constraint: Constraint) -> list[dict[str, Any]]:
    source = constraint.source
    if len(source) > MAX_SOURCE_LENGTH:
        raise ValueError(f"it is longer than {MAX_SOURCE_LENGTH:,} characters.")
    match constraint.kind:
        case "json":
            schema = json.loads(source)
            if not isinstance(schema, dict):
                raise ValueError("a schema must be a JSON object.")
            if "x-guidance" in schema:
                raise ValueError("'x-guidance' is not supported, as it could switch parts of the schema off.")
            return [{"json_schema": schema | {"x-guidance": JSON_LAYOUT}}]
        case "regex":
            if (len(source) - len(source.rstrip("\\"))) % 2:
                raise ValueError("the regex ends in a lone backslash.")  # which the converter would drop
            lark = f"start: /{llguidance.regex_to_lark(source, 'd')}/"
        case "choice":
            # As one terminal: the parser limits how many rules may be open at once, the lexer does not.
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source)))
        case "grammar":
            try:
                lark = any_to_lark(source)
            except Exception as error:  # the converter raises plain Exceptions
                raise ValueError(f"it is neither Lark nor GBNF ({error})") from error
    return [{"lark_grammar": lark}]
