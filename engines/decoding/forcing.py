"""Whether it is safe to let llguidance work out the text that a grammar forces.

It writes such a run out whole, holding the GIL, and stops only at its limit on terminals. So a line of Lark
can cost gigabytes at any point of an answer. Without forcing, the same answers come a token a step.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from sightserve.engines.schemas.flat import DEFINITIONS, Keywords, held

LONGEST_RUN = 100_000
SHORT_TERMINAL = 80  # as many of these as llguidance allows in a run make 2 MB

_REGEX_PIECE = re.compile(
    r"(?P<open>\((?:\?[a-zA-Z-]*:)?)|(?P<close>\))|(?P<bar>\|)|\{\s*(?P<count>\d+)[^}]*\}"
    r"|(?P<one>\\[pPxuU]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\])|(?P<text>\w+(?!\{)|[^?*+^$])",
    re.DOTALL,
)
_LARK_PIECE = re.compile(
    r'(?P<unknown>%json|%lark|%regex|&|~(?!\s*\d)|"no_forcing"\s*:\s*true)|(?:#|//)[^\n]*'
    r'|"(?P<text>(?:\\.|[^"\\])*)"i?|/(?P<regex>(?:\\.|[^/\\])+)/[a-z]*|(?P<one><[^<>\s]+>)'
    r"|^[ \t]*[!?]*(?P<heading>%?[\w-]+)(?P<options>[ \t]*\[)?|[{~]\s*(?P<count>\d+)"
    r"|(?P<name>@?[a-zA-Z_][\w-]*)|(?P<open>[(\[])|(?P<close>[)\]])|(?P<bar>\|)",
    re.DOTALL | re.MULTILINE,
)


def may_force(grammar: Mapping[str, Any]) -> bool:
    """For an entry of llguidance's list, once that has compiled."""
    try:
        lengths = (
            _Schema(grammar["json_schema"]) if "json_schema" in grammar else _Lark(grammar["lark_grammar"])
        )
    except (RecursionError, OverflowError):
        return False
    return lengths.whole <= LONGEST_RUN or lengths.terminal <= SHORT_TERMINAL


class _Lengths:
    """The most text that a grammar asks for, with each repeat at its fewest, and the most in one terminal."""

    whole: float
    terminal: float = 0

    def _as_terminal(self, length: float) -> float:
        self.terminal = max(self.terminal, length)
        return length


class _Lark(_Lengths):
    def __init__(self, source: str) -> None:
        self._bodies: dict[str, list[re.Match[str]]] = {}
        self._lengths: dict[str, float] = {}
        self._terminals: set[str] = set()
        body: list[re.Match[str]] = []
        for piece in _LARK_PIECE.finditer(source):
            if name := piece["heading"]:
                body = self._bodies.setdefault(name, [])
                if name.isupper() or piece["options"]:  # such as `stop`, which make a rule into one
                    self._terminals.add(name)
            elif piece.lastgroup:
                body.append(piece)
        self.whole = max(map(self._named, self._bodies))

    def _named(self, name: str) -> float:
        if name not in self._bodies:
            return math.inf if name.startswith("@") else 1
        if name not in self._lengths:
            self._lengths[name] = math.inf  # if it is met within itself
            self._lengths[name] = _longest(self._bodies[name], self._piece)
            if name in self._terminals:
                self._as_terminal(self._lengths[name])
        return self._lengths[name]

    def _piece(self, piece: re.Match[str]) -> float:
        if piece["name"]:
            return self._named(piece["name"])
        if piece["unknown"]:
            return self._as_terminal(math.inf)
        return self._as_terminal(_regex_length(piece["regex"]) if piece["regex"] else _plain_length(piece))


class _Shape(NamedTuple):
    """In pieces, since one part of a schema may give a value its items and another their number."""

    fixed: float = 0
    item: float = 0
    repeats: float = 1

    @property
    def length(self) -> float:
        return self.fixed + self.item * self.repeats


class _Schema(_Lengths):
    def __init__(self, root: Keywords) -> None:
        self._definitions = held(root, "$defs", dict)
        self._shapes: dict[str, _Shape] = {}
        self._patterns: dict[str, float] = {}
        self.whole = self._shape(root).length

    def _shape(self, schema: Any) -> _Shape:
        if not isinstance(schema, dict):
            return _Shape()
        shapes = [self._own_shape(schema), *map(self._shape, held(schema, "allOf", list))]
        for keyword in ("anyOf", "oneOf"):
            if options := held(schema, keyword, list):
                shapes.append(_Shape(*map(max, zip(*map(self._shape, options), strict=True))))
        if name := schema.get("$ref"):
            if name not in self._shapes:
                self._shapes[name] = _Shape(math.inf)  # if it is met within itself
                self._shapes[name] = self._shape(self._definitions[name.removeprefix(DEFINITIONS)])
            shapes.append(self._shapes[name])
        fixed, items, repeats = zip(*shapes, strict=True)
        return _Shape(sum(fixed), sum(items), max(repeats))

    def _own_shape(self, schema: Keywords) -> _Shape:
        properties, required = held(schema, "properties", dict), held(schema, "required", list)
        by_pattern = held(schema, "patternProperties", dict)
        constants = [*held(schema, "enum", list), schema.get("const")]
        value = max(held(schema, "minLength", int), *(len(json.dumps(constant)) for constant in constants))
        patterns = map(self._pattern, [held(schema, "pattern", str), *by_pattern])
        fixed = sum(
            map(self._as_terminal, [value, *patterns, *(len(str(key)) for key in [*properties, *required])])
        )
        listed = [*properties.values(), *held(schema, "prefixItems", list), *held(schema, "items", list)]
        repeated = [
            *map(schema.get, ("items", "additionalItems", "additionalProperties")),
            *by_pattern.values(),
        ]
        return _Shape(
            fixed + sum(self._shape(child).length for child in listed),
            sum(self._shape(child).length for child in repeated),
            max(1, held(schema, "minItems", int), held(schema, "minProperties", int), len(required)),
        )

    def _pattern(self, pattern: str) -> float:
        if pattern not in self._patterns:
            self._patterns[pattern] = _regex_length(pattern)
        return self._patterns[pattern]


def _regex_length(regex: str) -> float:
    return _longest(_REGEX_PIECE.finditer(regex), _plain_length)


def _plain_length(piece: re.Match[str]) -> float:
    return 1 if piece["one"] else len(piece["text"])


def _longest(pieces: Iterable[re.Match[str]], length_of: Callable[[re.Match[str]], float]) -> float:
    """Of an expression's alternatives."""
    outer: list[tuple[float, float]] = []
    longest = before = last = 0.0  # the alternative under way is `before`, then `last`
    for piece in pieces:
        match piece.lastgroup:
            case "open":
                outer.append((longest, before + last))
                longest = before = last = 0
            case "close":
                last = max(longest, before + last)
                longest, before = outer.pop() if outer else (0, 0)
            case "bar":
                longest, before, last = max(longest, before + last), 0, 0
            case "count":
                last *= max(int(piece["count"]), 1)
            case _:
                before, last = before + last, length_of(piece)
    return max(longest, before + last, *map(sum, outer))
