"""The main job, on each engine's tuned path."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import numpy as np
import pytest
from receipts import receipt_file

from sightserve.engines import processor

ROOT = Path(__file__).parents[1]
TUNED = {
    "torch": "bf16" if processor.has_bf16() else "fp32",
    "onnx": "int8" if processor.has_int8() else "fp32",
}


def readme_example(language, clue, url):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    return next(block for block in blocks if clue in block).replace("http://127.0.0.1:8000", url)


@pytest.mark.parametrize("engine", TUNED)
def test_the_readme_reads_a_receipt_with_curl_and_the_sdk(serve, engine):
    _, expected = receipt_file(7)  # the one in docs/examples
    with serve("--engine", engine) as server:
        run = {"cwd": ROOT, "text": True}
        stream = subprocess.check_output(["bash", "-c", readme_example("sh", "curl", server.url)], **run)
        printed = subprocess.check_output(
            [sys.executable, "-c", readme_example("python", "OpenAI", server.url)], **run
        )
    chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    assert len(chunks) > 5 and chunks[0]["system_fingerprint"] == f"{engine}-{TUNED[engine]}"
    assert (
        json.loads("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)) == expected
    )
    assert json.loads(printed) == expected


@pytest.mark.skipif(not processor.has_int8(), reason="int8 is not the default on this CPU")
def test_an_int8_answer_does_not_depend_on_who_else_is_served(serve):
    questions = [*accuracy.QUESTIONS, "Count the words: " + "red green blue " * 90, "Hi"]
    with serve("--engine", "onnx", "--step-tokens", 100) as server, ThreadPoolExecutor(4) as pool:

        def ask(question):
            return server.ask(question, max_tokens=24, logprobs=True).choices[0]

        assert list(pool.map(ask, questions)) == [ask(question) for question in questions]


@pytest.fixture(scope="module")
def fp32_answers():
    cases = [[question] for question in accuracy.QUESTIONS]
    cases += [accuracy.receipt_case(seed, "original") for seed in (11, 12)]
    reference = accuracy.Reader("smolvlm", "torch:fp32")
    return cases, [reference.answer(parts) for parts in cases]


@pytest.mark.parametrize("engine", TUNED)
def test_default_precision_stays_inside_the_accuracy_gate(engine, fp32_answers, data_dir):
    reader = accuracy.Reader("smolvlm", f"{engine}:auto", data_dir=data_dir)
    divergences, agreements = map(np.concatenate, zip(*accuracy.compare(reader, *fp32_answers), strict=True))
    assert divergences.mean() <= accuracy.MAX_KL and agreements.mean() >= accuracy.MIN_AGREEMENT
