"""Calls for any model: one a line, as `name {arguments}`. The name is left out if there is only one."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from sightserve.engines.contract import Constraint
from sightserve.server.tools.toolbox import Call, Tool

MAX_CALLS = 16  # small models repeat themselves without end
NAME = r"(?P<name>[\w-]+)"
GAP = r"[ \n]{0,8}"  # between an opener and the brace of its call


class Openings(NamedTuple):
    """What turns an answer that may be text into calls."""

    at_start: tuple[str, ...]
    anywhere: str = ""  # before a brace, since models also speak of it, above all when they think


@dataclass(frozen=True)
class CallFormat:
    tools: list[Tool]  # the first is called first
    is_parallel: bool

    @property
    def has_names(self) -> bool:
        return len(self.tools) > 1

    @property
    def heading(self) -> str:
        """A regex for what leads up to a call's arguments."""
        return f"{NAME} " if self.has_names else r"(?=\{)"

    @property
    def openings(self) -> Openings | None:
        """None if the answer is calls from its start."""
        return None

    def constraint(self) -> Constraint:
        parts = parts_for(self.tools)
        calls = [
            f"{json.dumps(tool.name + ' ') * self.has_names} @{rule}"
            for tool, rule in zip(self.tools, parts, strict=True)
        ]
        more = f' ("\\n" call){{0,{MAX_CALLS - 1}}}' * self.is_parallel
        return Constraint("grammar", f"start: {calls[0]}{more}\ncall: {' | '.join(calls)}", "tools", parts)


def parts_for(tools: list[Tool]) -> dict[str, Constraint]:
    return {f"tool-{index}": tool.arguments for index, tool in enumerate(tools)}


def as_text(call: Call) -> str:
    return f"{call.name} {call.arguments}"
