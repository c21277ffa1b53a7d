"""What the model is told about a schema."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sightserve.engines.contract import Constraint
from sightserve.engines.errors import reading_constraint
from sightserve.engines.schemas.flat import FlatSchema, Keywords, held
from sightserve.engines.schemas.limits import Work

LONGEST_MEANING = 200  # characters beside a key; the prompt has the whole description
DEEPEST_INDENT = 12
MOST_OPTIONS = 20

_Child = tuple[int, str | None, bool, Any]  # a field's depth, key and whether it is optional, and its schema


class Field(NamedTuple):
    depth: int  # in objects
    key: str | None  # the root and the items of an array have none
    is_optional: bool
    descriptions: list[str]
    options: list[Any]


def fields_of(constraint: Constraint | None, work: Work | None = None) -> list[Field]:
    """The root, then each field in order."""
    if not (constraint and constraint.kind == "json"):
        return []
    with reading_constraint(constraint.param):
        return list(_fields(FlatSchema(constraint.source, work)))


def listing(fields: list[Field]) -> list[str]:
    """A line for each field below the root, worded as the model will meet it beside its key."""
    lines = []
    for depth, key, _, descriptions, options in fields[1:]:
        about = " ".join(descriptions)
        line = f"{about} ({key})" if about and key else about or key
        if line and options:
            line += f": {' or '.join(json.dumps(option, ensure_ascii=False) for option in options)}"
        lines += [f"{'  ' * min(depth, DEEPEST_INDENT)}- {line}"] if line else []
    return lines


def asking_for(fields: list[Field]) -> list[str]:
    lines = listing(fields)
    return ["Answer in JSON with these fields:", *lines] if lines else ["Answer in JSON."]


def note_on(fields: list[Field]) -> str:
    """For the prompt. Empty where the schema describes nothing."""
    if not any(field.descriptions for field in fields):
        return ""
    return "\n".join([*fields[0].descriptions, *asking_for(fields)])


def key_meanings(fields: Iterable[Field]) -> dict[str, str]:
    """For the keys that mean the same wherever they stand."""
    meanings: dict[str, set[str]] = {}
    for field in fields:
        if field.key:
            text = " ".join(field.descriptions[0].split()) if field.descriptions else ""
            meanings.setdefault(field.key, set()).add(text[:LONGEST_MEANING])
    return {key: text for key, (text, *others) in meanings.items() if text and not others}


def _fields(schema: FlatSchema) -> Iterator[Field]:
    """What is used in several places is opened only in the first."""
    opened: set[int] = set()
    pending: list[_Child] = [(0, None, False, schema.root)]
    while pending:
        depth, key, is_optional, start = pending.pop()
        views = list(schema.views(start))
        texts = [
            held(view, "description", str)[: LONGEST_MEANING if id(view) in opened else None]
            for view in views
        ]
        enums = [held(view, "enum", list) for view in views]
        options = (
            [option for enum in enums for option in enum] if sum(map(len, enums)) <= MOST_OPTIONS else []
        )
        schema.spend(len(str([texts, options])))
        yield Field(depth, key, is_optional, [*filter(None, dict.fromkeys(map(str.strip, texts)))], options)
        fresh = [view for view in views if id(view) not in opened]
        opened.update(map(id, fresh))
        pending += reversed([child for view in fresh for child in _children(view, depth + (key is not None))])


def _children(view: Keywords, depth: int) -> Iterator[_Child]:
    required = set(map(str, held(view, "required", list)))
    for key, child in held(view, "properties", dict).items():
        yield depth, key, key not in required, child
    unnamed = [*held(view, "prefixItems", list), *held(view, "items", list)]
    unnamed += [
        view.get("items"),
        view.get("additionalProperties"),
        *held(view, "patternProperties", dict).values(),
    ]
    yield from ((depth, None, False, child) for child in unnamed if isinstance(child, dict))
