"""The wire contract, through the OpenAI SDK and plain HTTP, on SmolVLM with default settings."""

import asyncio
import base64
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image
from pydantic import BaseModel
from receipts import draw_receipt
from serving import content, file_bytes, image, text, wait_until

from sightserve.engines.errors import EngineError
from sightserve.server import sse

ROUTE = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Name three rivers."}]
ENDLESS = {"messages": HELLO, "ignore_eos": True}
JPEG = file_bytes(draw_receipt(3)[0], "JPEG")


def says(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition}}}


def test_models(server):
    (model,) = server.client.models.list().data
    assert (model.id, model.max_model_len) == ("HuggingFaceTB/SmolVLM-256M-Instruct", 8192)
    assert server.client.models.retrieve(model.id) == server.client.models.retrieve("smolvlm") == model
    with pytest.raises(openai.NotFoundError) as raised:
        server.ask("Hi", model="gpt-4o")
    assert raised.value.code == "model_not_found" and raised.value.request_id


def test_a_stream_follows_the_protocol(server):
    body = {
        "messages": HELLO,
        "n": 2,
        "max_tokens": 5,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    response = server.http.post(ROUTE, json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, last = (json.loads(event.removeprefix("data: ")) for event in events)
    assert len({(c["id"], c["created"], c["model"], c["object"]) for c in [*chunks, last]}) == 1
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert [chunk["choices"][0]["index"] for chunk in chunks[:2]] == [0, 1]
    for index in (0, 1):
        first, *middle, final = (c["choices"][0] for c in chunks if c["choices"][0]["index"] == index)
        assert first["delta"]["role"] == "assistant" and final["delta"] == {} and final["finish_reason"]
        assert all(list(choice["delta"]) == ["content"] and not choice["finish_reason"] for choice in middle)
    assert all(chunk.choices for chunk in server.ask("Hi", stream=True))


def test_streamed_and_whole_replies_agree(server):
    options = {"model": "smolvlm", "messages": HELLO, "seed": 5, "max_completion_tokens": 24, "max_tokens": 1}
    options |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"cache_prompt": False, "min_tokens": 12}}
    whole = server.client.chat.completions.create(**options)
    with server.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert (content(streamed), streamed.usage) == (content(whole), whole.usage)
    assert streamed.choices[0].logprobs.model_dump() == whole.choices[0].logprobs.model_dump()
    assert (
        b"".join(bytes(entry.bytes) for entry in whole.choices[0].logprobs.content)
        == f" {content(whole)}".encode()
    )

    stop = content(whole)[10:16]
    cut = server.client.chat.completions.create(**options, stop=stop)
    assert (content(cut), cut.choices[0].finish_reason) == (content(whole).partition(stop)[0], "stop")


@pytest.mark.parametrize("extra", [None, {"guided_regex": "Once [a-z ]{60}"}])
def test_the_same_seed_gives_the_same_answer_from_the_cache(server, extra):
    options = {"seed": 3, "temperature": 1, "max_tokens": 30, "logprobs": True}
    fresh, cached = (server.ask("Tell a tale of a fox and a ferry.", extra, **options) for _ in range(2))
    assert cached.choices == fresh.choices
    assert cached.usage.prompt_tokens_details.cached_tokens == cached.usage.prompt_tokens


@pytest.mark.parametrize(
    ("stop", "expected"),
    [(None, "猫 é🙂 end."), ("🙂 e", "猫 é"), (["é🙃", "d."], "猫 é🙂 en"), (".x", "猫 é🙂 end.")],
)
def test_characters_and_stop_strings_may_be_split_over_tokens(puppet, stop, expected):
    puppet.says(*["猫 é🙂 end."] * 2)
    pieces = [c.choices[0].delta.content for c in puppet.ask("Hi", stop=stop, max_tokens=40, stream=True)]
    assert "".join(filter(None, pieces)) == content(puppet.ask("Hi", stop=stop, max_tokens=40)) == expected
    assert len(pieces) > 4


