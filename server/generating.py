"""The routes that generate."""

import asyncio

from fastapi import APIRouter, Request
from starlette.responses import Response

from sightserve.engines.errors import cancelled
from sightserve.server import openapi
from sightserve.server.bodies import JsonRoute
from sightserve.server.chat.forms import JsonOrFormRoute
from sightserve.server.chat.replies import ChatCompletion
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.completions.replies import Completion
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.endpoints import CHAT, COMPLETIONS, RESPONSES, Body, Endpoint
from sightserve.server.exchange import Exchange, exchange_of
from sightserve.server.generation.answers import Answers
from sightserve.server.responses import objects as response_objects
from sightserve.server.responses.wire import ResponseRequest
from sightserve.server.service import Service
from sightserve.server.sse import EventStream
from sightserve.server.wire import as_json


def router(service: Service) -> APIRouter:
    routes, with_forms = APIRouter(route_class=JsonRoute), APIRouter(route_class=JsonOrFormRoute)

    async def answer(endpoint: Endpoint[Body], body: Body, http: Request) -> Response:
        exchange = exchange_of(http.scope)
        starting = asyncio.create_task(service.start(endpoint, body, exchange))
        exchange.at_end.callback(starting.cancel)
        watching = asyncio.create_task(_cancel_when_closed(http, exchange))
        exchange.at_end.callback(watching.cancel)
        await asyncio.wait([starting])
        if starting.cancelled():
            raise cancelled()
        answers: Answers = starting.result()
        if body.stream:
            return EventStream(endpoint.chunks(body, answers), endpoint.names_events)
        return Response(as_json(await endpoint.whole(body, answers)), media_type="application/json")

    @with_forms.post(CHAT.path, response_model=ChatCompletion, **openapi.CHAT)
    async def create_chat_completion(body: ChatRequest, http: Request) -> Response:
        return await answer(CHAT, body, http)

    routes.include_router(with_forms)

    @routes.post(RESPONSES.path, response_model=response_objects.Response, **openapi.RESPONSES)
    async def create_response(body: ResponseRequest, http: Request) -> Response:
        return await answer(RESPONSES, body, http)

    @routes.post(COMPLETIONS.path, response_model=Completion, **openapi.COMPLETIONS)
    async def create_completion(body: CompletionRequest, http: Request) -> Response:
        return await answer(COMPLETIONS, body, http)

    return routes


async def _cancel_when_closed(http: Request, exchange: Exchange) -> None:
    while (await http.receive())["type"] != "http.disconnect":
        pass
    exchange.at_end.close()
