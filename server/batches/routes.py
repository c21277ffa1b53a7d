"""`/v1/batches`."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query

from sightserve.server.batches.keeper import Keeper
from sightserve.server.batches.store import Batches
from sightserve.server.batches.wire import Batch, BatchRequest
from sightserve.server.bodies import JsonRoute
from sightserve.server.exchange import Owner
from sightserve.server.storage.listing import Listing


def router(batches: Batches, keeper: Keeper, model: str) -> APIRouter:
    routes = APIRouter(prefix="/v1/batches", route_class=JsonRoute)

    @routes.post("")
    async def create_batch(body: BatchRequest, owner: Owner) -> Batch:
        batch = await asyncio.to_thread(batches.create, body, model, owner)
        keeper.wake()
        return batch

    @routes.get("")
    def list_batches(
        owner: Owner, after: str | None = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
    ) -> Listing[Batch]:
        listing = batches.listing(owner, after or None, limit)
        listing["data"] = list(map(keeper.with_obstacle, listing["data"]))
        return listing

    @routes.get("/{batch_id}")
    def get_batch(batch_id: str, owner: Owner) -> Batch:
        return keeper.with_obstacle(batches.get(batch_id, owner))

    @routes.post("/{batch_id}/cancel")
    async def cancel_batch(batch_id: str, owner: Owner) -> Batch:
        batch = await asyncio.to_thread(batches.cancel, batch_id, owner)
        keeper.wake()
        return batch

    return routes
