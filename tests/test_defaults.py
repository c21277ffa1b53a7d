"""The main job, on each engine's tuned path."""

import csv
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import accuracy
import pytest
import trust
from client import Client
from receipts import receipt_file
from serving import sightserve
from workloads import WORKLOADS

from sightserve.engines import processor

ROOT = Path(__file__).parents[1]
ENGINES = ["torch", "onnx"]


def example(page, language, clue, url):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return next(block for block in blocks if clue in block).replace("http://127.0.0.1:8000", url)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_examples_read_a_receipt_with_curl_and_the_sdk(serve, engine):
    _, expected = receipt_file(7)  # the one in docs/examples
    with serve("--engine", engine) as server:
        run = {"cwd": ROOT, "text": True}
        whole, stream = (
            subprocess.check_output(["bash", "-c", example(page, "sh", "curl", server.url)], **run)
            for page in ("README.md", "docs/api.md")
        )
        printed = subprocess.check_output(
            [sys.executable, "-c", example("README.md", "python", "OpenAI", server.url)], **run
        )
    chunks = [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: {")]
    assert len(chunks) > 3
    assert chunks[0]["system_fingerprint"] == f"{engine}-int8" or not processor.has_wide_int8()
    assert (
        json.loads("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)) == expected
    )
    (choice,) = json.loads(whole)["choices"]
    assert json.loads(printed) == json.loads(choice["message"]["content"]) == expected
    assert list(choice["field_confidence"]) == ["/store", "/date", "/total"]


@pytest.mark.parametrize("engine", ENGINES)
def test_an_int8_answer_does_not_depend_on_who_else_is_served(serve, engine):
    questions = [*accuracy.QUESTIONS, "Count the words: " + "red green blue " * 90, "Hi"]
    with (
        serve("--engine", engine, "--precision", "int8", "--step-tokens", 100) as server,
        ThreadPoolExecutor(4) as pool,
    ):

        def ask(question):
            return server.ask(question, max_tokens=24, logprobs=True).choices[0]

        assert list(pool.map(ask, questions)) == [ask(question) for question in questions]


def test_the_example_of_a_table_runs(server, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")
    _, *arguments = example("README.md", "sh", "./run extract", server.url).split()
    assert sightserve(*arguments, "--url", server.url, cwd=tmp_path).returncode == 0
    (row,) = csv.DictReader((tmp_path / "receipts.csv").read_text("utf-8-sig").splitlines())
    assert row.items() >= {key: str(value) for key, value in receipt_file(7)[1].items()}.items()


def test_the_example_of_a_batch_runs(server):
    code = example("docs/batches.md", "python", "batches", server.url)
    assert json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) == receipt_file(7)[1]


@pytest.mark.exhaustive
def test_the_benchmark_runs_every_workload(serve):
    with serve() as server:
        command = [ROOT / "benchmarks/speed.py", f"{server.url}/v1", "--count", "1", "--detail", "low"]
        lines = subprocess.check_output([sys.executable, *command], text=True).splitlines()
    figures = {line["workload"]: line for line in map(json.loads, lines)}
    assert list(figures) == list(WORKLOADS) and figures["extract"]["fields_right"] >= 2
    assert figures["long_prompt"]["prompt_tokens"] in range(3900, 4050)


def test_confidence_tells_wrong_fields_from_right_ones(server):
    first, *_ = trust.confidence(Client(f"{server.url}/v1", detail="low"), range(20))
    assert min(first["right"], first["wrong"]) >= 20 and first["auroc"] >= 0.85