def test_usage_can_come_with_every_chunk(puppet):
    puppet.says("abc")
    chunks = puppet.ask(
        "Hi", stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True}
    )
    assert [chunk.usage.completion_tokens for chunk in chunks] == [0, 2, 3, 4, 5, 5]


def test_logprobs_are_the_models_own(server):
    plain = server.ask("Hi", max_tokens=1, logprobs=True, top_logprobs=3, extra={"cache_prompt": False})
    bent = server.ask(
        "Hi",
        max_tokens=1,
        logprobs=True,
        top_logprobs=3,
        extra={"cache_prompt": False},
        temperature=2,
        logit_bias={"81": 100},
    )
    assert content(bent) == "a" and bent.choices[0].logprobs.content[0].logprob < -3
    assert (
        bent.choices[0].logprobs.content[0].top_logprobs == plain.choices[0].logprobs.content[0].top_logprobs
    )


def test_usage_and_the_caches(server):
    parts = [text("Usage: "), image(JPEG, "low"), text("What is it?")]
    first = server.ask(parts, n=3, temperature=1, extra={"ignore_eos": True}).usage
    details = first.prompt_tokens_details
    assert (details.image_tokens, details.text_tokens) == (64, first.prompt_tokens - 64)
    assert (first.completion_tokens, first.total_tokens) == (24, first.prompt_tokens + 24)
    assert details.cached_tokens < 8
    assert server.ask(parts).usage.prompt_tokens_details.cached_tokens == first.prompt_tokens
    assert server.ask(parts, {"cache_salt": "mine"}).usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("colours", [("red", "blue"), ("blue", "red")])
def test_images_in_several_turns_keep_their_order(server, colours):
    first, second = (image(Image.new("RGB", (64, 64), colour), "low") for colour in colours)
    messages = [{"role": "user", "content": [first, text("What colour is this?")]}]
    sentences = {"guided_choice": ["The colour is red.", "The colour is blue."]}
    reply = server.ask(messages, sentences)
    messages += [
        reply.choices[0].message.model_dump(),
        {"role": "user", "content": [second, text("What colour is this?")]},
    ]
    answers = content(reply), content(server.ask(messages, sentences))
    assert answers == tuple(f"The colour is {colour}." for colour in colours)


def test_parse_returns_a_model(server):
    class Verdict(BaseModel):
        is_river: bool

    reply = server.client.chat.completions.parse(model="smolvlm", messages=HELLO, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        (schema({"const": {"b": 1, "a": [2]}}), '{"b": 1, "a": [2]}'),
        ({"response_format": {"type": "json_object", "schema": {"const": 3}}}, "3"),
        ({"response_format": {"type": "json_object"}, "logit_bias": {"109": 100}}, "{}"),
        ({"structured_outputs": {"json": '{"const": 3}'}}, "3"),
        ({"structured_outputs": {"regex": "a{3}"}}, "aaa"),
        ({"structured_outputs": {"grammar": 'root ::= "ab"'}}, "ab"),
        ({"guided_json": {"const": 3}}, "3"),
        ({"grammar": 'start: "ab"'}, "ab"),
        ({"structured_outputs": {"json": {"const": [1, 2]}, "disable_any_whitespace": True}}, "[1, 2]"),
        (
            {
                "structured_outputs": {
                    "json": {"properties": {}, "type": "object"},
                    "disable_additional_properties": True,
                }
            },
            "{}",
        ),
        ({"structured_outputs": {"choice": ["ab"]}}, "ab"),
        ({"guided_json": {"const": [1, 2]}, "guided_whitespace_pattern": ""}, "[1,2]"),
        ({"json_schema": {"const": 3}, "chat_template_kwargs": {"enable_thinking": False}}, "3"),
        ({"regex": "ab"}, "ab"),
        ({"ebnf": 'root ::= "ab"'}, "ab"),
        ({"guided_regex": "a\nb|a", "stop": "\n"}, "a"),
    ],
)
def test_constraints(server, fields, answer):
    reply = server.ask("Hi", fields, max_tokens=40)
    assert (content(reply), reply.choices[0].finish_reason) == (answer, "stop")


