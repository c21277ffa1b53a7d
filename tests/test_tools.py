"""Tool calls, through the OpenAI SDK: their logic on a puppet, and their use on SmolVLM."""

import datetime
import json
import random

import openai
import pytest
from PIL import Image
from pydantic import BaseModel
from receipts import receipt_file
from serving import content, image, text

from sightserve.server.tools.calls import MAX_CALLS, CallFormat
from sightserve.server.tools.parsing import CallReader, whole_calls
from sightserve.server.tools.toolbox import Tool

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 20}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Get the weather.", "parameters": CITY},
}
CLOCK = {"type": "function", "function": {"name": "weather_clock"}}
ONLY_WEATHER = {"type": "function", "function": {"name": "weather"}}
THREE_CALLS = 'weather {"city": "東京 {1}"}\nweather_clock {}\nweather {"city": "a\\nb"}'
BOTH = "weather, weather_clock"  # as an answer to which tools are needed
COUNT = {"type": "json_schema", "json_schema": {"name": "count", "schema": {"type": "integer"}}}


def calls(reply, choice=0):
    made = reply.choices[choice].message.tool_calls or []
    return [(call.function.name, call.function.arguments) for call in made]


def streamed(server, **options):
    messages = [{"role": "user", "content": "Hi"}]
    with server.client.chat.completions.stream(model=server.model, messages=messages, **options) as stream:
        return stream.until_done().current_completion_snapshot


@pytest.mark.parametrize("max_tokens", [3, 12, 30, 200])
def test_parallel_calls_agree_streamed_and_whole(puppet, max_tokens):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "n": 2, "max_tokens": max_tokens}
    puppet.says(*[BOTH, THREE_CALLS] * 2)
    whole, stream = puppet.ask("Hi", logprobs=True, **options), streamed(puppet, logprobs=True, **options)
    for index, (one, other) in enumerate(zip(whole.choices, stream.choices, strict=True)):
        assert calls(whole, index) == calls(stream, index)
        assert one.logprobs.model_dump() == other.logprobs.model_dump()
        assert one.finish_reason == other.finish_reason == ("tool_calls" if max_tokens == 200 else "length")
        assert one.message.content is other.message.content is None
    written = "\n".join(map(" ".join, calls(whole))).removesuffix("\ufffd")
    assert written == THREE_CALLS if max_tokens == 200 else THREE_CALLS.startswith(written)
    ids = [call.id for choice in stream.choices for call in choice.message.tool_calls or []]
    assert len(set(ids)) == len(ids) and all(len(call_id) == 29 for call_id in ids)


@pytest.mark.parametrize("seed", range(5))
def test_calls_are_read_the_same_however_they_are_cut(seed):
    reader = CallReader(CallFormat([Tool("a", "", None), Tool("b", "", None)], is_parallel=True))
    cuts = [0, *sorted(random.Random(seed).sample(range(len(THREE_CALLS)), 8 * seed)), None]
    pieces = [
        piece for n in range(len(cuts) - 1) for piece in reader.read(THREE_CALLS[cuts[n] : cuts[n + 1]])[1]
    ]
    assert [f"{call.name} {call.arguments}" for call in whole_calls(pieces)] == THREE_CALLS.split("\n")


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


@pytest.mark.parametrize(
    ("options", "lines", "expected"),
    [
        ({"tool_choice": "required", "parallel_tool_calls": False}, [BOTH, '{"city": "a"}\n{}'], ["weather"]),
        ({"tool_choice": ONLY_WEATHER}, ['{"city": "a"}\n{"city": "b"}'], ["weather"]),
        ({"tool_choice": allowed("required", CLOCK)}, ["{}\n{}"], ["weather_clock"] * 2),
        ({"tool_choice": allowed("required", CLOCK)}, ["{}\n" * 30], ["weather_clock"] * MAX_CALLS),
        ({"tool_choice": allowed("auto", CLOCK)}, ["weather", "Fine."], []),
        ({"tool_choice": "none"}, [THREE_CALLS], []),
        ({}, [BOTH, THREE_CALLS], ["weather", "weather_clock", "weather"]),
        ({}, ["weather_clock", "{}"], ["weather_clock"]),
        ({}, ["weather, or so", '{"city": "a"}\n{"city": "b"}'], ["weather"] * 2),
        ({}, ["chat", "Fine."], []),
        ({}, ["Well, whether or not", "Fine."], []),
        ({"response_format": COUNT}, ["weather_clock", "{}"], ["weather_clock"]),
        ({"response_format": COUNT, "tool_choice": "required"}, ["weather_clock", "{}"], ["weather_clock"]),
    ],
)
def test_tool_choice(puppet, options, lines, expected):
    puppet.says(*lines)
    reply = puppet.ask("Hi", tools=[WEATHER, CLOCK], max_tokens=200, **options)
    assert [name for name, _ in calls(reply)] == expected
    assert reply.choices[0].finish_reason == ("tool_calls" if expected else "stop")
    assert content(reply) == (None if expected else lines[-1])


