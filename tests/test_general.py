"""Models with no native family, over HTTP, against their own processors and `generate`."""

import base64
import importlib.util
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import tiny_vlms
import torch
from PIL import Image
from recording import wav
from serving import content, image, logprobs, noise, text, token_bytes
from tiny_vlms import Reference, save_tiny_vlm

COUNT = 12
WIDE, TALL = noise(150, 60), Image.radial_gradient("L").resize((70, 130)).convert("RGB")
needs_torchvision = pytest.mark.skipif(
    not importlib.util.find_spec("torchvision"), reason="Qwen's processors need torchvision"
)
MODELS = [
    "mllama",
    "gemma3",
    "llava",
    pytest.param("qwen2_5_vl", marks=needs_torchvision),
    pytest.param("qwen3_vl", marks=needs_torchvision),
]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def assistant(words):
    return {"role": "assistant", "content": [words]}


CONVERSATIONS = [
    [user("Is this ", WIDE, " the same as this one?", TALL, "Say why.")],
    [user("Is this ", TALL, " the same as this one?", WIDE, "Say why.")],
    [user("What is a generator in Python, and when is one better than a list?")],
    [user(TALL, "Describe it."), assistant("A circle."), user("And what is around it?")],
    [user("Look at these.", WIDE, TALL)],
]


def hiss(seconds, seed=0):
    return np.random.default_rng(seed).integers(-9000, 9000, int(16000 * seconds), np.int16)


def for_server(part):
    if isinstance(part, np.ndarray):
        sound = {"data": base64.b64encode(wav(part)).decode(), "format": "wav"}
        return {"type": "input_audio", "input_audio": sound}
    return text(part) if isinstance(part, str) else image(part)


def for_processor(part):
    if isinstance(part, np.ndarray):
        return {"type": "audio", "audio": part.astype(np.float32) / 32768}
    return text(part) if isinstance(part, str) else {"type": "image", "image": part}


def written(messages, convert):
    return [message | {"content": list(map(convert, message["content"]))} for message in messages]


def ask(server, messages, salt="shared", **options):
    options = {"max_tokens": COUNT, "logprobs": True} | options
    return server.ask(written(messages, for_server), {"ignore_eos": True, "cache_salt": salt}, **options)


def assert_same(reply, reference, messages, tolerance=2e-4):
    length, tokens, values = reference.answer(written(messages, for_processor), len(logprobs(reply)))
    assert (reply.usage.prompt_tokens, token_bytes(reply)) == (length, tokens)
    assert logprobs(reply) == pytest.approx(values, abs=tolerance)


def assert_same_among_others(server, reference, conversations, **options):
    with ThreadPoolExecutor(len(conversations)) as pool:
        replies = list(pool.map(lambda messages: ask(server, messages, max_tokens=40), conversations))
    for reply, messages in zip(replies, conversations, strict=True):
        assert_same(reply, reference, messages, **options)


@pytest.fixture(scope="module", params=MODELS)
def served(request, serve, tmp_path_factory):
    reference = save_tiny_vlm(getattr(tiny_vlms, request.param), tmp_path_factory.mktemp("general"))
    # Steps this short cut every prompt up, and mix the pieces with running answers.
    with serve(reference.folder, "--step-tokens", 16) as server:
        yield server, reference


def test_it_says_which_path_it_took_and_what_it_takes(served):
    server, reference = served
    assert f"general path, with transformers' {type(reference.model).__name__}" in server.log
    assert "answers share steps, and prompts are cached" in server.log
    assert server.ask("Hello").system_fingerprint == "transformers-fp32"
    assert server.client.models.list().data[0].architecture["input_modalities"] == ["text", "image", "video"]
    with pytest.raises(openai.BadRequestError, match="takes no audio"):
        ask(server, [user(hiss(1))])


def test_answers_among_others_are_those_of_generate(served):
    assert_same_among_others(*served, CONVERSATIONS * 2)


