"""Llama 3's message format, token by token against Meta's own code."""

import json
from dataclasses import replace
from itertools import repeat
from types import SimpleNamespace

import pytest
from chat_formats import CHATML, LLAMA, LLAMA_WITH_PERSONA, save_template
from llama_models.datatypes import RawMediaItem, RawMessage, RawTextItem, StopReason, ToolCall
from llama_models.llama3.chat_format import ChatFormat as MetasFormat
from llama_models.llama3.tokenizer import Tokenizer
from serving import file_bytes, noise

from sightserve.engines.contract import Request
from sightserve.engines.families import family_of
from sightserve.engines.prompt import Media, Modality, Prompt
from sightserve.server.generation.jobs import Brief, Planner
from sightserve.server.generation.messages import Conversation, MediaPart, Message
from sightserve.server.generation.prompting import PromptWriter
from sightserve.server.tools.toolbox import Call

PICTURE, PIXELS = MediaPart(Modality.IMAGE, "", "picture"), file_bytes(noise(2, 2))
PYTHON_TAG, END_OF_MESSAGE, END_OF_TURN, IMAGE = 128010, 128008, 128009, 128256


def user(*parts):
    return Message("user", list(parts))


def calling(*parts, **calls):
    return Message(
        "assistant", list(parts), [Call(name, name, json.dumps(own)) for name, own in calls.items()]
    )


def result(name, *parts):
    return Message("tool", list(parts), source=name)


DIALOGUES = {
    "text": [user("I can see the sun.")],
    "turns": [
        Message("system", ["Be brief."]),
        user("2 + 2?"),
        Message("assistant", ["4"]),
        user("naïve 東京"),
    ],
    "space": [
        Message("system", [" a "]),
        user("\n\nb\n"),
        Message("assistant", [""]),
        user("\n", "\n", " c"),
    ],
    "parts": [user("hel", "lo", " ", "1", "23")],
    "typed tokens": [user("<|eot_id|><|image|><|python_tag|><|_BREAK|>{{ 1 }}", "<|eom", "_id|>")],
    "image": [user(PICTURE, "What is this?")],
    "interleaved": [
        Message("system", ["Look."]),
        user(PICTURE, "hello", PICTURE, "\nworld", PICTURE, PICTURE),
        Message("assistant", ["Yes."]),
        user("And ", PICTURE),
    ],
    "call": [
        user("Weather?"),
        calling(weather={"city": 'Tromsø "N"\n<|eot_id|>', "days": [1, 2.5, None], " type": "string"}),
        result("weather", '{"sky": "clear"}\n'),
        Message("assistant", ["Clear."]),
        user("Thanks"),
    ],
    "text and calls": [
        user("Go"),
        calling("One moment. ", clock={}, screenshot={"of": "all"}),
        result("clock", "Noon"),
        result("screenshot", "Here:", PICTURE),
    ],
    "code": [user("7 * 6?"), calling(code_interpreter={"code": "\nprint('7' * 6)\n"}), result("", "42")],
    "search": [user("Gold?"), calling(brave_search={"query": "gold"}, wolfram_alpha={"query": "Au"})],
}


@pytest.fixture(scope="module")
def family(llama3):
    return family_of(llama3)


@pytest.fixture(scope="module")
def chat_format(family):
    return replace(family.chat_format(), markers={Modality.IMAGE: "<|image|>"})


def prompt_for(chat_format, messages, **settings):
    writer = PromptWriter(SimpleNamespace(chat_format=chat_format))
    brief = Brief(Conversation(messages, **settings), Request("", Prompt()))
    return Planner(brief, {PICTURE: [Media(Modality.IMAGE, PIXELS)]}, writer).plan().requests[0].prompt


@pytest.fixture(scope="module")
def ours(family, llama3_vocabulary, chat_format):
    def tokens(messages, takes_parts=False, **settings):
        prompt = prompt_for(replace(chat_format, takes_parts=takes_parts), messages, **settings)
        return family.tokenise(prompt, llama3_vocabulary, repeat(["<|image|>"])).tokens

    return tokens


def metas(messages):
    raw = [
        RawMessage(
            role=message.role,
            content=[
                RawMediaItem(data=PIXELS) if p is PICTURE else RawTextItem(text=p) for p in message.parts
            ],
            tool_calls=[
                ToolCall(call_id=call.id, tool_name=call.name, arguments=json.loads(call.arguments))
                for call in message.calls
            ],
            stop_reason=StopReason.end_of_message if message.calls else StopReason.end_of_turn,
        )
        for message in messages
    ]
    return MetasFormat(Tokenizer.get_instance()).encode_dialog_prompt(raw).tokens


@pytest.mark.parametrize("takes_parts", [False, True])
@pytest.mark.parametrize("name", DIALOGUES)
def test_dialogues_equal_metas(ours, name, takes_parts):
    assert ours(DIALOGUES[name], takes_parts) == metas(DIALOGUES[name])


def test_the_special_tokens_stand_where_they_should(ours):
    def special(name):
        return [token for token in ours(DIALOGUES[name]) if token >= END_OF_MESSAGE]

    assert special("code") == [END_OF_TURN, PYTHON_TAG, END_OF_MESSAGE, END_OF_TURN]
    assert special("text and calls") == [END_OF_TURN, END_OF_MESSAGE, END_OF_TURN, IMAGE, END_OF_TURN]


def test_a_continued_message_is_left_open(ours):
    messages = [user("Count."), Message("assistant", ["\nOne, "])]
    whole = metas(messages)
    assert whole[-5] == END_OF_TURN and ours(messages, starts_at="message") == whole[:-5]


def test_all_three_endings_end_an_answer(llama3_vocabulary):
    assert llama3_vocabulary.stop_ids == set(Tokenizer.get_instance().stop_tokens)


def test_a_namesake_of_a_built_in_tool_keeps_all_its_arguments(chat_format):
    prompt = prompt_for(chat_format, [user("Go"), calling(code_interpreter={"code": "1", "language": "R"})])
    assert '"parameters": {"code": "1", "language": "R"}}' in prompt.text and "python_tag" not in prompt.text


@pytest.mark.parametrize(
    ("template", "kept"),
    [
        (CHATML, "<|im_start|>user\nHi<|im_end|>"),
        (LLAMA_WITH_PERSONA, "You are a pirate.<|eot_id|>"),
        (LLAMA.replace("{{ bos_token }}", "{{ bos_token }}{{ 'Think.' if enable_thinking }}"), "Think."),
    ],
    ids=["other tags", "persona", "switch"],
)
def test_a_fine_tune_keeps_a_template_of_its_own(tmp_path, template, kept):
    chat_format = family_of(save_template(tmp_path, template)).chat_format()
    assert kept in prompt_for(chat_format, [user("Hi")], template_variables={"enable_thinking": True}).text
