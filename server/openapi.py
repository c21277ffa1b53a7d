"""What `/docs` shows beyond the types: errors, streams, the form, and examples that run."""

import base64
import io
from typing import Any

from PIL import Image

from sightserve.server.chat import forms
from sightserve.server.errors import ErrorBody
from sightserve.server.wire import JsonObject

ERRORS: dict[int | str, JsonObject] = {
    "4XX": {"model": ErrorBody, "description": "A fault in the request"},
    "5XX": {"model": ErrorBody, "description": "A fault in the server"},
}
_STREAM = {"text/event-stream": {"schema": {"type": "string", "description": "With `stream: true`"}}}


def _red_square() -> str:
    Image.new("RGB", (16, 16), "red").save(file := io.BytesIO(), "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _described(examples: dict[str, JsonObject], **other_bodies: JsonObject) -> dict[str, Any]:
    """Arguments for a route. The examples leave out `model`, so that they run on any server."""
    shown = {name: {"summary": name, "value": body | {"temperature": 0}} for name, body in examples.items()}
    content = {"application/json": {"examples": shown}, **other_bodies}
    return {"responses": {200: {"content": _STREAM}}, "openapi_extra": {"requestBody": {"content": content}}}


_QUESTION, _PICTURE = "What colour is this?", _red_square()
_SCHEMA = {
    "type": "object",
    "properties": {"colour": {"type": "string", "maxLength": 20}},
    "required": ["colour"],
    "additionalProperties": False,
}
_TOOL = {"name": "paint", "description": "Paint the wall.", "parameters": _SCHEMA}
_ORDER = "Paint the wall green."
_PARTS = [
    {"type": "image_url", "image_url": {"url": _PICTURE, "detail": "low"}},
    {"type": "text", "text": _QUESTION},
]
_INPUT_PARTS = [
    {"type": "input_image", "image_url": _PICTURE, "detail": "low"},
    {"type": "input_text", "text": _QUESTION},
]
_FORM = {
    "type": "object",
    "description": "Also takes the other fields of a request.",
    "properties": forms.OWN_FIELDS,
}

CHAT = _described(
    {
        "Text": {"messages": [{"role": "user", "content": "Name three rivers."}], "max_tokens": 40},
        "A picture to JSON": {
            "messages": [{"role": "user", "content": _PARTS}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "paint", "schema": _SCHEMA}},
            "field_confidence": True,
        },
        "A tool call": {
            "messages": [{"role": "user", "content": _ORDER}],
            "tools": [{"type": "function", "function": _TOOL}],
            "tool_choice": "required",
        },
    },
    **{forms.MEDIA_TYPE: {"schema": _FORM}},
)
RESPONSES = _described(
    {
        "Text": {"input": "Name three rivers.", "max_output_tokens": 40},
        "A picture to JSON": {
            "input": [{"role": "user", "content": _INPUT_PARTS}],
            "text": {"format": {"type": "json_schema", "name": "paint", "schema": _SCHEMA}},
        },
        "A tool call": {"input": _ORDER, "tools": [{"type": "function", **_TOOL}], "tool_choice": "required"},
    }
)
COMPLETIONS = _described({"Text": {"prompt": "The longest river in the world is", "logprobs": 2}})
