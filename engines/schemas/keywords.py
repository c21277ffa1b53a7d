"""What becomes of each keyword. Any that is in neither of the first two sets is an annotation."""

from typing import Any

from sightserve.engines.schemas.flat import HOLD_BY_NAME, HOLD_SCHEMAS, Keywords

ENFORCED = frozenset(
    "$ref const enum exclusiveMaximum exclusiveMinimum format maxItems maxLength maxProperties maximum "
    "minItems minLength minProperties minimum multipleOf pattern required type".split()
).union(HOLD_BY_NAME, HOLD_SCHEMAS)
UNENFORCEABLE = frozenset(
    "$dynamicRef $recursiveRef contains dependencies dependentRequired dependentSchemas if not "
    "unevaluatedItems unevaluatedProperties uniqueItems x-guidance".split()
)
# With only these, a schema allows any value on purpose.
PLAIN_ANNOTATIONS = frozenset("$comment $id $schema default description examples title".split())


def types_of(keywords: Keywords) -> list[Any]:
    """Those that `type` allows, which is all of them where it is missing."""
    kinds = keywords.get("type", ["array", "boolean", "null", "number", "object", "string"])
    return kinds if isinstance(kinds, list) else [kinds]
