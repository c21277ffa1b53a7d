"""Shows the playground the files that a browser cannot."""

import base64

from fastapi import APIRouter, Request

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality
from sightserve.server.bodies import bounded
from sightserve.server.documents.drawing import Drawing
from sightserve.server.documents.kinds import kind_of
from sightserve.server.documents.orders import Order
from sightserve.server.generation.modalities import Modalities
from sightserve.server.wire import JsonObject


def router(drawing: Drawing, modalities: Modalities) -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.post("/playground/preview")
    async def preview(http: Request) -> JsonObject:
        data = await bounded(http).body()
        if (kind := kind_of(data)) == "sound":
            raise RequestError("The playground takes no sound. Send it to the API as 'input_audio'.")
        if kind == "video":
            modalities.check(Modality.VIDEO)
        pages = await drawing.carry_out(Order("preview", kind, data, "low"))
        urls = [f"data:image/jpeg;base64,{base64.b64encode(file).decode()}" for file in pages.files]
        return {"pages": len(pages.sizes), "previews": urls, "seconds": pages.seconds}

    return routes
