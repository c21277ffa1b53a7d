"""Rewrites a schema where llguidance would refuse it needlessly, or let through what a validator rejects.

A rewrite may allow less than its source, but never more.
"""

from sightserve.engines.schemas.flat import (
    HOLD_ALTERNATIVES,
    HOLD_BY_NAME,
    HOLD_SCHEMAS,
    FlatSchema,
    Keywords,
    Part,
    SchemaError,
)
from sightserve.engines.schemas.numbers import check_constants, is_number, take_bounds
from sightserve.engines.schemas.strings import FORMATS, without_look_ahead
from sightserve.engines.schemas.unions import tagged_branches

ENFORCED = frozenset(
    "$ref const enum exclusiveMaximum exclusiveMinimum format maxItems maxLength maxProperties maximum "
    "minItems minLength minProperties minimum multipleOf pattern required type".split()
).union(HOLD_BY_NAME, HOLD_SCHEMAS)
UNENFORCEABLE = frozenset(
    "$dynamicRef $recursiveRef contains dependencies dependentRequired dependentSchemas if not "
    "unevaluatedItems unevaluatedProperties uniqueItems x-guidance".split()
)


def narrow(schema: FlatSchema, is_closed: bool) -> None:
    """`is_closed`: objects that list properties and say nothing of others get no others."""
    for _, keywords in schema.parts:
        _untangle_union(schema, keywords)
    may_close = is_closed and not any(_combines_objects(keywords) for _, keywords in schema.parts)
    for part in list(schema.parts):
        keywords = part.keywords
        is_nullable = keywords.get("nullable") is True
        _drop_or_refuse(part)
        _narrow_strings(keywords)
        check_constants(part)
        _also(keywords, take_bounds(part))
        _narrow_keys(schema, part, may_close)
        if is_nullable:  # OpenAPI's word, which the OpenAI SDK writes for Zod 3
            schema.parts.append(inner := Part(part.place, dict(keywords)))
            keywords.clear()
            keywords["anyOf"] = [inner.keywords, {"type": "null"}]


def _untangle_union(schema: FlatSchema, keywords: Keywords) -> None:
    if union := tagged_branches(schema, keywords):
        tag, branches = union
        for branch in branches:
            if tag not in branch.setdefault("required", []):  # a tag with a default is not listed
                branch["required"] = [*branch["required"], tag]
        _also(keywords, {"anyOf": keywords.pop("oneOf")})


def _combines_objects(keywords: Keywords) -> bool:
    """Then an object's properties may be spread over parts, which would shut each other out if closed."""
    sources = [keyword for keyword in ("properties", "$ref", *HOLD_ALTERNATIVES) if keyword in keywords]
    is_wrapper = isinstance(parts := keywords.get("allOf", [True]), list) and len(parts) == 1
    return len(sources) > 1 or "oneOf" in keywords or not is_wrapper


def _drop_or_refuse(part: Part) -> None:
    keywords = part.keywords
    if keywords.get("uniqueItems") is False or keywords.get("maxItems") in (0, 1):
        keywords.pop("uniqueItems", None)
    if keywords.get("not") in ({}, True):  # Zod's `undefined`
        keywords.clear()
        keywords["enum"] = []
    for keyword in list(keywords):
        if keyword in UNENFORCEABLE:
            raise SchemaError(keyword, part.place, "is not supported.")
        if keyword not in ENFORCED:
            del keywords[keyword]


def _narrow_strings(keywords: Keywords) -> None:
    name, pattern = keywords.pop("format", None), keywords.get("pattern")
    if isinstance(pattern, str) and (instead := without_look_ahead(pattern)):
        del keywords["pattern"]
        _also(keywords, instead)
    if isinstance(name, str) and name in FORMATS:
        _also(keywords, FORMATS[name])


def _narrow_keys(schema: FlatSchema, part: Part, may_close: bool) -> None:
    keywords = part.keywords
    if "propertyNames" in keywords:
        _spell_out_names(schema, part)
    required, fewest = keywords.get("required", []), keywords.get("minProperties")
    if not isinstance(required, list):
        return
    if is_number(fewest) and fewest > max(len(required), 1):  # a grammar would count one key twice
        raise SchemaError(
            "minProperties", part.place, "is supported up to 1, or the number of required keys."
        )
    listed = keywords.get("properties")
    is_described = isinstance(listed, dict) and all(isinstance(k, str) and k in listed for k in required)
    if may_close and (is_described or ("patternProperties" in keywords and not required)):
        keywords.setdefault("additionalProperties", False)


def _spell_out_names(schema: FlatSchema, part: Part) -> None:
    """For dictionaries whose keys are any string, come from a list, or follow a pattern."""
    keywords = part.keywords
    names = keywords.pop("propertyNames")
    if isinstance(names, dict) and ENFORCED.intersection(names) == {"$ref"}:
        names = schema.target(names)
    if names is True:
        return
    rules = (
        {key: names[key] for key in ENFORCED.intersection(names)} if isinstance(names, dict) else {"not": {}}
    )
    if rules.get("type") == "string":
        del rules["type"]
    if not rules:
        return
    value = schema.define(keywords.get("additionalProperties", True))
    match list(rules.items()) if keywords.keys().isdisjoint(HOLD_BY_NAME) else None:
        case [("enum", list(keys))]:
            keywords["properties"] = {key: value for key in keys if isinstance(key, str)}
        case [("pattern", str(pattern))]:
            keywords["patternProperties"] = {pattern: value}
        case _:
            reason = "is supported only as one 'enum' or 'pattern', without 'properties'."
            raise SchemaError("propertyNames", part.place, reason)
    keywords["additionalProperties"] = False


def _also(keywords: Keywords, more: Keywords) -> None:
    if keywords.keys().isdisjoint(more):
        keywords |= more
    elif isinstance(others := keywords.get("allOf", []), list):  # or llguidance will refuse the schema
        keywords["allOf"] = [*others, more]
