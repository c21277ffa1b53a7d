"""A schema with its references resolved, and its parts laid out in a list."""

import heapq
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.jsonschema import DRAFT202012, specification_with

from sightserve.engines.schemas.limits import MAX_DEPTH, WORK_OF_A_PART, ConstraintError, Work, checked_json

Keywords = dict[str, Any]

LONGEST_PLACE = 300
DEFINITIONS = "#/$defs/"
HOLD_BY_NAME = ("properties", "patternProperties")
HOLD_ALTERNATIVES = ("anyOf", "oneOf", "allOf")
HOLD_SCHEMAS = (
    *HOLD_ALTERNATIVES,
    *("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames"),
)
_GIVEN_NAME = re.compile(r'"(?:\$?id|\$anchor|\$dynamicAnchor)": "([^"\\]*(?:\\.[^"\\]*)*)')


class SchemaError(ConstraintError):
    def __init__(self, keyword: str, place: str, reason: str) -> None:
        super().__init__(f"'{keyword}' at {place} {reason}")


class Part(NamedTuple):
    place: str  # where the author wrote it, as a JSON pointer
    keywords: Keywords


class FlatSchema:
    """A copy of what the root can reach. Each `$ref` in it names one of `definitions`."""

    def __init__(self, source: str, work: Work | None = None) -> None:
        """Raises `ValueError`, as do the other methods."""
        schema = checked_json(source)
        if not isinstance(schema, dict):
            raise ConstraintError("a schema must be a JSON object.")
        self.spend = (work or Work()).spend
        dialect = schema.get("$schema")
        self._dialect = specification_with(dialect if isinstance(dialect, str) else "", DRAFT202012)
        self.parts: list[Part] = []
        self.definitions: dict[str, Any] = {}
        self._references: dict[int, str] = {}  # by the identity of what the author wrote
        # A queue, since chains of references may be longer than Python's stack is deep.
        self._uncopied: list[tuple[str, Any, str, Any]] = []
        self.root = {"$ref": self._refer_to(schema, "#", self._resolver(schema))}
        while self._uncopied:
            name, *original = self._uncopied.pop()
            self.definitions[name] = self._copy(*original)

    def views(self, start: Any) -> Iterator[Keywords]:
        """The parts that all speak of one value, outermost first."""
        pending, seen = [start], set()
        while pending:
            self.spend()
            if isinstance(view := pending.pop(), dict) and id(view) not in seen:
                seen.add(id(view))
                yield view
                pending += reversed(
                    [part for keyword in HOLD_ALTERNATIVES for part in held(view, keyword, list)]
                )
                pending += [self.target(view)] if "$ref" in view else []

    def define(self, schema: Any) -> Keywords:
        """A reference to the schema, so that it can be used many times without being written out."""
        name = str(len(self.definitions))
        self.definitions[name] = schema
        return {"$ref": DEFINITIONS + name}

    def target(self, keywords: Keywords) -> Any:
        return self.definitions[keywords["$ref"].removeprefix(DEFINITIONS)]

    def standalone(self, keywords: Keywords) -> Keywords:
        return keywords | {"$defs": self.definitions}

    def _resolver(self, schema: Keywords) -> Any:
        resource, text = self._resource(schema, "#"), json.dumps(schema)
        uri = resource.id() or ""
        registry: Registry[Any] = Registry().with_resource(uri, resource)
        if names := _GIVEN_NAME.findall(text):
            # Nested names add up to an address, which each further name and each reference is joined to.
            longest_address = sum(heapq.nlargest(MAX_DEPTH // 2, map(len, names)))
            self.spend(longest_address // 2 * (len(names) + text.count('"$ref": ')))
            with suppress(Exception):  # a reference that needs the search will fail in the same way
                registry = registry.crawl()  # or each reference to a name would search the whole schema
        return registry.resolver(uri)

    def _refer_to(self, schema: Any, place: str, resolver: Any) -> str:
        if id(schema) not in self._references:
            reference = self._references[id(schema)] = self.define(None)["$ref"]
            self._uncopied.append((reference.removeprefix(DEFINITIONS), schema, place, resolver))
        return self._references[id(schema)]

    def _copy(self, schema: Any, place: str, resolver: Any) -> Any:
        self.spend(WORK_OF_A_PART)
        if not isinstance(schema, dict):
            return schema
        copy = dict(schema)
        self.parts.append(Part(place, copy))

        def child(value: Any, *steps: str | int) -> Any:
            where = "/".join([place, *map(pointer_step, steps)])[:LONGEST_PLACE]
            self.spend(len(str(steps[-1])))
            is_object = isinstance(value, dict)
            scope = resolver.in_subresource(self._resource(value, where)) if is_object else resolver
            return self._copy(value, where, scope)

        for keyword, value in schema.items():
            if keyword in HOLD_BY_NAME and isinstance(value, dict):
                copy[keyword] = {name: child(item, keyword, name) for name, item in value.items()}
            elif keyword in HOLD_SCHEMAS and isinstance(value, list):
                copy[keyword] = [child(item, keyword, index) for index, item in enumerate(value)]
            elif keyword in HOLD_SCHEMAS:
                copy[keyword] = child(value, keyword)
            elif keyword == "$ref":
                try:
                    found = resolver.lookup(value)
                except Exception as error:  # on a malformed schema the library raises all kinds
                    raise SchemaError(keyword, place, "names nothing in this schema.") from error
                copy[keyword] = self._refer_to(found.contents, value[:LONGEST_PLACE], found.resolver)
            else:
                self.spend(len(str(value)))
        return copy

    def _resource(self, schema: Keywords, place: str) -> Resource[Any]:
        resource = self._dialect.create_resource(schema)
        try:
            resource.id()
        except AttributeError as error:
            raise SchemaError("$id", place, "must be a string.") from error
        return resource


def held(keywords: Keywords, keyword: str, kind: type) -> Any:
    """Empty where the keyword is missing or malformed. llguidance will refuse the second."""
    return value if isinstance(value := keywords.get(keyword), kind) else kind()


def pointer_step(step: str | int) -> str:
    return str(step).replace("~", "~0").replace("/", "~1")
