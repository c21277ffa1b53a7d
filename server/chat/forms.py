"""A multipart form, as the JSON body that it stands for."""

import asyncio
import base64
from typing import Any, get_args

from pydantic import BaseModel
from python_multipart.exceptions import FormParserError
from starlette.requests import Request
from starlette.responses import Response

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail
from sightserve.server.bodies import Handler, JsonRoute, Parsed, bounded
from sightserve.server.bounded_json import JsonError, read_json
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.errors import blaming
from sightserve.server.generation.unsupported import IGNORED
from sightserve.server.validation import parse
from sightserve.server.wire import JsonObject

MEDIA_TYPE = "multipart/form-data"
MAX_FIELDS = 1000
OWN_FIELDS: dict[str, JsonObject] = {
    "image": {"type": "array", "items": {"type": "string", "format": "binary"}},
    "file": {"type": "string", "format": "binary", "description": "As `image`: PDFs, video and sound too"},
    "prompt": {"type": "string", "examples": ["What is in this picture?"]},
    "system": {"type": "string", "examples": [""]},
    "schema": {"type": "string", "format": "binary", "description": "A JSON schema for the answer"},
    "detail": {"type": "string", "enum": list(get_args(Detail))},
    "num_frames": {"type": "integer", "description": "To sample from each video"},
}
# These are taken as they are typed, even if they look like JSON.
TEXT_FIELDS = frozenset(
    "cache_salt detail ebnf grammar guided_grammar guided_regex guided_whitespace_pattern model prompt regex "
    "stop system".split()
)
KNOWN_FIELDS = IGNORED.union(OWN_FIELDS, ChatRequest.model_fields) - {"messages"}


class JsonOrFormRoute(JsonRoute):
    async def serve(self, request: Request, model: type[BaseModel], handle: Handler) -> Response:
        if not request.headers.get("content-type", "").lower().startswith(MEDIA_TYPE):
            return await super().serve(request, model, handle)
        fields = await _fields(bounded(request))
        media_field = next((name for name in ("image", "file") if name in dict(fields)), "prompt")
        body = await asyncio.to_thread(lambda: parse(model, _body(fields)))
        with blaming({"messages": media_field, "response_format": "schema"}):
            return await handle(Parsed(request, body))


async def _fields(request: Request) -> list[tuple[str, str | bytes]]:
    try:
        async with request.form(max_files=MAX_FIELDS, max_fields=MAX_FIELDS) as form:
            return [
                (name, value if isinstance(value, str) else await value.read())
                for name, value in form.multi_items()
            ]
    except FormParserError as error:
        raise RequestError("The form is malformed.") from error


def _body(fields: list[tuple[str, str | bytes]]) -> JsonObject:
    """Pictures and prompts make one message, in the order in which they came."""
    body: JsonObject = {}
    parts: list[JsonObject] = []
    for name, value in fields:
        if name not in KNOWN_FIELDS:
            raise RequestError(
                f"A form has no field '{name[:64]}'. Send 'image', 'prompt' and 'schema'.", name[:64]
            )
        if value == "" and name != "guided_whitespace_pattern":  # a box left empty
            continue
        if name in ("image", "file"):
            parts.append({"type": "file", "file": _source(name, value)})
        elif name == "prompt":
            parts.append({"type": "text", "text": _read(name, value)})
        elif name == "stop":
            stop = _read(name, value)
            body.setdefault(name, []).extend(_json(name, value) if stop.startswith('["') else [stop])
        elif name in body:
            raise RequestError(f"The form gives '{name}' twice.", name)
        else:
            body[name] = _read(name, value)
    if not parts:
        raise RequestError("The form needs an 'image' or a 'prompt'.", "prompt")
    if (detail := body.pop("detail", "auto")) not in get_args(Detail):
        raise RequestError(f"'detail' must be one of {', '.join(get_args(Detail))}.", "detail")
    num_frames = body.pop("num_frames", None)
    for part in parts:
        part.get("file", {}).update(detail=detail, num_frames=num_frames)
    if "schema" in body:
        if not isinstance(schema := body.pop("schema"), dict) or "response_format" in body:
            raise RequestError("'schema' must be a JSON object, and the only constraint.", "schema")
        body["response_format"] = {"type": "json_schema", "schema": schema}
    system = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
    return body | {"messages": [*system, {"role": "user", "content": parts}]}


def _source(name: str, value: str | bytes) -> JsonObject:
    if isinstance(value, bytes):
        return {"file_data": f"data:;base64,{base64.b64encode(value).decode()}"}
    if ":" not in value[:8]:
        raise RequestError(f"'{name}' must be a file. With curl, put @ before its name.", name)
    return {"file_url": value}


def _read(name: str, value: str | bytes) -> Any:
    is_json = (
        name == "schema" or isinstance(value, bytes) or value.lstrip("\ufeff \r\n").startswith(("{", "["))
    )
    if is_json and name not in TEXT_FIELDS:
        return _json(name, value)
    try:
        return _bytes(value).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(f"'{name}' is not UTF-8 text.", name) from error


def _json(name: str, value: str | bytes) -> Any:
    try:
        return read_json(_bytes(value))
    except JsonError as error:
        advice = " With curl, put @ before a file's name." * (name == "schema" and isinstance(value, str))
        raise RequestError(f"'{name}' is not JSON: {error}.{advice}", name) from error


def _bytes(value: str | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.encode()
