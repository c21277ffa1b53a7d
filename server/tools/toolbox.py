"""The tools of a request, and what may be done with them."""

import json
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import Field

from sightserve.engines.contract import Constraint
from sightserve.engines.errors import RequestError, reading_constraint
from sightserve.engines.schemas.limits import checked_length
from sightserve.server.wire import Exact, JsonObject

MAX_TOOLS = 128
MAX_TOTAL_LENGTH = 2_000_000  # of all their schemas and descriptions

Mode = Literal["none", "auto", "required"]


class Function(Exact):
    name: str = Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")
    description: str = ""
    parameters: JsonObject = {}
    strict: bool = True


class Tool(NamedTuple):
    name: str
    description: str
    arguments: Constraint


class Call(NamedTuple):
    id: str
    name: str
    arguments: str


class Selection(NamedTuple):
    """A request's `tool_choice`."""

    mode: Mode
    names: list[str] | None = None  # None is all of them
    is_single: bool = False


@dataclass(frozen=True)
class Toolbox:
    tools: list[Tool]
    is_required: bool
    is_parallel: bool


def toolbox_of(functions: dict[str, Function], selection: Selection, is_parallel: bool) -> Toolbox | None:
    """The functions come by their places in the request."""
    places: dict[str, str] = {}
    for place, function in functions.items():
        if function.name in places:
            raise RequestError(f"Two tools are named '{function.name}'.", f"{place}.name")
        places[function.name] = place
    names = list(places) if selection.names is None else list(dict.fromkeys(selection.names))
    if unknown := [name for name in names if name not in places]:
        raise RequestError(
            f"'tool_choice' names '{unknown[0][:64]}', which is not in 'tools'.", "tool_choice"
        )
    if selection.mode == "required" and not names:
        raise RequestError("'tool_choice' requires a call, but there is no tool to call.", "tool_choice")
    if selection.mode == "none" or not names:
        return None
    chosen, length = [], 0
    for place in map(places.__getitem__, names):
        chosen.append(tool := _tool(functions[place], f"{place}.parameters"))
        length += len(tool.description) + len(tool.arguments.source)
        if length > MAX_TOTAL_LENGTH:
            raise RequestError(f"The tools are longer than {MAX_TOTAL_LENGTH:,} characters in all.", "tools")
    return Toolbox(chosen, selection.mode == "required", is_parallel and not selection.is_single)


def _tool(function: Function, param: str) -> Tool:
    with reading_constraint(param):
        schema = checked_length(json.dumps(function.parameters or {"properties": {}}))
    # Closed, because LiteLLM strips `additionalProperties`, and no function takes arguments it did not name.
    arguments = Constraint("json", schema, param, is_closed=True, is_object=True)
    return Tool(function.name, function.description.strip(), arguments)
