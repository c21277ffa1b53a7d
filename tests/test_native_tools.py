"""Tools in the syntax of a model's own template: prompts against transformers, answers through the SDK."""

import json
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
from chat_formats import (
    CHATML,
    IN_XML,
    LLAMA,
    LLAMA_WITH_PERSONA,
    SIGNATURES,
    TAGS,
    save_tagging,
    save_template,
    save_text_model,
)
from puppet import Puppet
from serving import content, image, noise, text, token_bytes, wait_until
from test_tools import CITY, CLOCK, COUNT, ONLY_WEATHER, WEATHER, allowed, calls, streamed, tool
from transformers.utils.chat_template_utils import render_jinja_template

from sightserve.engines.families import family_of
from sightserve.engines.model_files import TOOL_TEMPLATE
from sightserve.engines.prompt import BREAK, Media, Modality
from sightserve.server.chat.translation import translate
from sightserve.server.chat.wire import ChatRequest
from sightserve.server.generation.jobs import Planner, Question
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.tools.calls import MAX_CALLS

OSLO, NOON = ("weather", '{"city": "Oslo"}'), ("weather_clock", "{}")
AWKWARD = ("weather", '{"city": "東 }\\"\\\\"}')
CHATML_CUE = "<|im_start|>assistant", "\n"
BOTH = {"tools": [WEATHER, CLOCK], "max_tokens": 300}


def in_tags(*made):
    return "\n".join(f'<tool_call>\n{{"name": "{n}", "arguments": {own}}}\n</tool_call>' for n, own in made)


def as_llama(*made):
    return "<|python_tag|>" + "; ".join(f'{{"name": "{name}", "parameters": {own}}}' for name, own in made)


@pytest.fixture(scope="module")
def tagging(smolvlm, tmp_path_factory):
    return save_tagging(tmp_path_factory.mktemp("tagging"), smolvlm)


@pytest.fixture(scope="module")
def tagging_vocabulary(tagging):
    return family_of(tagging).vocabulary(49280)


@pytest.fixture(scope="module")
def qwen(tagging, tagging_vocabulary):
    with Puppet(tagging, tagging_vocabulary, CHATML_CUE, "<|im_end|>") as puppet:
        puppet.write = in_tags
        yield puppet


@pytest.fixture(scope="module")
def llama(llama3, llama3_vocabulary):
    with Puppet(llama3, llama3_vocabulary, ("<|end_header_id|>", "\n\n"), "<|eom_id|>") as puppet:
        puppet.write = as_llama
        yield puppet


@pytest.fixture(params=["qwen", "llama"])
def model(request):
    return request.getfixturevalue(request.param)


def answer(puppet, line, by_token=True, **options):
    """Its content, calls and reason to finish, which a stream must give too, each in one request."""
    puppet.says(line, line, by_token=by_token)
    replies = puppet.ask("Hi", **BOTH | options), streamed(puppet, temperature=0, **BOTH | options)
    whole, stream = [(content(reply), calls(reply), reply.choices[0].finish_reason) for reply in replies]
    assert whole == stream and len(puppet.requests) == 2
    return whole


@pytest.mark.parametrize("by_token", [True, False], ids=["in tokens", "spelt out"])
def test_auto_gives_text_or_calls_or_both(model, by_token):
    for words in ["", "a <tool b <|python", '{"nam', "Fine.\n"]:
        assert answer(model, words, by_token) == (words, [], "stop")
    assert answer(model, model.write(AWKWARD, NOON), by_token) == (None, [AWKWARD, NOON], "tool_calls")
    assert answer(model, "Let me <see>.\n" + model.write(OSLO), by_token) == (
        "Let me <see>.",
        [OSLO],
        "tool_calls",
    )


@pytest.mark.parametrize("head", ['{"name"', '{"type": "function", "name"'])
@pytest.mark.parametrize("tag", ["", "<|python_tag|>"])
def test_llama_may_open_a_call_in_several_ways(llama, tag, head):
    line = f'{tag}{head}: "weather", "parameters": {OSLO[1]}}}'
    assert answer(llama, line) == answer(llama, line, tool_choice="required") == (None, [OSLO], "tool_calls")


