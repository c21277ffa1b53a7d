"""What `/docs` and the manual say of the API is true, and leaves nothing out."""

import re
from pathlib import Path

import jsonschema
import openai.types
import pytest
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params

from sightserve.server.chat.wire import ChatRequest
from sightserve.server.completions.wire import CompletionRequest
from sightserve.server.generation import unsupported
from sightserve.server.responses.wire import ResponseRequest

ROUTES = {
    "/v1/chat/completions": (ChatRequest, chat_params.CompletionCreateParamsStreaming),
    "/v1/responses": (ResponseRequest, response_create_params.ResponseCreateParamsStreaming),
    "/v1/completions": (
        CompletionRequest,
        openai.types.completion_create_params.CompletionCreateParamsStreaming,
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_examples_run_and_fit_the_schemas(server, route):
    description = server.http.get("/openapi.json").json()
    operation = description["paths"][route]["post"]

    def validate(value, holder):
        jsonschema.validate(value, holder["content"]["application/json"]["schema"] | description)

    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    assert examples and "422" not in operation["responses"]
    for example in examples.values():
        validate(example["value"], operation["requestBody"])
        response = server.http.post(route, json=example["value"])
        assert response.status_code == 200
        validate(response.json(), operation["responses"]["200"])
    validate(server.http.post(route, json={}).json(), operation["responses"]["4XX"])
    with pytest.raises(jsonschema.ValidationError):
        validate({}, operation["responses"]["200"])


@pytest.mark.parametrize("route", ROUTES)
def test_the_manual_settles_every_field_of_the_sdk_and_of_ours(route):
    ours, sdk = ROUTES[route]
    settled = unsupported.IGNORED.union(unsupported.REFUSED, unsupported.REFUSED_UNLESS, ours.model_fields)
    assert set(sdk.__annotations__) <= settled
    assert settled <= set(re.findall(r"`(\w+)", (Path(__file__).parents[1] / "docs/fields.md").read_text()))
