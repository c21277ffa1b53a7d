"""Gives each request an id, and accounts for it in one line of the log."""

import asyncio
import logging
import re
from http import HTTPMethod

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sightserve.engines.errors import EngineDown
from sightserve.server.admission import Admission, Ticket
from sightserve.server.errors import ErrorResponse, describe
from sightserve.server.exchange import Exchange
from sightserve.server.metrics import Metrics

log = logging.getLogger(__name__)


class RequestLog:
    def __init__(self, app: ASGIApp, admission: Admission, metrics: Metrics) -> None:
        self._app, self._admission, self._metrics = app, admission, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        exchange = scope["exchange"] = Exchange(Ticket(self._admission))
        status = 0

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["x-request-id"] = exchange.id
                if replica := exchange.notes.get("replica"):
                    headers["x-sightserve-replica"] = str(replica)
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:  # it has outlasted the drain
            exchange.error = EngineDown.for_good()
            if not status:
                await ErrorResponse(exchange.error)(scope, receive, send_with_id)
        finally:
            exchange.close()
            self._record(scope, exchange, status)

    def _record(self, scope: Scope, exchange: Exchange, status: int) -> None:
        """By the route's pattern, since a mistaken path or a query may hold anything."""
        route = getattr(scope.get("route"), "path", "-")
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "-"
        fields = {"id": exchange.id, "method": method, "route": route, "status": status}
        fields |= {"seconds": round(exchange.seconds, 3), "client": _client(scope)}
        code = None
        if exchange.error:
            details = describe(exchange.error).body["error"]
            code = exchange.notes["error"] = details["code"] or details["type"]
        self._metrics.count_request(route, status, code)
        log.info("request", extra={"fields": fields | exchange.notes})


def _client(scope: Scope) -> str:
    """A proxy on loopback may name it, in `X-Forwarded-For`."""
    address: str = (scope["client"] or "-")[0]
    return address if re.fullmatch("[0-9a-fA-F:.]{1,45}", address) else "-"