def test_what_cannot_change_the_answer_is_tolerated(server):
    wrapped = base64.encodebytes(JPEG).decode().rstrip("=\n")
    loose = [
        {
            "type": "image_url",
            "image_url": {"url": f"data:text/plain;base64,{wrapped}", "detail": "low"},
            "x": 1,
        }
    ]
    fields = {
        "user": "u",
        "store": False,
        "tools": [],
        "stop": None,
        "top_p": None,
        "modalities": ["text"],
        "novel": 1,
    }
    fields |= {"stream_options": {"include_usage": True, "include_obfuscation": False}}
    alone = {"cache_prompt": False}
    found = server.ask(
        [{"role": "developer", "content": "Be brief."}, {"role": "user", "name": "a", "content": loose}],
        fields | alone,
    )
    clean = server.ask(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [image(JPEG, "low")]}], alone
    )
    assert content(found) == content(clean)


@pytest.mark.parametrize(
    ("fields", "param", "clue"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages[0].role", "user"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "needs content"),
        (
            {"messages": [{"role": "user", "content": "half \ud83d"}]},
            "messages[0].content",
            "unicode",
        ),
        ({"temperature": 2.1}, "temperature", "2"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"n": 0}, "n", "1"),
        ({"max_tokens": 0}, "max_tokens", "1"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs"),
        ({"logit_bias": {"49280": 1}}, "logit_bias", "outside the vocabulary"),
        ({"stop": [1]}, "stop[0]", "string"),
        ({"functions": [{}]}, "functions", "tools"),
        ({"modalities": ["audio"]}, "modalities", "not supported"),
        ({"web_search_options": {}}, "web_search_options", "not supported"),
        ({"guided_whatever": "x"}, "guided_whatever", "not supported"),
        (
            {"structured_outputs": {"structural_tag": "x"}},
            "structured_outputs.structural_tag",
            "not supported",
        ),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice", "one constraint"),
        ({"guided_json": {}, "guided_whitespace_pattern": "[ |\t]?"}, "guided_json", "whitespace"),
        ({"field_confidence": True}, "field_confidence", "JSON"),
        ({"chat_template_kwargs": {"tools": []}}, "chat_template_kwargs.tools", "not supported"),
        (schema({"description": "half \ud83d"}), None, "surrogate"),
        ({"guided_regex": "a\\"}, "guided_regex", "backslash"),
        ({"guided_regex": "a" * 500_001}, "guided_regex", "longer than"),
        ({"guided_json": '{"a":' * 3000 + "1" + "}" * 3000}, "guided_json", "100 levels"),
        ({"messages": [{"role": "user", "content": "x", "images": ["x"]}]}, "messages[0]", "'images'"),
        (says(text("a") | {"image_url": "x"}), "messages[0].content[0]", "'image_url'"),
        ({"guided_choice": []}, "guided_choice", "at least one"),
        ({"guided_regex": "(a"}, "guided_regex", "regex"),
        ({"guided_json": "[1]"}, "guided_json", "object"),
        ({"guided_grammar": "root ::= ("}, "guided_grammar", "GBNF"),
        (schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (schema({"x-guidance": {"lenient": True}}), "response_format", "x-guidance"),
        (says({"type": "file", "file": {}}), "messages[0].content[0]", "exactly one"),
        ({"system": "Be brief."}, "system", "role"),
        (says(text("a"), {"type": "text"}), "messages[0].content[1].text", "required"),
        (says({"type": "input_audio", "input_audio": {"data": ""}}), "messages[0].content[0]", "no audio"),
        (
            says({"type": "image_url", "image_url": "picture.png"}),
            "messages[0].content[0]",
            "invalid_image_url",
        ),
        (
            says({"type": "image_url", "image_url": "data:;base64,@@"}),
            "messages[0].content[0]",
            "invalid_base64_image",
        ),
        (says(image(JPEG, "huge")), "messages[0].content[0].image_url.detail", "original"),
        (says(image(JPEG, "low"), image(b"words")), "messages", "Image 2 is not in a supported format"),
        (says(image(JPEG[:5000])), "messages", "image_parse_error"),
        (says(image(Image.new("1", (9000, 9000)))), "messages", "image_too_large"),
        (says(text("word " * 9000)), "messages", "context_length_exceeded"),
        (says(*[image(JPEG)] * 30), "messages", "This model's maximum context length is 8192 tokens"),
    ],
)
def test_bad_input_is_a_400_before_any_chunk(server, fields, param, clue):
    body = json.dumps({"messages": HELLO, "stream": True, "max_tokens": 1} | fields)
    response = server.http.post(ROUTE, content=body, headers={"content-type": "application/json"})
    assert response.status_code == 400 and response.headers["x-request-id"]
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["param"] == param and clue in f"{error['message']} {error['code']}"


@pytest.mark.parametrize(
    ("body", "kind", "clue"),
    [
        ('{"messages": []}', "application/x-www-form-urlencoded", "Content-Type: application/json"),
        ('{"messages": [', "application/json", "not valid JSON"),
        ("[]", "application/json", "The body"),
        ("", "application/json", "The body"),
    ],
)
def test_bad_bodies(server, body, kind, clue):
    response = server.http.post(ROUTE, content=body, headers={"content-type": kind})
    assert response.status_code == 400 and clue in response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {"n": 20},
        says(*[image(draw_receipt(seed)[0]) for seed in range(20, 26)]),
        says(*[image(draw_receipt(seed)[0]) for seed in range(30, 36)])
        | {"tools": [{"type": "function", "function": {"name": "a"}}]},
    ],
)
def test_hanging_up_frees_the_work(server, stream, fields):
    body = json.dumps(ENDLESS | fields | {"stream": stream}).encode()
    headers = ["Host: localhost", "Content-Type: application/json", f"Content-Length: {len(body)}"]
    head = "\r\n".join([f"POST {ROUTE} HTTP/1.1", *headers, "\r\n"])
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(head.encode() + body)
        wait_until(lambda: sum(server.load()) == fields.get("n", 1))
    wait_until(lambda: server.load() == (0, 0), seconds=20)  # left to run, it would take minutes


