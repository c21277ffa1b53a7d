"""Where all choices of a request start: the healed prompt, and the compiled grammar."""

from dataclasses import dataclass, replace

from sightserve.engines.arrays import HOST, Arrays
from sightserve.engines.contract import Constraint, Request
from sightserve.engines.decoding.grammar import Grammar, heal
from sightserve.engines.tiles import TokenisedPrompt
from sightserve.engines.vocabulary import Vocabulary

ANY_TEXT = Constraint("regex", "(?s:.*)")


@dataclass(frozen=True)
class Writing:
    """What all answers of one model have in common."""

    vocabulary: Vocabulary
    context_length: int
    opens_with_space: bool  # the space belongs to the chat format, not to the answer
    arrays: Arrays = HOST


@dataclass(frozen=True)
class Opening:
    prompt: TokenisedPrompt
    prompt_tokens: int  # before healing
    grammar: Grammar | None = None
    lead: str = ""  # what the grammar writes before the answer: healed text, and the chat format's space
    drops_space: bool = False  # with no grammar to write it

    @classmethod
    def of(cls, request: Request, prompt: TokenisedPrompt, writing: Writing) -> "Opening":
        """Compiles the grammar, so keep it off the step loop."""
        has_space = writing.opens_with_space and request.starts_at == "turn"
        if request.constraint and request.constraint.starts_free:  # as an answer with no grammar does
            grammar = Grammar.compile(request.constraint, "", writing.vocabulary, request.cache_scope)
            return cls(prompt, len(prompt.tokens), grammar, drops_space=has_space)
        if request.constraint or request.starts_at == "message":
            tokens, healed = heal(prompt.tokens, writing.vocabulary)
            lead = healed + " " * has_space
            if request.constraint or lead:
                constraint = request.constraint or ANY_TEXT
                grammar = Grammar.compile(constraint, lead, writing.vocabulary, request.cache_scope)
                return cls(replace(prompt, tokens=tokens), len(prompt.tokens), grammar, lead)
        return cls(prompt, len(prompt.tokens), drops_space=has_space)
