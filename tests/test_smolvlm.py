"""SmolVLM's real weights in fp32: against transformers, and every shortcut against the plain path."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from receipts import draw_receipt
from serving import content, image, logprobs, text, token_bytes

WIDE, SMALL = draw_receipt(1)[0].crop((0, 100, 750, 270)), draw_receipt(2)[0]
PLAIN = {"cache_prompt": False}
CONVERSATIONS = [
    "Name three rivers.",
    "Write a line about the sea, and then another about " + "very " * 90 + "tall mountains.",
    [text("What does this say?"), image(SMALL, "low"), text("Be brief.")],
    [image(WIDE, "low"), image(SMALL, "low"), text("Compare them.")],
]


@pytest.fixture(scope="module", params=["torch", "onnx"])
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def server(serve, smolvlm, engine):
    with serve(smolvlm, "--engine", engine, "--precision", "fp32") as server:
        yield server


@pytest.fixture(scope="module")
def reference(smolvlm):
    processor = transformers.AutoProcessor.from_pretrained(smolvlm)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    messages = [{"role": "user", "content": [text("Look: "), {"type": "image"}, text("Which shop is this?")]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[WIDE], return_tensors="pt")
    output = model.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    length = inputs["input_ids"].shape[1]
    ids = [token for token in output.sequences[0, length:].tolist() if token != 49279]
    best = [step[0].log_softmax(-1).topk(5).values.tolist() for step in output.logits]
    return length, [processor.tokenizer.decode([token]).encode() for token in ids], best


def ask(server, conversation, extra=None):
    return server.ask(conversation, extra, max_tokens=16, logprobs=True)


def assert_same(reply, plain):
    assert token_bytes(reply) == token_bytes(plain)
    assert logprobs(reply) == pytest.approx(logprobs(plain), abs=1e-3)


@pytest.fixture(scope="module")
def plain_replies(server):
    return [ask(server, conversation, PLAIN) for conversation in CONVERSATIONS]


def test_ids_and_logprobs_match_transformers(server, reference):
    length, tokens, best = reference
    reply = server.ask(
        [text("Look: "), image(WIDE), text("Which shop is this?")],
        max_tokens=12,
        logprobs=True,
        top_logprobs=5,
    )
    assert (reply.usage.prompt_tokens, token_bytes(reply)) == (length, tokens)
    for entry, expected in zip(reply.choices[0].logprobs.content, best, strict=False):
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(expected, abs=0.002)


def test_batched_then_cached(server, plain_replies):
    for is_repeat in (False, True):
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(lambda conversation: ask(server, conversation), 2 * CONVERSATIONS))
        for reply, plain in zip(replies, 2 * plain_replies, strict=True):
            assert_same(reply, plain)
            assert (
                not is_repeat or reply.usage.prompt_tokens_details.cached_tokens == reply.usage.prompt_tokens
            )


def test_chunked_through_caches_too_small_for_all(serve, smolvlm, engine, plain_replies):
    small = ["--step-tokens", 23, "--kv-cache-mb", 9, "--encoder-cache-mb", 1, "--max-sequences", 3]
    with (
        serve(smolvlm, "--engine", engine, "--precision", "fp32", *small) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        for reply, plain in zip(
            pool.map(lambda c: ask(server, c), CONVERSATIONS), plain_replies, strict=True
        ):
            assert_same(reply, plain)


def test_forced(server, plain_replies):
    """The model's own answer, forced on it in one run, has the logprobs that it had token by token."""
    for conversation, plain in zip(CONVERSATIONS, plain_replies, strict=True):
        assert_same(ask(server, conversation, {"structured_outputs": {"choice": [content(plain)]}}), plain)
