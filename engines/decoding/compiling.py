"""A constraint, as the list of grammars that llguidance takes."""

import json
import re
from typing import Any, NamedTuple, NoReturn

import llguidance
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from llguidance.gbnf_to_lark import GbnfToLarkError, any_to_lark

from sightserve.engines.contract import Constraint
from sightserve.engines.decoding.forcing import may_force
from sightserve.engines.errors import RequestError, reading_constraint
from sightserve.engines.schemas.blame import blame
from sightserve.engines.schemas.flat import HOLD_BY_NAME, FlatSchema, held
from sightserve.engines.schemas.limits import ConstraintError, Work, checked_length
from sightserve.engines.schemas.narrowing import narrow

# An object takes four items for each key that may come next.
LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)
NO_FORCING = {"lark_grammar": '%llguidance {"no_forcing": true}\nstart: ""'}  # holds for the whole list
TOO_COSTLY = "it takes too much work. Make it smaller, or its repeats and combinations fewer."
# What llguidance says at its limits, which speaks of its own workings.
_AT_A_LIMIT = re.compile(
    r"too many (expressions|states|items)|too big \(limit|fuel exhausted|precomputation failed"
    r"|Current row has|u16::MAX",
    re.IGNORECASE,
)
# Fixed spacing cannot run on for ever, and lets the grammar force about twice as many tokens.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u as well, a listed key could be spelt a second way, and then be given any value.
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# But without it, llguidance would leave these out of a constant or a pattern. As JSON spells them:
_MAY_BE_CONTROL = re.compile(r"\\u00([01].|7f)|\\\\[avxuU]")
_SPACE = r"(\\[nrst]|\\x(20|0[9adAD])|[ \n\r\t])"
_ONLY_WHITESPACE = re.compile(rf"({_SPACE}|\[{_SPACE}+\]|\(\?:|\{{\d+(,\d*)?\}}|[()|*+?])*")


class Translation(NamedTuple):
    grammars: str  # JSON objects with commas between. The first is named `answer`.
    is_forcing: bool


def translate(constraint: Constraint, tokenizer: LLTokenizer) -> Translation:
    """Also compiles it, at a cost that has no bound."""
    grammars = _grammars_of(constraint, "answer", Work())
    matcher = LLMatcher(tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=LIMITS)
    if matcher.is_error():
        _refuse(constraint, matcher.get_error())
    is_forcing = all(map(may_force, grammars))
    return Translation(json.dumps(grammars if is_forcing else [*grammars, NO_FORCING])[1:-1], is_forcing)


def refusal(complaint: str, param: str | None) -> RequestError:
    """Keeps what llguidance says of the constraint, but not what it says of itself."""
    if _is_at_a_limit(complaint):
        complaint = TOO_COSTLY
    elif complaint.startswith("panic"):
        complaint = "the compiler cannot read it."
    elif complaint.startswith("recursion limit"):
        complaint = "it is nested too deeply."
    complaint = re.sub("following special tokens.*", "write it by id, as in <[2]>", complaint)
    complaint = complaint.removesuffix("<non-verbose/>")[:500].strip()
    complaint = re.sub(r"\S*#/\$defs/\d+", "a part of it", complaint)  # those names are ours
    return RequestError(f"The constraint cannot be enforced: {complaint}", param)


def _is_at_a_limit(complaint: str) -> bool:
    return bool(_AT_A_LIMIT.search(complaint.partition("\n")[0]))  # further lines quote the grammar


def _grammars_of(constraint: Constraint, name: str, work: Work) -> list[dict[str, Any]]:
    """The constraint's own grammar, which others may call by this name, then those of its parts."""
    with reading_constraint(constraint.param):
        own = _grammar(constraint, work) | {"name": name}
    return [
        own,
        *(entry for key, part in constraint.parts.items() for entry in _grammars_of(part, key, work)),
    ]


def _refuse(constraint: Constraint, complaint: str) -> NoReturn:
    """For a constraint that did not compile. Blames the smallest part of it that does not."""
    for part in constraint.parts.values():
        if own := LLMatcher.validate_grammar(json.dumps({"grammars": _grammars_of(part, "part", Work())})):
            _refuse(part, own)
    if constraint.kind == "json" and not _is_at_a_limit(complaint):
        with reading_constraint(constraint.param):
            if error := blame(_schema(constraint, Work())[0]):
                raise error
    raise refusal(complaint, constraint.param)


def _grammar(constraint: Constraint, work: Work) -> dict[str, Any]:
    source = checked_length(constraint.source)
    match constraint.kind:
        case "json":
            schema, escapes = _schema(constraint, work)
            options = _spacing(constraint.whitespace) | escapes
            return {"json_schema": schema.standalone(schema.root) | {"x-guidance": options}}
        case "regex":
            if (len(source) - len(source.rstrip("\\"))) % 2:
                raise ConstraintError("the regex ends in a lone backslash.")  # which the converter would drop
            lark = f"start: /{llguidance.regex_to_lark(source, 'd')}/"
        case "choice":
            # As one terminal: the parser limits how many rules may be open at once, the lexer does not.
            lark = "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source)))
        case "grammar":
            try:
                lark = any_to_lark(source)
            except (RecursionError, MemoryError):
                raise
            except Exception as error:  # the converter's own complaints are mostly plain Exceptions
                detail = f" ({str(error)[:300]})" if type(error) in (Exception, GbnfToLarkError) else "."
                raise ConstraintError(f"it is neither Lark nor GBNF{detail}") from error
    return {"lark_grammar": lark}


def _schema(constraint: Constraint, work: Work) -> tuple[FlatSchema, dict[str, str]]:
    """With the escapes to allow in it."""
    schema = FlatSchema(constraint.source, work)
    literals: list[Any] = []
    for _, keywords in schema.parts:
        literals += map(keywords.get, ("const", "enum", "pattern", "required"))
        literals += [key for name in HOLD_BY_NAME for key in held(keywords, name, dict)]
    needs_all_escapes = bool(_MAY_BE_CONTROL.search(json.dumps(literals)))
    narrow(schema, constraint.is_closed or needs_all_escapes, constraint.is_object)
    return schema, {} if needs_all_escapes else SHORT_ESCAPES


def _spacing(whitespace: str | None) -> dict[str, Any]:
    if whitespace is None:
        return ONE_LINE
    if not _ONLY_WHITESPACE.fullmatch(whitespace):
        raise ConstraintError("a whitespace pattern may match only spaces, tabs and line breaks.")
    if not whitespace:
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": whitespace.replace(r"\s", r"[ \n\r\t]")}  # JSON knows no other spaces