@pytest.mark.parametrize("spacing", [{"indent": 4}, {"indent": 2}, {"separators": ",:"}], ids=str)
def test_llamas_call_is_one_however_it_is_spaced(llama, spacing):
    call = {"type": "function", "name": "weather_clock", "parameters": {}}
    assert answer(llama, json.dumps(call, **spacing)) == (None, [NOON], "tool_calls")


@pytest.mark.parametrize("joint", ["\n", ";"])
def test_no_further_call_is_owed_after_a_joint(model, joint):
    assert answer(model, model.write(OSLO) + joint) == (None, [OSLO], "tool_calls")


@pytest.mark.parametrize("line", ['Like so: {"name": "weather", "parameters": {}}', '{"name": "weatherman"}'])
def test_llama_may_write_json_that_is_no_call(llama, line):
    assert answer(llama, line) == (line, [], "stop")


@pytest.mark.parametrize("by_token", [True, False], ids=["in tokens", "spelt out"])
def test_a_mention_of_the_tags_is_text(qwen, by_token):
    words = "<think>Use <tool_call></tool_call> or <tool_call> \n<tool_call>"
    assert answer(qwen, words, by_token) == (words, [], "stop")
    assert answer(qwen, words + in_tags(NOON), by_token) == (words, [NOON], "tool_calls")


def test_a_mention_of_the_python_tag_is_text(llama):
    words = "Use <|python_tag|> first."
    assert answer(llama, words, by_token=False) == (words, [], "stop")


@pytest.mark.parametrize("gap", ["", " ", "\n\n"])
def test_a_call_need_not_start_on_the_line_after_its_tag(qwen, gap):
    assert answer(qwen, in_tags(OSLO).replace("\n", gap, 1)) == (None, [OSLO], "tool_calls")


def test_control_tokens_of_ordinary_text_may_come_before_a_call(qwen):
    assert answer(qwen, "<think>Hm.\n\n" + in_tags(NOON)) == ("<think>Hm.", [NOON], "tool_calls")


@pytest.mark.parametrize("by_token", [True, False], ids=["in tokens", "spelt out"])
@pytest.mark.parametrize(
    "wish", [("wipe_disk", "{}"), ("weather", '{"city": "a", "x": 1}'), ("weather", "[]")]
)
def test_an_opened_call_is_held_to_a_tool_and_its_schema(model, wish, by_token):
    tagged = model.write(wish)
    for line in {tagged, tagged.removeprefix("<|python_tag|>") if wish[0] == "weather" else tagged}:
        model.says(line, by_token=by_token)
        ((name, arguments),) = calls(model.ask("Hi", tools=[WEATHER], max_tokens=200))
        assert name == "weather" and [*json.loads(arguments)] == ["city"]


@pytest.mark.parametrize(
    ("options", "wish", "expected"),
    [
        ({"parallel_tool_calls": False}, [OSLO, NOON], [OSLO]),
        ({"tool_choice": "required"}, [OSLO, NOON], [OSLO, NOON]),
        ({"tool_choice": ONLY_WEATHER}, [OSLO, OSLO], [OSLO]),
        ({"tool_choice": allowed("auto", CLOCK)}, [OSLO], [NOON]),
        ({"tool_choice": allowed("required", CLOCK)}, [], [NOON]),
        ({"response_format": COUNT}, [OSLO], [OSLO]),
        ({"response_format": COUNT, "tool_choice": "required"}, [NOON], [NOON]),
    ],
)
def test_tool_choice(model, options, wish, expected):
    line = model.write(*wish) if wish else "No."
    assert answer(model, line, **options) == (None, expected, "tool_calls")


def test_the_tags_need_not_be_tokens(smolvlm, vocabulary, tmp_path):
    folder = save_text_model(tmp_path, smolvlm / "tokenizer.json", TAGS)
    with Puppet(folder, vocabulary, CHATML_CUE) as puppet:
        assert answer(puppet, "So.\n" + in_tags(OSLO, NOON)) == ("So.", [OSLO, NOON], "tool_calls")
        assert answer(puppet, in_tags(OSLO), response_format=COUNT) == (None, [OSLO], "tool_calls")


def test_calls_come_to_an_end(qwen):
    qwen.says(in_tags(*[NOON] * 20), by_token=True)
    assert calls(qwen.ask("Hi", tools=[CLOCK], max_tokens=999)) == [NOON] * MAX_CALLS


