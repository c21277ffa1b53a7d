"""What the model is told about a schema."""

import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sightserve.engines.contract import Constraint
from sightserve.engines.schemas.flat import HOLD_ALTERNATIVES, FlatSchema, Keywords

LONGEST_MEANING = 200  # characters beside a key; the prompt has the whole description
LONGEST_PATH = 200
MOST_OPTIONS = 20


class Field(NamedTuple):
    path: str  # such as items[].price, and empty for the root
    key: str | None
    descriptions: list[str]
    options: list[Any]


def fields_of(constraint: Constraint | None) -> list[Field]:
    """The root, then each field in order. What is used in several places is opened only in the first."""
    try:
        written = json.loads(constraint.source) if constraint and constraint.kind == "json" else None
        if not isinstance(written, dict):
            return []
        schema = FlatSchema(written)
    except (ValueError, RecursionError):
        return []  # the engine refuses it, and says why
    fields: list[Field] = []
    opened: set[int] = set()
    pending: list[tuple[str, str | None, Any]] = [("", None, schema.root)]
    while pending:
        path, key, start = pending.pop()
        views = list(_views(schema, start, opened))
        descriptions = [text.strip() for view in views if isinstance(text := view.get("description"), str)]
        options = [option for view in views for option in _held(view, "enum", list)]
        fields.append(Field(path, key, list(filter(None, dict.fromkeys(descriptions))), options))
        fresh = [view for view in views if id(view) not in opened]
        opened.update(map(id, fresh))
        pending += reversed([child for view in fresh for child in _children(view, path[-LONGEST_PATH:])])
    return fields


def listing(fields: list[Field]) -> list[str]:
    """A line for each field below the root."""
    lines = []
    for path, key, descriptions, options in fields[1:]:
        line = f"- {path}"
        if 0 < len(options) <= MOST_OPTIONS:
            line += f" ({' or '.join(json.dumps(option, ensure_ascii=False) for option in options)})"
        if key is not None or descriptions:
            lines.append(f"{line}: {' '.join(descriptions)}" if descriptions else line)
    return lines


def note_on(fields: list[Field]) -> str:
    """For the prompt. Empty where the schema describes nothing."""
    if not any(field.descriptions for field in fields):
        return ""
    lines = listing(fields)
    request = "Answer in JSON with these fields:" if lines else "Answer in JSON."
    return "\n".join([*fields[0].descriptions, request, *lines])


def key_meanings(fields: Iterable[Field]) -> dict[str, str]:
    """For the keys that mean the same wherever they stand."""
    meanings: dict[str, set[str]] = {}
    for field in fields:
        if field.key:
            text = " ".join(field.descriptions[0].split()) if field.descriptions else ""
            meanings.setdefault(field.key, set()).add(text[:LONGEST_MEANING])
    return {key: text for key, (text, *others) in meanings.items() if text and not others}


def _views(schema: FlatSchema, start: Any, opened: set[int]) -> Iterator[Keywords]:
    """The parts of the schema that all speak of one value."""
    pending, seen = [start], set()
    while pending:
        if isinstance(view := pending.pop(), dict) and id(view) not in seen:
            seen.add(id(view))
            yield view
            if id(view) not in opened:  # or many uses of one large union would each walk all of it
                pending += reversed([item for word in HOLD_ALTERNATIVES for item in _held(view, word, list)])
                pending += [schema.target(view)] if "$ref" in view else []


def _children(view: Keywords, path: str) -> Iterator[tuple[str, str | None, Any]]:
    for key, child in _held(view, "properties", dict).items():
        yield f"{path}.{key}".removeprefix("."), key, child
    for index, child in enumerate(_held(view, "prefixItems", list) or _held(view, "items", list)):
        yield f"{path}[{index}]", None, child
    if child := _held(view, "items", dict):
        yield f"{path}[]", None, child
    for child in filter(
        None, [_held(view, "additionalProperties", dict), *_held(view, "patternProperties", dict).values()]
    ):
        yield f"{path}.*".removeprefix("."), None, child


def _held(view: Keywords, keyword: str, kind: type) -> Any:
    return value if isinstance(value := view.get(keyword), kind) else kind()
