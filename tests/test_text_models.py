"""Llama-style and Phi-3 text models against transformers, on both engines."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from serving import content, image, logprobs
from tiny_models import SETTINGS, greedy_logprobs, save_tiny_model

# With the tiny Phi-3's limit of 48, these stay below it, cross it while answering, and start beyond it.
QUESTIONS = ["Hi", "one two three four five six seven eight nine ten eleven twelve", "word " * 60]


def prompt_ids(folder, question):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)[
        "input_ids"
    ]


@pytest.mark.parametrize("engine", ["torch", "onnx"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_seeded_models_in_one_batch(serve, smollm, tmp_path, kind, engine):
    model = save_tiny_model(kind, smollm, tmp_path)
    with (
        serve(tmp_path, "--engine", engine, "--precision", "fp32", "--step-tokens", 32) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        replies = list(
            pool.map(lambda question: server.ask(question, max_tokens=12, logprobs=True), QUESTIONS)
        )
    for question, reply in zip(QUESTIONS, replies, strict=True):
        embeddings = model.get_input_embeddings()(torch.tensor(prompt_ids(smollm, question)))
        assert logprobs(reply) == pytest.approx(greedy_logprobs(model, embeddings, 12), abs=0.002)


def test_smollm_answers_as_in_transformers_and_refuses_pictures(serve, smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    ids = prompt_ids(smollm, question := "What is the capital of France?")
    output = model.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :]
    with serve("smollm2", "--precision", "fp32") as server:
        expected = transformers.AutoTokenizer.from_pretrained(smollm).decode(output, skip_special_tokens=True)
        assert content(server.ask(question, max_tokens=16)) == expected
        response = server.http.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": [image(b"x")]}]}
        )
        assert response.status_code == 400 and "takes no image" in response.text