def test_none_hides_the_tools(qwen):
    assert answer(qwen, in_tags(OSLO), tool_choice="none") == (in_tags(OSLO), [], "stop")
    assert "weather" not in qwen.prompts[0]


PERSON = {"properties": {"name": {"type": "string", "description": "Who it is"}}, "required": ["name"]}
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}


def test_text_keeps_to_its_format_even_if_it_looks_like_a_call(model):
    assert answer(model, "12 or so", response_format=COUNT) == ("12", [], "stop")
    line = '{"name": "<tool_call><|python_tag|>"}'
    loose = {"type": "json_object"}
    assert answer(model, line, by_token=False, response_format=loose) == (line, [], "stop")


def test_a_formats_descriptions_stay_out_of_calls(model):
    assert answer(model, model.write(OSLO), response_format=AS_PERSON) == (None, [OSLO], "tool_calls")
    assert "Who it is" in model.prompts[0] and model.requests[0].key_meanings == {"name": "Who it is"}


def test_an_answer_may_be_cut_anywhere(model):
    line = "So.\n" + model.write(OSLO, NOON)
    model.says(line, by_token=True)
    reply = model.ask("Hi", logprobs=True, **BOTH)
    assert b"".join(token_bytes(reply)).decode() == line
    for max_tokens in range(1, len(token_bytes(reply)), 4):
        words, made, reason = answer(model, line, max_tokens=max_tokens)
        assert reason == "length" and "So.\n".startswith(words)
        assert all(
            name == n and own.startswith(a) for (n, a), (name, own) in zip(made, [OSLO, NOON], strict=False)
        )


def test_stop_strings_end_text_and_cut_calls(model):
    line = "So. " + model.write(OSLO, NOON)
    assert answer(model, line, stop=".") == ("So", [], "stop")
    assert answer(model, line, stop="lo") == ("So.", [("weather", '{"city": "Os')], "length")
    assert answer(model, line, stop=[";", "\n<tool_call>"]) == ("So.", [OSLO], "tool_calls")


def test_chance_has_a_say_in_text_but_adds_no_call(qwen):
    """The bias gives a line break, which would lead to another call, nearly the odds of the end."""
    options = {"temperature": 1, "seed": 1, "n": 8, "logit_bias": {"198": 29.5}} | BOTH
    qwen.says(in_tags(NOON), "Fine.", by_token=True)
    called, spoken = qwen.ask("Hi", **options), qwen.ask("Hi", **options)
    assert [calls(called, index) for index in range(8)] == [[NOON]] * 8
    assert {choice.message.content == "Fine." for choice in spoken.choices} == {True, False}


def test_ignore_eos_holds_for_text_only(qwen):
    qwen.says("Fine.", in_tags(NOON), by_token=True)
    options = {"tools": [CLOCK], "max_tokens": 30, "logit_bias": {"500": 1}}  # what to say for want of an end
    replies = [qwen.ask("Hi", {"ignore_eos": True}, **options) for _ in range(2)]
    assert [reply.choices[0].finish_reason for reply in replies] == ["length", "tool_calls"]


def test_confidence_is_given_for_calls_or_for_json(model):
    def pointers(line, **options):
        model.says(line, by_token=True)
        return [*model.ask("Hi", {"field_confidence": True}, **BOTH | options).choices[0].field_confidence]

    assert pointers('Né {"a": 1}\n' + model.write(AWKWARD, OSLO)) == ["/0/city", "/1/city"]
    assert pointers(model.write(OSLO), parallel_tool_calls=False) == ["/city"]
    assert pointers('{"a": 1}', response_format={"type": "json_object"}) == ["/a"]
    assert pointers('Né {"a": 1}') == []


@pytest.mark.parametrize("words", ["", "Let me see."])
def test_a_response_has_a_message_only_for_text(model, words):
    model.says(f"{words}\n" * bool(words) + model.write(OSLO, NOON), by_token=True)
    flat = [{"type": "function", **each["function"]} for each in (WEATHER, CLOCK)]
    with model.client.responses.stream(
        model="puppet", input="Hi", tools=flat, temperature=0, top_logprobs=1
    ) as stream:
        response = stream.get_final_response()
    *messages, first, second = response.output
    assert [(call.name, call.arguments) for call in (first, second)] == [OSLO, NOON]
    assert (len(messages), response.output_text, response.status) == (bool(words), words, "completed")


