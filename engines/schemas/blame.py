"""Finds the part of a schema that llguidance refuses, since its messages name no place."""

import functools
import json
import time
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

from sightserve.engines.schemas.flat import HOLD_BY_NAME, HOLD_SCHEMAS, FlatSchema, Keywords, SchemaError

PATIENCE_SECONDS = 0.3  # of the processor


def blame(schema: FlatSchema) -> SchemaError | None:
    deadline, complaint_about = time.process_time() + PATIENCE_SECONDS, functools.cache(_complaint)
    for keyword, place, suspect in _suspects(schema):
        if time.process_time() > deadline:
            break
        if complaint := complaint_about(json.dumps(suspect)):
            if complaint.startswith("oneOf"):
                return SchemaError("oneOf", place, "has branches that may overlap. Use 'anyOf'.")
            return SchemaError(keyword, place, f"cannot be enforced: {complaint[:300]}")
    return None


def _suspects(schema: FlatSchema) -> Iterator[tuple[str, str, Keywords]]:
    """Each keyword alone, then each part without its children, then each part whole, innermost first."""
    bare = [
        (place, {key: _without_children(key, value) for key, value in keywords.items() if key != "$ref"})
        for place, keywords in schema.parts
    ]
    for place, keywords in bare:
        for keyword, value in keywords.items():
            yield keyword, place, {keyword: value}
    for place, keywords in bare:
        yield "', '".join(keywords), place, keywords
    for place, keywords in reversed(schema.parts):
        if combining := [key for key in ("oneOf", "allOf", "anyOf", "$ref") if key in keywords]:
            yield combining[0], place, schema.standalone(keywords)


def _without_children(keyword: str, value: Any) -> Any:
    def blank(child: Any) -> Any:
        return {} if isinstance(child, dict) else child

    if keyword in HOLD_BY_NAME and isinstance(value, dict):
        return {name: blank(child) for name, child in value.items()}
    if keyword in HOLD_SCHEMAS and isinstance(value, list):
        return [child for child in value if not isinstance(child, dict | bool)] or [{}]
    if keyword == "enum" and value == []:
        return [None]
    return blank(value) if keyword in HOLD_SCHEMAS else value


def _complaint(schema: str) -> str:
    return " ".join(LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {schema}}}]}}').split())
