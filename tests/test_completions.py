"""Text without a turn of its own: `/v1/completions`, and a message that is continued."""

import openai
import pytest
import tokenizers
from serving import content

from sightserve.engines.families import family_of
from sightserve.engines.prompt import Text


def complete(server, prompt, extra=None, **options):
    options = {"model": server.model, "temperature": 0} | options
    return server.client.completions.create(prompt=prompt, extra_body=extra, **options)


def test_a_prompt_is_text_or_ids_in_no_template(server, smolvlm):
    ids = tokenizers.Tokenizer.from_file(str(smolvlm / "tokenizer.json")).encode("1, 2, 3, 4,").ids
    by_text, by_ids = (complete(server, prompt, {"ignore_eos": True}) for prompt in ("1, 2, 3, 4,", ids))
    assert by_text.choices == by_ids.choices and by_text.choices[0].text.startswith(" 5, 6")
    assert (by_text.usage.prompt_tokens, by_text.usage.completion_tokens) == (len(ids), 16)
    assert complete(server, "<end_of_utterance>").usage.prompt_tokens > 1


def test_a_document_starts_as_its_tokenizer_says(shared):
    folder = shared / "phi3v/hub-files/Phi-3.5-vision-instruct"
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode("Once upon").ids
    assert family_of(folder).vocabulary(32064).encode([Text("Once upon", True)], as_document=True) == expected


def test_many_prompts_streamed_and_whole(server):
    prompts, options = ["猫, 猫, 猫,", "Once upon a"], {"n": 2, "temperature": 1, "seed": 1, "logprobs": 2}
    whole = complete(server, prompts, **options)
    alone = [choice.text for prompt in prompts for choice in complete(server, prompt, **options).choices]
    assert [(choice.index, choice.text) for choice in whole.choices] == list(enumerate(alone))
    *chunks, last = complete(server, prompts, stream=True, stream_options={"include_usage": True}, **options)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert ("".join(c.text for c in own), own[-1].finish_reason) == (choice.text, choice.finish_reason)
        for key, values in choice.logprobs:
            assert [value for c in own for value in getattr(c.logprobs, key)] == values
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert choice.text.startswith(token, offset) or token.strip().startswith(("\\x", "<"))


def test_a_completion_takes_constraints(server):
    (choice,) = complete(server, "Total: ", {"guided_json": {"enum": [7]}, "field_confidence": True}).choices
    assert (choice.text, choice.finish_reason, list(choice.field_confidence)) == ("7", "stop", [""])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "x"}, "suffix"),
        ({"echo": True}, "echo"),
        ({"best_of": 2}, "best_of"),
        ({"tools": [{}]}, "tools"),
        ({"field_confidence": True}, "field_confidence"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], [-1]]}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt"),
    ],
)
def test_refusals(puppet, fields, param):
    with pytest.raises(openai.BadRequestError) as raised:
        complete(puppet, "Hi", fields, stream=True)
    assert raised.value.param == param


CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
QUESTION = {"role": "user", "content": "What is the capital of France?"}


def continued(server, start, extra=None, **options):
    return server.ask(
        [QUESTION, {"role": "assistant", "content": start}], CONTINUE | (extra or {}), **options
    )


@pytest.mark.parametrize("ending", ["", " ", " Pa", " Pari"])
def test_a_message_is_continued_wherever_it_breaks_off(server, ending):
    reply = continued(server, f"The capital of France is{ending}")
    assert (ending + content(reply), reply.choices[0].finish_reason) == (" Paris.", "stop")


def test_a_continuation_keeps_to_the_other_options(server):
    start = "The capital of France is "
    assert content(continued(server, start, {"guided_choice": ["Lyon", "Paris"]})) == "Paris"
    assert continued(server, start, {"ignore_eos": True}, max_tokens=9).usage.completion_tokens == 9
    assert content(continued(server, "")) == content(server.ask([QUESTION]))


def test_how_a_prompt_may_end(puppet):
    puppet.says()
    continued(puppet, "It is\n")
    puppet.ask([QUESTION], {"add_generation_prompt": False})
    assert puppet.prompts[0].endswith("?<end_of_utterance>\nAssistant: It is\n")
    assert puppet.prompts[1].endswith("?<end_of_utterance>\n")
    with pytest.raises(openai.BadRequestError, match="both"):
        continued(puppet, "It", {"add_generation_prompt": True})