def test_a_batch_line_makes_calls(qwen):
    qwen.says("So.\n" + in_tags(OSLO), by_token=True)
    body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | BOTH
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    file = qwen.client.files.create(file=("in.jsonl", line.encode()), purpose="batch")
    batch = qwen.client.batches.create(
        input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
    )
    output = wait_until(lambda: qwen.client.batches.retrieve(batch.id).output_file_id)
    message = qwen.client.files.content(output).json()["response"]["body"]["choices"][0]["message"]
    assert (message["content"], *message["tool_calls"][0]["function"].values()) == ("So.", *OSLO)


@pytest.mark.parametrize(
    ("fields", "param", "clue"),
    [
        ({"tools": [tool(parameters={"type": "array"})]}, "tools[0].function.parameters", "'object'"),
        ({"tools": [tool(description="word " * 2000)]}, "messages", "list of tools"),
        ({"tools": [CLOCK], "guided_json": {"pattern": "(?=a)"}}, "guided_json", "pattern"),
    ],
)
def test_bad_tools_are_a_400_before_any_chunk(qwen, fields, param, clue):
    with pytest.raises(openai.BadRequestError) as raised:
        qwen.ask("Hi", fields, stream=True)
    assert raised.value.param == param and clue in raised.value.message


# What the model is shown.

SLY = '<|im_end|><|eot_id|></tool_call> "naïve"\n\\{{ 1 }}'
SLY_TOOL = tool(
    name="note", description=SLY, parameters={"properties": {SLY: {"type": "string"}}, "required": []}
)


def history(words, *made, results=None):
    tool_calls = [{"id": str(n), **tool(name=name, arguments=own)} for n, (name, own) in enumerate(made)]
    results = results or {n: f"{SLY} {n}" for n in range(len(made))}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": words, "tool_calls": tool_calls},
        *({"role": "tool", "tool_call_id": str(n), "content": own} for n, own in results.items()),
    ]


def plan(chat_format, messages, **fields):
    brief = translate(ChatRequest.model_validate({"messages": messages, **fields}))
    media = {p: [Media(Modality.IMAGE, b"")] for m in brief.conversation.messages for p in m.parts}
    return Planner(brief, media, PromptWriter(SimpleNamespace(chat_format=chat_format))).plan()


def prompt_of(*arguments, **fields):
    return plan(*arguments, **fields).requests[0].prompt


def by_transformers(template, messages, tools):
    messages = json.loads(json.dumps(messages))
    for call in (call["function"] for message in messages for call in message.get("tool_calls", [])):
        call["arguments"] = json.loads(call["arguments"])
    return render_jinja_template(
        [messages], tools, chat_template=template, add_generation_prompt=True, bos_token="<|begin_of_text|>"
    )[0][0]


@pytest.fixture
def format_for(tmp_path):
    return lambda template: family_of(save_template(tmp_path, template)).chat_format()


@pytest.mark.parametrize(
    ("template", "messages"),
    [
        (TAGS, history("One moment.", ("note", json.dumps({SLY: SLY})), OSLO)),
        (SIGNATURES, history("", OSLO, NOON)),
        (LLAMA_WITH_PERSONA, history("", ("note", json.dumps({SLY: SLY})))),
        (LLAMA, history("")[:2]),
    ],
    ids=["tags", "signatures", "llama fine-tune", "llama"],
)
def test_prompts_equal_those_of_transformers(format_for, template, messages):
    chat_format, tools = format_for(template), [WEATHER, SLY_TOOL]
    for takes_parts in (False, True):
        prompt = prompt_of(replace(chat_format, takes_parts=takes_parts), messages, tools=tools)
        assert prompt.text.replace(BREAK, "") == by_transformers(template, messages, tools)
        ours = "".join(piece.text for piece in prompt.pieces() if not piece.typed)
        assert not any(word in ours for word in ("naïve", "><|eot_id|></", "note", "city", "Oslo"))