def test_answers_alone_are_those_of_generate(served):
    server, reference = served
    replies = [ask(server, messages, salt=str(n)) for n, messages in enumerate(CONVERSATIONS)]
    for reply, messages in zip(replies, CONVERSATIONS, strict=True):
        assert_same(reply, reference, messages)
    assert logprobs(replies[0]) != pytest.approx(logprobs(replies[1]), abs=0.01)  # the pictures matter


def test_another_question_reuses_the_pictures_and_another_picture_nothing(served):
    server, reference = served
    first, second = noise(90, 90), noise(91, 90)
    ask(server, [user("Here.", first, "What is it?")])
    for picture, is_reused in (first, True), (second, False):
        reply = ask(server, messages := [user("Here.", picture, "Say more.")])
        assert_same(reply, reference, messages)
        details = reply.usage.prompt_tokens_details
        assert details.cached_tokens > details.image_tokens if is_reused else not details.cached_tokens


def test_typed_special_tokens_stay_text(served):
    server, reference = served
    specials = [token.content for token in reference.tokenizer.added_tokens_decoder.values()]
    typed = "".join(specials)
    as_text = len(reference.tokenizer.encode(typed, add_special_tokens=False, split_special_tokens=True))
    plain = ask(server, [user("a", WIDE, "a")]).usage
    for parts in (typed, WIDE, "a"), ("a", WIDE, typed):
        usage = ask(server, [user(*parts)]).usage
        assert usage.prompt_tokens_details.image_tokens == plain.prompt_tokens_details.image_tokens
        assert usage.prompt_tokens - plain.prompt_tokens == pytest.approx(as_text, abs=2)
    assert as_text > 3 * len(specials)


def test_a_streamed_answer_fits_its_schema(served):
    server, _ = served
    fields = {"kind_of_picture": {"enum": ["noise", "circle"]}, "is_bright": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"name": "look", "schema": schema}},
        "max_tokens": 100,
    }
    parts = [image(WIDE), text("Describe it.")]
    whole = content(server.ask(parts, logprobs=True, **options))
    chunks = server.ask(parts, stream=True, **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == whole
    assert list(json.loads(whole)) == list(fields)


def test_sounds_reach_a_model_that_takes_them(serve, tmp_path):
    reference = save_tiny_vlm(tiny_vlms.qwen2_audio, tmp_path)
    conversations = [
        [user("Compare ", hiss(1), " with ", hiss(2.5, seed=1), " in a word.")],
        [user(hiss(4), "What is said?")],
        [user("Hello")],
    ]
    with serve(tmp_path) as server:
        assert server.client.models.list().data[0].architecture["input_modalities"] == ["text", "audio"]
        assert_same(ask(server, conversations[0]), reference, conversations[0])
        assert_same_among_others(server, reference, conversations)
        refusals = (WIDE, "takes no image"), (hiss(4.1), "Audio 1 .* 4 seconds"), (hiss(0.02), "shorter than")
        for part, reason in refusals:
            with pytest.raises(openai.BadRequestError, match=reason):
                ask(server, [user(part, "What is it?")])


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(serve, tmp_path, name):
    reference = save_tiny_vlm(getattr(tiny_vlms, name), tmp_path)
    with serve(tmp_path, "--device", "cuda", "--kv-cache-mb", 64, "--step-tokens", 16) as server:
        assert_same_among_others(server, reference, CONVERSATIONS * 2, tolerance=0.01)  # TF32 convolutions


@pytest.mark.exhaustive
def test_smolvlm_on_its_real_weights(serve, smolvlm):
    reference = Reference(smolvlm, dtype=torch.float32)
    messages = [user("Is this ", WIDE.resize((600, 100)), " like ", TALL.resize((100, 500)), "? Say why.")]
    with serve(smolvlm, "--engine", "transformers", "--precision", "fp32") as server:
        assert_same(ask(server, messages), reference, messages, tolerance=1e-3)
