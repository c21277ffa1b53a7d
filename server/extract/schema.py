"""The user's schema, and the places in an answer that get a column each."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from sightserve.engines.schemas.flat import HOLD_ALTERNATIVES, FlatSchema, Keywords, held
from sightserve.engines.schemas.keywords import types_of
from sightserve.engines.schemas.objects import close_objects
from sightserve.server.extract.problems import RunError

Place = tuple[str, ...]  # keys, from the root down
_REFERENCE_TO_ROOT = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')  # or to anything within it


class Schema:
    def __init__(self, path: Path) -> None:
        self.places: list[Place] = []
        self.is_open = False  # whether an answer may have values elsewhere
        try:
            self.definition = json.loads(path.read_bytes())
            self._flat = FlatSchema(json.dumps(self.definition))
            close_objects(self._flat)  # as the server is asked to
            self._lay_out(self._flat.root, (), set())
        except OSError as error:
            raise RunError(f"Cannot read the schema {path}: {error.strerror}.") from error
        except json.JSONDecodeError as error:
            raise RunError(
                f"The schema {path} is not JSON at line {error.lineno}, column {error.colno}: {error.msg} "
                "(JSON allows no comments, trailing commas or other quotes than straight double ones)."
            ) from error
        except UnicodeDecodeError as error:
            raise RunError(f"The schema {path} is not Unicode text: save it as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            raise RunError(f"The schema {path} is not valid: {error}") from error
        digest = hashlib.sha256(json.dumps(self.definition, sort_keys=True).encode()).hexdigest()
        self.id = f"s{digest[:7]}"  # the letter keeps a spreadsheet from taking it for a number
        self._optional = _optional_keys(self.definition)

    def as_asked(self) -> Keywords:
        """A small model passes over keys that it may leave out, so it must write them, if only with null."""
        if not self._optional:
            return dict(self.definition)
        members = {key: self.definition["properties"][key] | {"nullable": True} for key in self._optional}
        required = [*self.definition.get("required", []), *members]
        return {
            **self.definition,
            "properties": self.definition["properties"] | members,
            "required": required,
        }

    def as_promised(self, answer: Any) -> Any:
        if not isinstance(answer, dict):
            return answer
        return {key: value for key, value in answer.items() if value is not None or key not in self._optional}

    def _lay_out(self, start: Any, place: Place, above: set[int]) -> None:
        views = list(self._flat.views(start))
        objects = [view for view in views if held(view, "properties", dict)]
        shapes = [view for view in views if _is_a_shape(view)]
        is_recursive = any(id(view) in above for view in objects)
        if not objects or is_recursive or not all(view in objects for view in shapes):
            self.places.append(place)
            return
        members: dict[str, list[Any]] = {}
        for view in objects:
            self.is_open |= view.get("additionalProperties") is not False or "patternProperties" in view
            for key, member in view["properties"].items():
                members.setdefault(key, []).append(member)
        for key, alternatives in members.items():
            self._lay_out({"anyOf": alternatives}, (*place, key), above | set(map(id, objects)))


def _optional_keys(root: Keywords) -> list[str]:
    """At the top level, and only where requiring them changes nothing else."""
    rules = ["$ref", "minProperties", "maxProperties", "patternProperties", *HOLD_ALTERNATIVES]
    is_entangled = not root.keys().isdisjoint(rules) or _REFERENCE_TO_ROOT.search(json.dumps(root))
    if is_entangled or not isinstance(required := root.get("required", []), list):
        return []
    members = held(root, "properties", dict)
    return [key for key in members if key not in required and isinstance(members[key], dict)]


def _is_a_shape(view: Keywords) -> bool:
    """False for null, and for a part that only leads to others."""
    return types_of(view) != ["null"] and view.keys().isdisjoint(["$ref", *HOLD_ALTERNATIVES])
