"""Rewrites a schema where llguidance would refuse it needlessly, or let through what a validator rejects.

A rewrite may allow less than its source, but never more.
"""

from sightserve.engines.schemas.flat import FlatSchema, Keywords, Part, SchemaError, held
from sightserve.engines.schemas.keywords import ENFORCED, PLAIN_ANNOTATIONS, UNENFORCEABLE
from sightserve.engines.schemas.numbers import check_constants, take_bounds
from sightserve.engines.schemas.objects import check_key_count, close_objects, require_object, spell_out_names
from sightserve.engines.schemas.strings import FORMATS, without_look_ahead
from sightserve.engines.schemas.unions import tagged_branches

COUNTS = ("Items", "Length", "Properties")  # how such keywords end


def narrow(schema: FlatSchema, is_closed: bool, is_object: bool) -> None:
    _refuse_what_is_no_schema(root := schema.target(schema.root))
    if "properties" in root:
        root.setdefault("type", "object")  # or a bare number would fit
    if is_object:
        require_object(schema)
    for _, keywords in schema.parts:
        _untangle_union(schema, keywords)
    if is_closed:
        close_objects(schema)
    for part in schema.parts:
        spell_out_names(schema, part)
    for part in list(schema.parts):
        keywords = part.keywords
        is_nullable = keywords.get("nullable") is True
        _drop_or_refuse(part)
        check_constants(part)
        check_key_count(part)
        _narrow_strings(keywords)
        _also(keywords, take_bounds(part))
        if is_nullable:  # OpenAPI's word, which the OpenAI SDK writes for Zod 3
            schema.parts.append(inner := Part(part.place, dict(keywords)))
            keywords.clear()
            keywords["anyOf"] = [inner.keywords, {"type": "null"}]


def _refuse_what_is_no_schema(root: Keywords) -> None:
    """Such as an example, or a schema in a wrapper. By the standard it would allow anything."""
    strangers = [key for key in root if key not in PLAIN_ANNOTATIONS]
    if strangers and (ENFORCED | UNENFORCEABLE).isdisjoint(root):
        reason = (
            "restricts nothing, and nor does anything beside it. A schema starts with 'type' or 'properties'."
        )
        raise SchemaError(strangers[0][:64], "#", reason)


def _untangle_union(schema: FlatSchema, keywords: Keywords) -> None:
    options = held(keywords, "oneOf", list)
    nullable = [option.pop("nullable", None) is True for option in options if isinstance(option, dict)]
    union = tagged_branches(schema, keywords)
    if any(nullable):  # as a branch of its own, or two would overlap in null
        keywords["oneOf"] = [*options, {"type": "null"}]
    if union:
        tag, branches = union
        for branch in branches:
            if tag not in branch.setdefault("required", []):  # a tag with a default is not listed
                branch["required"] = [*branch["required"], tag]
        _also(keywords, {"anyOf": keywords.pop("oneOf")})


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
        elif (
            keyword.endswith(COUNTS) and isinstance(count := keywords[keyword], float) and count.is_integer()
        ):
            keywords[keyword] = int(count)


def _narrow_strings(keywords: Keywords) -> None:
    name, pattern = keywords.pop("format", None), keywords.get("pattern")
    if isinstance(pattern, str) and (instead := without_look_ahead(pattern)):
        del keywords["pattern"]
        _also(keywords, instead)
    if isinstance(name, str) and name in FORMATS:
        _also(keywords, FORMATS[name])


def _also(keywords: Keywords, more: Keywords) -> None:
    if keywords.keys().isdisjoint(more):
        keywords |= more
    elif isinstance(others := keywords.get("allOf", []), list):  # or llguidance will refuse the schema
        keywords["allOf"] = [*others, more]
