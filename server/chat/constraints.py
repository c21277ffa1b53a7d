"""The many spellings of a constraint, reduced to one."""

import json
from typing import Any

from sightserve.engines.contract import Constraint, ConstraintKind
from sightserve.engines.errors import RequestError
from sightserve.server.chat.wire import ChatRequest, JsonObject, ResponseFormat

ANY_OBJECT: JsonObject = {"type": "object"}


def constraint_of(body: ChatRequest) -> Constraint | None:
    outputs = body.structured_outputs
    spellings: list[tuple[str, ConstraintKind, Any]] = [
        ("response_format", "json", _schema_of(body.response_format)),
        ("structured_outputs.json", "json", outputs.definition),
        ("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
        ("guided_json", "json", body.guided_json),
        ("guided_regex", "regex", body.guided_regex),
        ("guided_choice", "choice", body.guided_choice),
        ("guided_grammar", "grammar", body.guided_grammar),
        ("json_schema", "json", body.json_schema),
        ("regex", "regex", body.regex),
        ("grammar", "grammar", body.grammar or None),  # llama.cpp's clients send "" for none
        ("ebnf", "grammar", body.ebnf),
    ]
    given = [spelling for spelling in spellings if spelling[2] is not None]
    if not given:
        return None
    param, kind, value = given[-1]
    if len(given) > 1:
        raise RequestError(f"Give one constraint, not both '{given[0][0]}' and '{param}'.", param)
    if value == []:
        raise RequestError("There must be at least one choice.", param)
    return Constraint(kind, value if isinstance(value, str) else json.dumps(value), param)


def _schema_of(form: ResponseFormat | None) -> JsonObject | None:
    if form is None:
        return None
    named = form.json_schema.definition if form.json_schema else None
    given = [schema for schema in (named, form.definition) if schema is not None]
    if form.type == "text" and given:
        raise RequestError("A schema needs the type 'json_schema', not 'text'.", "response_format.type")
    if form.type == "json_schema" and not (form.json_schema or given):
        raise RequestError(
            "The type 'json_schema' needs a 'json_schema' object.", "response_format.json_schema"
        )
    if len(given) > 1 and given[0] != given[1]:
        raise RequestError("'schema' and 'json_schema.schema' differ. Give one.", "response_format")
    return None if form.type == "text" else next(iter(given), ANY_OBJECT)
