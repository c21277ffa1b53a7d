"""One request, from its arrival to its last byte. A batch's line is one too."""

import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from starlette.types import Scope

from sightserve.engines.errors import EngineDown, RequestError
from sightserve.server.admission import Ticket
from sightserve.server.keys import NOBODY


@dataclass
class Exchange:
    ticket: Ticket
    owner: str = NOBODY
    id: str = field(default_factory=lambda: secrets.token_hex(16))
    arrived_at: float = field(default_factory=time.monotonic)
    error: Exception | None = None
    notes: dict[str, int | float | str] = field(default_factory=dict)  # for the log: nothing that was typed
    at_end: ExitStack = field(default_factory=ExitStack)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.arrived_at

    def close(self) -> None:
        self.at_end.close()
        self.ticket.give_back()
        if isinstance(error := self.error, RequestError | EngineDown):
            # Its frames hold the body in a cycle, which the collector may not come to for gigabytes.
            error.__traceback__ = error.__cause__ = error.__context__ = None


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["exchange"]
    return exchange


async def _owner(request: Request) -> str:
    return exchange_of(request.scope).owner


Owner = Annotated[str, Depends(_owner)]  # for a route's parameter
