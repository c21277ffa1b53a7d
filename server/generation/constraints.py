"""The many spellings of a constraint, reduced to one."""

import json
from typing import Any

from sightserve.engines.contract import Constraint, ConstraintKind
from sightserve.engines.errors import RequestError, reading_constraint
from sightserve.engines.schemas.limits import checked_length
from sightserve.server.generation.options import NamedSchema, Options, ResponseFormat
from sightserve.server.wire import JsonObject

ANY_OBJECT: JsonObject = {"type": "object"}

Spelling = tuple[str, ConstraintKind, Any]


def constraint_of(options: Options, *more: Spelling) -> Constraint | None:
    outputs = options.structured_outputs
    spellings: list[Spelling] = [
        *more,
        ("response_format", "json", _schema_of(options.response_format)),
        ("structured_outputs.json", "json", outputs.definition),
        ("structured_outputs.json_object", "json", ANY_OBJECT if outputs.json_object else None),
        ("structured_outputs.regex", "regex", outputs.regex),
        ("structured_outputs.choice", "choice", outputs.choice),
        ("structured_outputs.grammar", "grammar", outputs.grammar),
        ("guided_json", "json", options.guided_json),
        ("guided_regex", "regex", options.guided_regex),
        ("guided_choice", "choice", options.guided_choice),
        ("guided_grammar", "grammar", options.guided_grammar),
        ("json_schema", "json", options.json_schema),
        ("regex", "regex", options.regex),
        ("grammar", "grammar", options.grammar or None),  # llama.cpp's clients send "" for none
        ("ebnf", "grammar", options.ebnf),
    ]
    given = [spelling for spelling in spellings if spelling[2] is not None]
    if not given:
        return None
    param, kind, value = given[-1]
    if len(given) > 1:
        raise RequestError(f"Give one constraint, not both '{given[0][0]}' and '{param}'.", param)
    if value == []:
        raise RequestError("There must be at least one choice.", param)
    whitespace = outputs.whitespace_pattern
    whitespace = options.guided_whitespace_pattern if whitespace is None else whitespace
    with reading_constraint(param):
        return Constraint(
            kind,
            checked_length(value if isinstance(value, str) else json.dumps(value)),
            param,
            is_closed=outputs.disable_additional_properties,
            whitespace=whitespace and checked_length(whitespace),
        )


def schema_in(kind: str, named: NamedSchema, param: str) -> JsonObject | None:
    """A format's schema, with the description that was given beside it."""
    if kind == "text":
        if named.definition is not None:
            raise RequestError("A schema needs the type 'json_schema', not 'text'.", f"{param}.type")
        return None
    schema = ANY_OBJECT if named.definition is None else named.definition
    descriptions = [
        text for text in (named.description, schema.get("description")) if text and isinstance(text, str)
    ]
    return schema | {"description": "\n".join(dict.fromkeys(descriptions))} if named.description else schema


def _schema_of(form: ResponseFormat | None) -> JsonObject | None:
    if form is None:
        return None
    named = form.json_schema or NamedSchema()
    given = [schema for schema in (named.definition, form.definition) if schema is not None]
    if form.type == "json_schema" and not (form.json_schema or given):
        raise RequestError(
            "The type 'json_schema' needs a 'json_schema' object.", "response_format.json_schema"
        )
    if len(given) > 1 and given[0] != given[1]:
        raise RequestError("'schema' and 'json_schema.schema' differ. Give one.", "response_format")
    named = named.model_copy(update={"definition": next(iter(given), None)})
    return schema_in(form.type, named, "response_format")