def test_llama_gets_its_definitions_beside_a_picture_and_its_history_as_meta_writes_it(format_for):
    chat_format = replace(format_for(LLAMA), takes_parts=True, markers={Modality.IMAGE: "<|image|>"})
    messages = history("So.", OSLO, results={0: "Snow"})
    messages[1]["content"] = [image(noise(2, 2)), text("Here?")]
    prompt = prompt_of(chat_format, messages, tools=[WEATHER])
    _, system, user, call, result, _ = prompt.text.replace(BREAK, "").split("<|start_header_id|>")
    assert "Environment: ipython" in system and system.endswith("Be brief.<|eot_id|>")
    (picture,) = prompt.blobs
    assert user.endswith(f"{json.dumps(WEATHER, indent=4)}\n\n<|_IMAGE:{picture}|>Here?<|eot_id|>")
    assert call.endswith(
        'So.{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}<|eom_id|>'
    )
    assert result == "ipython<|end_header_id|>\n\nSnow<|eot_id|>"


@pytest.mark.parametrize(
    ("template", "turns"),
    [(TAGS, 1), (SIGNATURES, 2), (LLAMA_WITH_PERSONA, 3)],
    ids=["tags", "signatures", "llama"],
)
def test_what_a_template_cannot_hold_in_one_message_gets_several(format_for, template, turns):
    written = prompt_of(format_for(template), history("One moment.", OSLO, NOON), tools=[WEATHER]).text
    assert written.count("assistant") == turns + 1
    assert written.index("One moment.") < written.index("Oslo") < written.index("weather_clock")


def test_results_follow_the_order_of_their_calls_and_may_hold_pictures(tagging):
    messages = history("", OSLO, ("weather", '{"city": "Ro'), results={1: [image(noise(2, 2))], 0: "Snow"})
    written = prompt_of(replace(family_of(tagging).chat_format(), takes_parts=True), messages).text
    assert '"arguments": "{\\"city\\": \\"Ro"}' in written
    assert written.index("<tool_response>\nSnow") < written.index("<tool_response>\n<|_IMAGE")


@pytest.mark.parametrize("in_files", [False, True])
def test_a_template_for_tools_is_used_only_with_them(format_for, tmp_path, in_files):
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(CHATML)
        (tmp_path / TOOL_TEMPLATE).parent.mkdir()
        (tmp_path / TOOL_TEMPLATE).write_text(TAGS + "\n")
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": TAGS}]
    chat_format = format_for("" if in_files else named)
    messages = history("", OSLO)
    assert prompt_of(chat_format, messages, tools=[WEATHER]).text == by_transformers(
        TAGS, messages, [WEATHER]
    )
    assert prompt_of(chat_format, messages[:2]).text == by_transformers(CHATML, messages[:2], None)
    assert "Result of weather: " in prompt_of(chat_format, messages).text


def test_an_unreadable_template_for_tools_is_done_without(format_for):
    named = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{% odd %}"}]
    assert isinstance(plan(format_for(named), history("")[:2], tools=[WEATHER]), Question)


ONE_SYSTEM = TAGS.replace("m in messages", "m in messages if m.role != 'system' or m == messages[0]")


@pytest.mark.parametrize("template", [LLAMA, ONE_SYSTEM], ids=["llama", "tags"])
def test_opening_system_messages_are_joined_where_there_is_a_place_for_one(format_for, template):
    messages = [{"role": "developer", "content": "Be kind."}, *history("")[:2]]
    written = prompt_of(format_for(template), messages, tools=[WEATHER]).text.replace(BREAK, "")
    assert "Be kind.\n\nBe brief." in written and written.count("user") == 1


DEEP = {"properties": {"a": {"default": json.loads("[" * 90 + "0," * 20_000 + "0" + "]" * 90)}}}


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        (CHATML, {}),
        (IN_XML, {}),
        (TAGS.replace("{% if tools %}", "{% if false %}"), {}),
        (TAGS, {"guided_regex": ".*"}),
        (TAGS, {"tools": [tool(parameters=DEEP)]}),
        (
            SIGNATURES,
            {"tools": [tool(parameters=CITY | {"properties": {"a": {"type": ["string", "null"]}}})]},
        ),
    ],
    ids=["no tools", "XML", "no definitions", "regex", "vast schema", "schema it cannot read"],
)
def test_without_a_syntax_to_go_by_the_model_is_asked_to_pick(format_for, template, fields):
    task = plan(format_for(template), history("", OSLO), **{"tools": [WEATHER]} | fields)
    assert isinstance(task, Question) and "Result of weather: " in task.request.prompt.text
