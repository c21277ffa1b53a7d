"""Finds the `oneOf`s whose branches a tag tells apart. llguidance cannot see that through references."""

from typing import Any

from sightserve.engines.schemas.flat import FlatSchema, Keywords


def tagged_branches(schema: FlatSchema, keywords: Keywords) -> tuple[str, list[Keywords]] | None:
    """The tag, and the objects that a `oneOf` ends in, if no two of its branches allow the same tag."""
    if not isinstance(options := keywords.get("oneOf"), list):
        return None
    groups = [_alternatives(schema, option) for option in options]
    branches = [branch for group in groups for branch in group]
    if not (branches and all(map(_is_object, branches))):
        return None
    match keywords.get("discriminator"):
        case {"propertyName": str(tag)}:
            tags = [tag]
        case _:
            schema.spend(sum(len(branch.get("required", [])) for branch in branches))
            tags = sorted(
                set.intersection(*(set(map(str, branch.get("required", []))) for branch in branches))
            )
    for tag in tags:
        allowed = [
            [_constants(schema, branch["properties"].get(tag)) for branch in group] for group in groups
        ]
        by_option = [set().union(*group) for group in allowed]
        if all(map(all, allowed)) and len(set().union(*by_option)) == sum(map(len, by_option)):
            return tag, branches
    return None


def _alternatives(schema: FlatSchema, start: Any) -> list[Any]:
    """Schemas of which a value that fits `start` fits at least one."""
    found: list[Any] = []
    pending = [start]
    while pending:
        schema.spend()  # which also ends a circle of references
        match pending.pop():
            case {"nullable": True}:
                found.append(True)
            case {"$ref": _} as keywords:
                pending.append(schema.target(keywords))
            case {"oneOf": list(options)} | {"anyOf": list(options)}:
                pending += options
            case other:
                found.append(other)
    return found


def _is_object(branch: Any) -> bool:
    match branch:
        case {"type": "object", "properties": dict()}:
            return isinstance(branch.get("required", []), list)
    return False


def _constants(schema: FlatSchema, start: Any) -> set[str | float]:
    """The values that a tag may have. Empty where they are not a plain list."""
    values = []
    for alternative in _alternatives(schema, start):
        match alternative:
            case {"const": value}:
                values.append(value)
            case {"enum": list(listed)}:
                schema.spend(len(listed))
                values += listed
            case _:
                return set()
    return set(values) if all(isinstance(value, str | int | float) for value in values) else set()
