"""How calls are written: one a line, as `name {arguments}`. The name is left out if there is only one."""

import json
import secrets
from dataclasses import dataclass
from typing import NamedTuple

from sightserve.engines.contract import Constraint
from sightserve.server.tools.toolbox import Call, Tool

MAX_CALLS = 16  # small models repeat themselves without end


class CallPiece(NamedTuple):
    """Some of a call's arguments. A call's first piece has none, and alone has its id and name."""

    number: int
    arguments: str = ""
    id: str = ""
    name: str = ""


@dataclass(frozen=True)
class CallFormat:
    tools: list[Tool]  # the first is called first
    is_parallel: bool

    @property
    def has_names(self) -> bool:
        return len(self.tools) > 1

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


class CallReader:
    """Takes apart what the grammar has let through, however it is cut into pieces."""

    def __init__(self, call_format: CallFormat) -> None:
        self._format = call_format
        self._num_calls = 0
        self._name: str | None = ""  # as far as it has come, and None within the arguments

    def read(self, text: str) -> list[CallPiece]:
        pieces = []
        for index, line in enumerate(text.split("\n")):
            if index:
                self._name = ""
            if self._name is not None and line:
                if self._format.has_names:
                    name, has_ended, line = (self._name + line).partition(" ")
                    if not has_ended:
                        self._name = name
                        continue
                else:
                    name = self._format.tools[0].name
                pieces.append(CallPiece(self._num_calls, id=f"call_{secrets.token_hex(12)}", name=name))
                self._num_calls, self._name = self._num_calls + 1, None
            if line:
                pieces.append(CallPiece(self._num_calls - 1, line))
        return pieces


def whole_calls(pieces: list[CallPiece]) -> list[Call]:
    return [
        Call(
            first.id, first.name, "".join(piece.arguments for piece in pieces if piece.number == first.number)
        )
        for first in pieces
        if first.id
    ]
