"""`/v1/responses`, through the OpenAI SDK and against the SDK's own types."""

import json
from itertools import groupby

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from receipts import receipt_file
from serving import content, image, text
from test_tools import BOTH, CLOCK, THREE_CALLS, WEATHER, Receipt

ROUTE = "/v1/responses"
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
TEXT_EVENTS = "content_part.added output_text.delta output_text.done content_part.done".split()
CALL_EVENTS = ["function_call_arguments.delta", "function_call_arguments.done"]


def events_of(server, **body):
    events = []
    for block in server.http.post(ROUTE, json=body | {"stream": True}).text.strip().split("\n\n"):
        name, data = block.split("\n")
        events.append(TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def said(response):
    return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]


@pytest.mark.parametrize(
    ("line", "fields", "items", "ending"),
    [
        ("猫 says hi", {"top_logprobs": 2}, [TEXT_EVENTS], "completed"),
        ("猫 says hi", {"max_output_tokens": 6}, [TEXT_EVENTS], "incomplete"),
        ("", {}, [[name for name in TEXT_EVENTS if "delta" not in name]], "completed"),
        (THREE_CALLS, {"tools": TOOLS, "tool_choice": "required"}, [CALL_EVENTS] * 3, "completed"),
        (
            THREE_CALLS,
            {"tools": TOOLS, "tool_choice": "required", "max_output_tokens": 14},
            [CALL_EVENTS],
            "incomplete",
        ),
    ],
)
def test_events_come_in_order_and_add_up_to_the_whole(puppet, line, fields, items, ending):
    puppet.says(*([BOTH, line] if "tools" in fields else [line]) * 2)
    events = events_of(puppet, input="Hi", **fields)
    whole = Response.model_validate(puppet.http.post(ROUTE, json={"input": "Hi"} | fields).json())
    middle = [name for item in items for name in ["output_item.added", *item, "output_item.done"]]
    kinds = [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]
    assert kinds == ["created", "in_progress", *middle, ending]
    assert events[0].response.output == []
    last = events[-1].response
    assert (said(last), last.usage, last.status) == (said(whole), whole.usage, ending)
    assert bool(whole.incomplete_details) == (ending == "incomplete") and whole.output[-1].status == ending
    for index, item in enumerate(last.output):
        deltas = [
            e for e in events if e.type.endswith("delta") and (e.output_index, e.item_id) == (index, item.id)
        ]
        assert "".join(e.delta for e in deltas) == (
            item.content[0].text if item.type == "message" else item.arguments
        )


def test_a_response_is_the_chat_completion(server):
    part = image(receipt_file(5)[0], "low")
    options = {"seed": 2, "max_tokens": 12}
    chat = server.ask(
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [part, text("What is it?")]},
        ],
        temperature=1,
        logprobs=True,
        **options,
    )
    parts = [
        {"type": "input_image", "image_url": part["image_url"]["url"], "detail": "low"},
        {"type": "input_text", "text": "What is it?"},
    ]
    response = server.client.responses.create(
        model=server.model,
        instructions="Be brief.",
        input=[{"role": "user", "content": parts}],
        include=["message.output_text.logprobs", "reasoning.encrypted_content"],
        store=True,
        reasoning={"effort": "low"},
        extra_body=options,
    )
    assert (response.output_text, response.usage.total_tokens) == (content(chat), chat.usage.total_tokens)
    entries = response.output[0].content[0].logprobs
    assert [entry.model_dump() for entry in entries] == chat.choices[0].logprobs.model_dump()["content"]


def test_parse_and_stream_read_a_receipt(server):
    picture, truth = receipt_file(5)
    parts = [
        {"type": "input_image", "image_url": image(picture)["image_url"]["url"], "detail": "original"},
        {"type": "input_text", "text": "Read this receipt."},
    ]
    options = {"model": server.model, "input": [{"role": "user", "content": parts}], "temperature": 0}
    parsed = server.client.responses.parse(
        **options, text_format=Receipt, extra_body={"field_confidence": True}
    )
    with server.client.responses.stream(**options, text_format=Receipt) as stream:
        assert stream.get_final_response().output_parsed == parsed.output_parsed == Receipt(**truth)
    assert list(parsed.field_confidence) == ["/store", "/date", "/total"]


def test_output_goes_back_in_as_input(puppet):
    puppet.says("Hello.", BOTH, 'weather {"city": "Oslo"}\nweather_clock {}', "chat", "Cold.")
    items = [{"role": "user", "content": "Hi"}]
    items += puppet.client.responses.create(model="puppet", input=items).output
    items += [{"type": "message", "role": "user", "content": "And outside?"}]
    asked = puppet.client.responses.create(model="puppet", input=items, tools=TOOLS).output
    assert [(call.name, json.loads(call.arguments)) for call in asked] == [
        ("weather", {"city": "Oslo"}),
        ("weather_clock", {}),
    ]
    items += [
        *asked,
        *({"type": "function_call_output", "call_id": call.call_id, "output": "0"} for call in asked),
    ]
    assert puppet.client.responses.create(model="puppet", input=items, tools=TOOLS).output_text == "Cold."
    assert puppet.prompts[-1].split("<end_of_utterance>\n")[1:-1] == [
        "Assistant: Hello.",
        "User: And outside?",
        'Assistant: weather {"city": "Oslo"}\nweather_clock {}',
        "User: Result of weather: 0\nResult of weather_clock: 0",
    ]


def test_a_late_failure_is_an_event_and_raises(puppet):
    puppet.says("A long answer", fails_after=4)
    events = []
    with pytest.raises(openai.APIError, match="Broken"):
        events.extend(puppet.client.responses.create(model="puppet", input="Hi", stream=True))
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "server_error")


def saying(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param", "clue"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "whole conversation"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"prompt": {"id": "p"}}, "prompt", "not supported"),
        ({"n": 2}, "n", "1"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "'function'"),
        ({"input": "word " * 2000}, "input", "context length"),
        (
            {"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]},
            "input[0].tool_calls",
            "item",
        ),
        ({"input": []}, "input", "at least 1"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "item_reference"),
        ({"input": [{"content": "Hi"}]}, "input[0].role", "required"),
        (saying({"type": "input_file", "file_data": ""}), "input[0].content[0]", "exactly one"),
        (saying({"type": "input_file", "file_url": "a.pdf"}), "input[0].content[0]", "fetches no URLs"),
        (saying({"type": "input_image", "image_url": "a.png"}), "input[0].content[0]", "inline"),
        (
            {"text": {"format": {"type": "json_schema", "json_schema": {}}}},
            "text.format.json_schema",
            "not supported",
        ),
        ({"text": {"format": {"type": "json_schema", "schema": {"if": {}}}}}, "text.format", "'if' at #"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "regex", "one constraint"),
    ],
)
def test_refusals(puppet, fields, param, clue):
    response = puppet.http.post(ROUTE, json={"input": "Hi", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and clue in error["message"]
