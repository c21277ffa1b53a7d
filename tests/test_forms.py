"""Multipart forms on the chat route."""

import json

import pytest
from PIL import Image
from serving import content, file_bytes, image, text

ROUTE = "/v1/chat/completions"
RED, BLUE = (file_bytes(Image.new("RGB", (64, 64), colour)) for colour in ("red", "blue"))


def post(server, *fields, **options):
    """Text is sent as a field, and bytes as a file."""
    parts = [(name, ("a.bin" if isinstance(value, bytes) else None, value)) for name, value in fields]
    return server.http.post(ROUTE, files=parts, **options)


def test_a_form_is_the_request_that_it_stands_for(server):
    fields = [("prompt", "[First] "), ("image", RED), ("prompt", "\ufeffthen é".encode()), ("image", BLUE)]
    fields += [("system", "{Be brief}"), ("detail", "low"), ("seed", "4"), ("max_tokens", "9"), ("top_p", "")]
    fields += [("logprobs", "true"), ("stop", "[x"), ("stop", '["zz"]'), ("logit_bias", '{"30": -5}')]
    parts = [text("[First] "), image(RED, "low"), text("then é"), image(BLUE, "low")]
    messages = [{"role": "system", "content": "{Be brief}"}, {"role": "user", "content": parts}]
    options = {"seed": 4, "max_tokens": 9, "logprobs": True, "logit_bias": {"30": -5}, "temperature": 1}
    expected = server.ask(messages, **options)
    (choice,) = post(server, *fields).json()["choices"]
    assert choice["logprobs"] == expected.choices[0].logprobs.model_dump()
    events = post(server, *fields, ("stream", "true")).text.split("\n\n")[:-2]
    deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
    assert "".join(delta.get("content", "") for delta in deltas) == content(expected)


SCHEMA = '{\r\n"const": "é"\r\n}'


@pytest.mark.parametrize(
    "schema", [SCHEMA, "\ufeff" + SCHEMA, *(SCHEMA.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16"))]
)
def test_a_schema_as_editors_save_it(puppet, schema):
    (choice,) = post(puppet, ("prompt", "Hi"), ("schema", schema)).json()["choices"]
    assert choice["message"]["content"] == '"é"'


@pytest.mark.parametrize(
    ("field", "param", "clue"),
    [
        (("photo", RED), "photo", "no field"),
        (("image", "photo.jpg"), "image", "@"),
        (("image", b""), "image", "Image 1"),
        (("schema", "schema.json"), "schema", "put @"),
        (("schema", b'{"schema": {}}'), "schema", "restricts nothing"),
        (("schema", b"[1]"), "schema", "object"),
        (("prompt", b"\xff"), "prompt", "UTF-8"),
        (("detail", "huge"), "detail", "original"),
        (("temperature", "hot"), "temperature", "number"),
        (("seed", "2"), "seed", "twice"),
    ],
)
def test_bad_forms(puppet, field, param, clue):
    response = post(puppet, ("prompt", "Hi"), ("seed", "1"), field)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and clue in error["message"]


def test_a_broken_form_is_a_400(puppet):
    for kind in ("multipart/form-data", "multipart/form-data; boundary=x"):
        assert puppet.http.post(ROUTE, content="junk", headers={"content-type": kind}).status_code == 400


def test_only_our_own_pages_may_send_a_form(puppet):
    for origin, status in ((str(puppet.http.base_url), 200), ("https://example.org", 403), ("http://[", 403)):
        assert post(puppet, ("prompt", "Hi"), headers={"origin": origin}).status_code == status
    through_proxy = {"origin": "https://example.org", "sec-fetch-site": "same-origin"}
    assert post(puppet, ("prompt", "Hi"), headers=through_proxy).status_code == 200
