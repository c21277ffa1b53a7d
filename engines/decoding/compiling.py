"""A constraint, as the list of grammars that llguidance takes."""

import json
import re
from typing import Any, NoReturn

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from sightserve.engines.contract import Constraint
from sightserve.engines.errors import RequestError, reading_constraint
from sightserve.engines.schemas.blame import blame
from sightserve.engines.schemas.flat import HOLD_BY_NAME, FlatSchema, checked_length, held
from sightserve.engines.schemas.narrowing import narrow

# Fixed spacing cannot run on for ever, and lets the grammar force about twice as many tokens.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u as well, a listed key could be spelt a second way, and then be given any value.
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# But without it, llguidance would leave these out of a constant or a pattern. As JSON spells them:
_MAY_BE_CONTROL = re.compile(r"\\u00([01].|7f)|\\\\[avxuU]")
_SPACE = r"(\\[nrst]|\\x(20|0[9adAD])|[ \n\r\t])"
_ONLY_WHITESPACE = re.compile(rf"({_SPACE}|\[{_SPACE}+\]|\(\?:|\{{\d+(,\d*)?\}}|[()|*+?])*")


def grammars_of(constraint: Constraint, name: str) -> list[dict[str, Any]]:
    """The constraint's own grammar, which others may call by this name, then those of its parts."""
    with reading_constraint(constraint.param):
        own = _grammar(constraint) | {"name": name}
    return [own, *(entry for key, part in constraint.parts.items() for entry in grammars_of(part, key))]


def refuse(constraint: Constraint, reason: str) -> NoReturn:
    """For a constraint that did not compile. Blames the smallest part of it that does not."""
    for part in constraint.parts.values():
        if complaint := LLMatcher.validate_grammar(json.dumps({"grammars": grammars_of(part, "part")})):
            refuse(part, complaint[:500])
    with reading_constraint(constraint.param):
        if constraint.kind == "json" and (error := blame(_schema(constraint)[0])):
            raise error
    reason = re.sub(r"\S*#/\$defs/\d+", "a part of it", reason)  # those names are ours
    raise RequestError(f"The constraint cannot be enforced: {reason}", constraint.param)


def _grammar(constraint: Constraint) -> dict[str, Any]:
    source = checked_length(constraint.source)
    match constraint.kind:
        case "json":
            schema, escapes = _schema(constraint)
            options = _spacing(constraint.whitespace) | escapes
            return {"json_schema": schema.standalone(schema.root) | {"x-guidance": options}}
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
    return {"lark_grammar": lark}


def _schema(constraint: Constraint) -> tuple[FlatSchema, dict[str, str]]:
    """With the escapes to allow in it."""
    schema = FlatSchema(constraint.source)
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
        raise ValueError("a whitespace pattern may match only spaces, tabs and line breaks.")
    if not whitespace:
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": whitespace.replace(r"\s", r"[ \n\r\t]")}  # JSON knows no other spaces