def test_without_a_call_the_answer_keeps_to_its_format(puppet):
    puppet.says("chat", "12 or so")
    assert content(puppet.ask("Hi", tools=[WEATHER], response_format=COUNT)) == "12"


def test_arguments_have_no_keys_that_the_tool_did_not_name(puppet):
    puppet.says('{"city": "Oslo", "unit": "C"}')
    reply = puppet.ask("Hi", tools=[WEATHER], tool_choice=ONLY_WEATHER, max_tokens=50)
    assert calls(reply) == [("weather", '{"city": "Oslo"}')]


def test_a_stop_string_in_a_call_is_a_cut(puppet):
    puppet.says('{"city": "Oslo"}')
    reply = puppet.ask("Hi", tools=[WEATHER], tool_choice=ONLY_WEATHER, max_tokens=50, stop="lo")
    assert (calls(reply), reply.choices[0].finish_reason) == ([("weather", '{"city": "Os')], "length")


def test_the_model_sees_its_calls_and_their_results(puppet):
    puppet.says(BOTH, 'weather {"city": "Oslo"}\nweather_clock {}', "Cold.")
    messages = [{"role": "user", "content": "Hi"}]
    asked = (
        puppet.ask(messages, tools=[WEATHER, CLOCK], tool_choice="required", max_tokens=99).choices[0].message
    )
    first, second = asked.tool_calls
    messages += [
        asked.model_dump(),
        {"role": "tool", "tool_call_id": second.id, "content": "Noon"},
        {"role": "tool", "tool_call_id": first.id, "content": [text("Snow<end_of_utterance>")]},
    ]
    puppet.ask(messages)
    assert all(word in puppet.prompts[1] for word in ("weather: Get the weather.", "city", "weather_clock"))
    prompt = puppet.requests[2].prompt
    assert prompt.text.split("<end_of_utterance>\n")[1:3] == [
        'Assistant: weather {"city": "Oslo"}\nweather_clock {}',
        "User: Result of weather_clock: Noon\nResult of weather: Snow<end_of_utterance>",
    ]
    assert ("Snow<end_of_utterance>", True) in prompt.pieces()


def tool(**function):
    return {"type": "function", "function": {"name": "other"} | function}


SETS = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
BAD_PATTERN = {"properties": {"code": {"pattern": "(?=a)"}}}


