"""A constraint, as the list of grammars that llguidance takes."""

import json
import re
from typing import Any, NoReturn

import llguidance
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

from sightserve.engines.contract import Constraint
from sightserve.engines.errors import RequestError
from sightserve.engines.schemas.blame import blame
from sightserve.engines.schemas.flat import FlatSchema
from sightserve.engines.schemas.narrowing import narrow

MAX_SOURCE_LENGTH = 500_000
# Fixed spacing cannot run on for ever, and lets the grammar force about twice as many tokens.
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u as well, a listed key could be spelt a second way, and then be given any value.
SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL_CHARACTER = re.compile(r"\\(u00|\\x)(0[0-7bef]|1.|7f)", re.IGNORECASE)
_ONLY_WHITESPACE = re.compile(r"(\\[nrst]|\\x(20|0[9adAD])|\(\?:|\{\d+,?\d*\}|[][()|*+? \n\r\t])*")


def grammars_of(constraint: Constraint, name: str) -> list[dict[str, Any]]:
    """The constraint's own grammar, which others may call by this name, then those of its parts."""
    try:
        own = _grammar(constraint) | {"name": name}
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The constraint is not valid: {error}", constraint.param) from error
    return [own, *(entry for key, part in constraint.parts.items() for entry in grammars_of(part, key))]


def refuse(constraint: Constraint, reason: str) -> NoReturn:
    """For a constraint that did not compile. Blames the smallest part of it that does not."""
    for part in constraint.parts.values():
        if complaint := LLMatcher.validate_grammar(json.dumps({"grammars": grammars_of(part, "part")})):
            refuse(part, complaint[:500])
    if constraint.kind == "json" and (error := blame(_schema(constraint))):
        raise RequestError(f"The constraint is not valid: {error}", constraint.param)
    raise RequestError(f"The constraint cannot be enforced: {reason}", constraint.param)


def _grammar(constraint: Constraint) -> dict[str, Any]:
    source = constraint.source
    if len(source) > MAX_SOURCE_LENGTH:
        raise ValueError(f"it is longer than {MAX_SOURCE_LENGTH:,} characters.")
    match constraint.kind:
        case "json":
            schema = _schema(constraint)
            whole = schema.standalone(schema.root)
            escapes = {} if _CONTROL_CHARACTER.search(json.dumps(whole)) else SHORT_ESCAPES
            return {"json_schema": whole | {"x-guidance": _spacing(constraint.whitespace) | escapes}}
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


def _schema(constraint: Constraint) -> FlatSchema:
    written = json.loads(constraint.source, parse_constant=_refuse_constant)
    if not isinstance(written, dict):
        raise ValueError("a schema must be a JSON object.")
    narrow(schema := FlatSchema(written), constraint.is_closed)
    return schema


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON number.")


def _spacing(whitespace: str | None) -> dict[str, Any]:
    if whitespace is None:
        return ONE_LINE
    if not _ONLY_WHITESPACE.fullmatch(whitespace):
        raise ValueError("a whitespace pattern may match only spaces, tabs and line breaks.")
    if not whitespace:
        return {"whitespace_flexible": False}
    return {"whitespace_pattern": whitespace.replace(r"\s", r"[ \n\r\t]")}  # JSON knows no other spaces