def test_more_clients_than_slots_each_get_their_own_stream(server):
    with ThreadPoolExecutor(24) as pool:
        replies = pool.map(lambda n: server.ask(f"Say {n}.", {"guided_regex": f"{n}-[a-z]"}), range(24))
    assert [content(reply)[:-2] for reply in replies] == [str(n) for n in range(24)]


@pytest.mark.parametrize("depth", [1500, 7000])
def test_a_long_chain_of_references_does_not_stop_the_engine(server, depth):
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(depth)}
    chain = {"$ref": "#/$defs/d0", "$defs": links | {f"d{depth}": {"type": "null"}}}
    response = server.http.post(ROUTE, json={"messages": HELLO, "max_tokens": 2} | schema(chain))
    assert response.status_code in (200, 400) and "backtrace" not in response.text
    assert server.ask("Hi").choices


def test_one_token_is_enough_to_classify(server):
    reply = server.ask("Is 1 or 2 larger?", {"guided_choice": ["1", "2"]}, max_tokens=1, logprobs=True)
    (entry,) = reply.choices[0].logprobs.content
    assert entry.token == content(reply) and reply.choices[0].finish_reason == "stop"


def test_a_slow_stream_pings_and_a_late_failure_is_an_error_event(monkeypatch):
    async def chunks():
        await asyncio.sleep(0.1)
        yield {"a": "\u2028"}
        raise EngineError("Broken.")

    async def collect():
        sent = asyncio.Queue()
        await sse.EventStream(chunks()).stream_response(sent.put)
        bodies = [sent.get_nowait().get("body") for _ in range(sent.qsize())]
        await asyncio.sleep(0.05)
        assert sent.empty()
        return [body.decode() for body in bodies if body]

    monkeypatch.setattr(sse, "PING_SECONDS", 0.01)
    first, *_, data, error = asyncio.run(collect())
    assert (first, data) == (": ping\n\n", 'data: {"a":"\\u2028"}\n\n')
    assert json.loads(error.removeprefix("data: "))["error"]["message"] == "Broken."