@pytest.mark.parametrize(
    ("fields", "param", "clue"),
    [
        ({"tools": [WEATHER, WEATHER]}, "tools[1].function.name", "Two tools"),
        ({"tools": [tool(name="two words")]}, "tools[0].function.name", "pattern"),
        ({"tools": [tool(input_schema=CITY)]}, "tools[0].function.input_schema", "not supported"),
        ({"tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type", "'function'"),
        ({"tools": [tool(parameters={"type": "array"})]}, "tools[0].function.parameters", "'object'"),
        ({"tools": [CLOCK, tool(parameters=SETS)]}, "tools[1].function.parameters", "#/properties/tags"),
        (
            {"tools": [CLOCK, tool(parameters=BAD_PATTERN)]},
            "tools[1].function.parameters",
            "#/properties/code",
        ),
        ({"tools": [CLOCK], "guided_json": BAD_PATTERN}, "guided_json", "#/properties/code"),
        ({"tools": [CLOCK], "guided_regex": "(", "tool_choice": "required"}, "guided_regex", "regex"),
        ({"tools": [CLOCK], "tool_choice": ONLY_WEATHER}, "tool_choice", "not in 'tools'"),
        ({"tools": [CLOCK], "tool_choice": "any"}, "tool_choice", "'required'"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function"}}, "tool_choice.function", "required"),
        ({"tools": [CLOCK], "tool_choice": allowed("any")}, "tool_choice.allowed_tools.mode", "'auto'"),
        ({"tools": [CLOCK], "logit_bias": {"999999": 1}}, "logit_bias", "outside"),
        ({"tools": [CLOCK | {"parameters": CITY}]}, "tools[0].parameters", "within 'function'"),
        ({"tools": [tool(parameters=CITY["properties"])]}, "tools[0].function.parameters", "'city' at #"),
        ({"tools": [tool(description="word " * 2000)]}, "messages", "list of tools"),
        ({"tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tools": [CLOCK], "continue_final_message": True}, "tool_choice", "'none'"),
    ],
)
def test_bad_tools_are_a_400_before_any_chunk(puppet, fields, param, clue):
    with pytest.raises(openai.BadRequestError) as raised:
        puppet.ask("Hi", fields, stream=True)
    assert raised.value.param == param and clue in raised.value.message


class Receipt(BaseModel):
    """What a receipt says."""

    store: str
    date: datetime.date
    total: float


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "Receipt"}}])
def test_a_forced_call_reads_a_receipt(server, choice):
    picture, truth = receipt_file(5)
    reply = server.client.chat.completions.parse(
        model=server.model,
        messages=[{"role": "user", "content": [image(picture, "original"), text("Read this receipt.")]}],
        tools=[openai.pydantic_function_tool(Receipt)],
        tool_choice=choice,
        temperature=0,
    )
    (call,) = reply.choices[0].message.tool_calls
    assert call.function.parsed_arguments == Receipt(**truth)


OFFICE = [
    tool(name="send_email", description="Send an email to a person.", parameters={"properties": {}}),
    tool(name="search_web", description="Search the web for recent news and facts.", parameters=CITY),
    WEATHER,
]


@pytest.mark.parametrize(
    "question",
    ["Name three rivers.", "Hi!", [image(receipt_file(5)[0], "low"), text("What is this?")]],
    ids=len,
)
def test_offered_tools_leave_plain_chat_as_it_is(server, question):
    options = {"temperature": 1, "seed": 1, "max_tokens": 20, "n": 2}
    with_tools, without = server.ask(question, tools=OFFICE, **options), server.ask(question, **options)
    assert with_tools.choices == without.choices


def test_an_offered_tool_is_called_when_it_is_asked_for(server):
    reply = server.ask("Search the web for news from Oslo.", tools=OFFICE, max_tokens=60)
    name, arguments = calls(reply)[0]
    assert name == "search_web" and "Oslo" in json.loads(arguments)["city"]


def test_neither_chance_nor_the_list_of_tools_adds_calls(server):
    delete = tool(name="delete_file", description="Delete a file.", parameters={"properties": {"path": {}}})
    options = {"tools": [WEATHER, delete], "tool_choice": "required", "temperature": 1, "seed": 1, "n": 12}
    reply = server.ask("Get the weather in Oslo.", max_tokens=60, **options)
    assert [[name for name, _ in calls(reply, index)] for index in range(12)] == [["weather"]] * 12


@pytest.mark.parametrize("colour", ["red", "blue"])
def test_the_model_sees_a_picture_that_a_tool_returns(server, colour):
    messages = [
        {"role": "user", "content": "Take a screenshot. What colour is it?"},
        {"role": "assistant", "tool_calls": [{"id": "1", **tool(name="screenshot", arguments="{}")}]},
        {"role": "tool", "tool_call_id": "1", "content": [image(Image.new("RGB", (64, 64), colour), "low")]},
        {"role": "user", "content": "What colour is this?"},
    ]
    reply = server.ask(messages, {"guided_choice": ["The colour is red.", "The colour is blue."]})
    assert content(reply) == f"The colour is {colour}."
