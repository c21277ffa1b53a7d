"""Which keys an object may have."""

from typing import Any

from sightserve.engines.schemas.flat import HOLD_BY_NAME, FlatSchema, Keywords, Part, SchemaError, held
from sightserve.engines.schemas.keywords import ENFORCED, UNENFORCEABLE, types_of
from sightserve.engines.schemas.strings import FORMATS


def require_object(schema: FlatSchema) -> None:
    """Of the whole answer."""
    views = list(schema.views(schema.root))
    for view in views:
        view.pop("nullable", None)
    outermost = next((view for view in views if "$ref" not in view), {})
    if "object" not in types_of(outermost):
        raise SchemaError("type", "#", "must be 'object' for a tool's parameters.")
    outermost["type"] = "object"


def close_objects(schema: FlatSchema) -> None:
    """Gives no other keys to objects that list some and say nothing of the rest.

    Where several parts speak of one object, each would shut out the keys of the others, so those stay open.
    """
    staying_open: set[int] = set()
    for _, keywords in schema.parts:
        sources = [keyword for keyword in (*HOLD_BY_NAME, "required", "$ref", "anyOf") if keyword in keywords]
        sources += held(keywords, "allOf", list) + held(keywords, "oneOf", list)
        if len(sources) > 1:
            views = list(schema.views(keywords))
            listing = [view for view in views if not view.keys().isdisjoint(HOLD_BY_NAME)]
            required = {str(key) for view in views for key in held(view, "required", list)}
            if len(listing) > 1 or any(required - held(view, "properties", dict).keys() for view in listing):
                staying_open.update(map(id, listing))
    for _, keywords in schema.parts:
        if id(keywords) not in staying_open and not keywords.keys().isdisjoint(HOLD_BY_NAME):
            keywords.setdefault("additionalProperties", False)


def check_key_count(part: Part) -> None:
    """A grammar would count a key of the model's own choice twice."""
    keywords, fewest = part.keywords, part.keywords.get("minProperties")
    is_closed = keywords.get("additionalProperties") is False and "patternProperties" not in keywords
    is_open = not is_closed and "object" in types_of(keywords)
    if is_open and isinstance(fewest, int | float) and fewest > max(len(held(keywords, "required", list)), 1):
        raise SchemaError(
            "minProperties", part.place, "is supported up to 1, or the number of required keys."
        )


def spell_out_names(schema: FlatSchema, part: Part) -> None:
    """Replaces `propertyNames`, for dictionaries whose keys come from a list or follow a pattern."""
    keywords = part.keywords
    if not (rules := _rules(schema, keywords.pop("propertyNames", True))):
        return
    value = schema.define(keywords.get("additionalProperties", True))
    match rules if keywords.keys().isdisjoint(HOLD_BY_NAME) else None:
        case {"enum": list(keys), **others} if not others:
            schema.spend(len(str(keys)))
            keywords["properties"] = {key: value for key in keys if isinstance(key, str)}
        case {"pattern": str(pattern), **others} if not others:
            schema.spend(len(pattern))
            keywords["patternProperties"] = {pattern: value}
        case dict() if rules.keys() <= {"minLength", "maxLength"} and all(
            type(n) is int for n in rules.values()
        ):
            lengths = f"{rules.get('minLength', 0)},{rules.get('maxLength', '')}"
            keywords["patternProperties"] = {rf"^[\s\S]{{{lengths}}}$": value}
        case _:
            reason = "is supported only as a list, a pattern, lengths, dates or UUIDs, without 'properties'."
            raise SchemaError("propertyNames", part.place, reason)
    keywords["additionalProperties"] = False


def _rules(schema: FlatSchema, names: Any) -> Keywords:
    if isinstance(names, dict) and (ENFORCED | UNENFORCEABLE).intersection(names) == {"$ref"}:
        names = schema.target(names)
    if not isinstance(names, dict):
        return {} if names is True else {"enum": []}
    rules = {keyword: names[keyword] for keyword in (ENFORCED | UNENFORCEABLE) & names.keys()}
    if rules.get("type") == "string":
        del rules["type"]
    if "const" in rules and "enum" not in rules:
        rules["enum"] = [rules.pop("const")]
    if rules.keys() == {"format"}:
        return FORMATS.get(str(rules["format"]), {})
    return rules
