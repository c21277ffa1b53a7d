"""`/v1/batches`: the logic on a scripted model, and faults on a tiny real one."""

import json
import os
import random
import shutil
import subprocess
import time

import openai
import pdfs
import pytest
from batching import CHAT, COMPLETIONS, ended, ids, jsonl, line, once, submit
from openai.types import Batch
from openai.types.chat import ChatCompletion
from puppet import Puppet
from serving import TINY, Server, image, noise, text, wait_until

from sightserve.server.batches import ledger, lines


def numbered(count, **body):
    return [line(number, **body) for number in range(count)]


def slow(count):
    return numbered(count, max_tokens=150, ignore_eos=True)


def test_a_line_gets_the_answer_of_the_same_request_made_live(server):
    pdf = pdfs.saved(pdfs.drawn(pdfs.lines("Harbour Books"), pdfs.lines("Total 84.20")))
    stored = server.client.files.create(file=("a.pdf", pdf), purpose="user_data")
    contents = [
        [{"type": "file", "file": {"file_id": stored.id, "detail": "low"}}, text("What is the total?")],
        [image(noise(60, 40), "low"), text("Describe this.")],
        "Name three rivers.",
    ]
    options = {"model": "smolvlm", "seed": 3, "temperature": 1, "max_tokens": 8, "n": 2}
    requests = [
        line(n, CHAT, messages=[{"role": "user", "content": parts}], **options)
        for n, parts in enumerate(contents)
    ]
    batch, answers, _ = ended(server, submit(server, requests, CHAT, metadata={"job": "né"}))
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.metadata, batch.errors, batch.error_file_id) == (
        "completed",
        {"job": "né"},
        None,
        None,
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    replies = [ChatCompletion.model_validate(answer["response"]["body"]) for answer in answers]
    assert [reply.choices for reply in replies] == [
        server.ask(parts, **options).choices for parts in contents
    ]
    assert batch.usage.total_tokens == sum(reply.usage.total_tokens for reply in replies)


def test_responses(puppet):
    puppet.says("Hello")
    _, (answer,), _ = ended(
        puppet, submit(puppet, [line(1, "/v1/responses", input="Hi", stream=True)], "/v1/responses")
    )
    assert answer["response"]["body"]["output"][0]["content"][0]["text"] == "Hello"
    assert answer["error"] is None and puppet.requests[0].is_background


BAD_LINES = [
    (b'{"custom_id": "cut', None, "not one whole JSON object"),
    (b"[1]", None, "not a JSON object"),
    (b"[" * 5000, None, "200 deep"),
    (b'{"custom_id": "caf\xe9"}', None, "UTF-8"),
    (b'{"custom_id": "\\ud83d"}', None, "custom_id"),
    (b"x" * 25_000, None, "over"),
    ({"body": {}}, None, "custom_id"),
    (line(0), "0", "Line 1 has the same custom_id"),
    ({"custom_id": "a"}, "a", "body"),
    (line("b") | {"url": CHAT}, "b", "endpoint"),
    (line("c") | {"method": "GET"}, "c", "POST"),
    (line("d") | {"guided_regex": "a"}, "d", "guided_regex"),
    (line("e", model="other"), "e", "does not exist"),
    (line("f", temperature=9), "f", "temperature"),
    (line("g", guided_regex="("), "g", "regex"),
    (line("h", prompt="word " * 2100), "h", "maximum context length"),
]


def test_a_bad_line_fails_alone_with_its_number(puppet, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 12_000)
    monkeypatch.setattr(ledger, "ROWS_AT_ONCE", 5)
    requests = [entry for number, (bad, _, _) in enumerate(BAD_LINES) for entry in (line(number), b"", bad)]
    batch, answers, failures = ended(puppet, submit(puppet, requests))
    assert batch.status == "completed" and ids(answers) == [str(number) for number in range(len(BAD_LINES))]
    assert [error.to_dict() for error in batch.errors.data] == [failure["error"] for failure in failures]
    for number, (failure, (_, custom_id, clue)) in enumerate(zip(failures, BAD_LINES, strict=True), 1):
        assert (failure["custom_id"], failure["error"]["line"]) == (custom_id, 3 * number)
        assert (
            failure["error"]["message"].startswith(f"Line {3 * number}: ")
            and clue in failure["error"]["message"]
        )
    assert failures[-1]["response"]["status_code"] == 400


def test_a_file_from_windows(puppet):
    first, second = (json.dumps(line(name), ensure_ascii=False) for name in ("é\u2028", "b"))
    for data in (f"\ufeff{first}\r\n\r\n \t\r\n\ufeff{second}", f"\ufeff\r\n{first}\r\n{second}\r\n\r\n"):
        _, answers, failures = ended(puppet, submit(puppet, data.encode()))
        assert ids(answers) == ["é\u2028", "b"] and not failures


@pytest.mark.parametrize(
    ("data", "clue"),
    [
        (b"\n\n", "no lines"),
        (jsonl(numbered(2)).decode().encode("utf-16"), "as UTF-8"),
        (jsonl(numbered(9)), "more than"),
    ],
)
def test_a_file_with_nothing_to_run_fails(puppet, monkeypatch, data, clue):
    monkeypatch.setattr(ledger, "MAX_LINES", 8)
    batch, answers, _ = ended(puppet, submit(puppet, data))
    assert (
        batch.status == "failed" and batch.failed_at and not answers and clue in batch.errors.data[0].message
    )


def test_bad_batches(puppet):
    picture = puppet.client.files.create(file=b"x", purpose="vision").id
    for fields, status, param in [
        ({"endpoint": "/v1/embeddings"}, 400, "endpoint"),
        ({"completion_window": "soon"}, 400, "completion_window"),
        ({"input_file_id": picture}, 400, "input_file_id"),
        ({"input_file_id": "../store.sqlite3"}, 404, None),
    ]:
        response = puppet.http.post("/v1/batches", json={"input_file_id": "", "endpoint": CHAT} | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (status, param)
    for call in (puppet.client.batches.retrieve, puppet.client.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            call("batch_0")


def test_many_batches_all_end_and_are_listed(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary) as puppet:
        made = [submit(puppet, [line(number)]) for number in range(40)]
        assert [ids(ended(puppet, batch)[1]) for batch in made] == [[str(number)] for number in range(40)]
        assert [batch.id for batch in puppet.client.batches.list(limit=7)] == [
            batch.id for batch in made[::-1]
        ]
        with pytest.raises(openai.BadRequestError, match="too late"):
            puppet.client.batches.cancel(made[0].id)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    with Server(TINY, "--data-dir", folder) as server:
        server.files = folder / "store/files"
        yield server


def test_cancelling_keeps_what_was_answered(tiny):
    batch = once(tiny, submit(tiny, slow(3000)), lambda now: now.request_counts.completed)
    assert tiny.client.files.delete(batch.input_file_id).deleted
    once(tiny, batch, lambda now: now.request_counts.completed > batch.request_counts.completed + 50)
    assert tiny.client.batches.cancel(batch.id).status == "cancelling"
    batch, answers, failures = ended(tiny, batch)
    assert batch.status == tiny.client.batches.cancel(batch.id).status == "cancelled"
    assert sorted(map(int, ids(answers + failures))) == list(range(3000))
    assert answers and {failure["error"]["code"] for failure in failures} == {"batch_cancelled"}
    wait_until(lambda: tiny.load() == (0, 0) and not (tiny.files / batch.input_file_id).exists())


def test_a_batch_ends_even_if_its_input_is_removed_by_hand(tiny):
    batch = once(tiny, submit(tiny, slow(300)), lambda now: now.request_counts.completed)
    (tiny.files / batch.input_file_id).unlink()
    assert ended(tiny, batch)[2][-1]["error"]["code"] == "file_not_found"
    again = tiny.client.batches.create(
        input_file_id=batch.input_file_id, endpoint=COMPLETIONS, completion_window="24h"
    )
    assert ended(tiny, again)[0].status == "failed"


def test_a_batch_and_its_output_expire(tiny):
    expiry = {"anchor": "created_at", "seconds": 3}
    batch, _, failures = ended(
        tiny, submit(tiny, slow(3000), completion_window="1s", output_expires_after=expiry)
    )
    assert batch.status == "expired" and {failure["error"]["code"] for failure in failures} == {
        "batch_expired"
    }
    wait_until(lambda: not (tiny.files / batch.error_file_id).exists())


def test_a_batch_fills_the_engine_and_lets_others_by(tiny):
    long = submit(tiny, slow(3000))
    wait_until(lambda: (load := tiny.load())[0] == 32 and load[1])
    assert tiny.ask("Hi").choices and ended(tiny, submit(tiny, numbered(3)))[0].status == "completed"
    assert tiny.client.batches.cancel(long.id).status == "cancelling"
    ended(tiny, long)


def test_each_line_is_answered_once_however_often_the_server_is_killed(tiny, tmp_path):
    rng, requests = random.Random(0), [*numbered(1500), b"junk"]
    _, expected, _ = ended(tiny, submit(tiny, requests))
    with Server(TINY, "--data-dir", tmp_path) as server:
        batch = submit(server, requests)
        server.process.kill()
    (tmp_path / "store/files/file-0").write_text("half an upload")
    for target in (1, 500, 1000, 1500):
        with Server(TINY, "--data-dir", tmp_path) as server:
            once(server, batch, lambda now, target=target: now.request_counts.completed >= target)
            time.sleep(rng.random() / 100)
            server.process.kill()
    with Server(TINY, "--data-dir", tmp_path) as server:
        batch, answers, failures = ended(server, batch)
    assert (batch.status, ids(answers), len(failures)) == ("completed", ids(expected), 1)
    assert [row["response"]["body"]["choices"] for row in answers] == [
        row["response"]["body"]["choices"] for row in expected
    ]
    assert batch.usage.total_tokens == sum(
        row["response"]["body"]["usage"]["total_tokens"] for row in answers
    )
    assert {path.name for path in (tmp_path / "store/files").iterdir()} == {
        batch.input_file_id,
        batch.output_file_id,
        batch.error_file_id,
    }


def test_a_batch_outlives_its_server_and_waits_for_its_own_model(smolvlm, vocabulary, tmp_path):
    with Server(TINY, "--data-dir", tmp_path) as server:
        batch = once(server, submit(server, slow(200)), lambda now: now.request_counts.completed)
        server.process.kill()
    with Puppet(smolvlm, vocabulary, data_dir=tmp_path) as other:
        ended(other, submit(other, numbered(1)))
        assert len(other.requests) == 1
        assert other.client.batches.retrieve(batch.id).errors.data[0].code == "other_model"
        with (
            Server(f"{TINY}/", "--data-dir", tmp_path),
            Server(os.path.relpath(TINY), "--data-dir", tmp_path),
        ):
            batch, answers, failures = ended(other, batch)
    assert ids(answers) == ids(slow(200)) and not failures


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(small_disk, smolvlm, vocabulary):
    def leave_free(num_bytes):
        with (small_disk / "filler").open("ab") as filler:
            filler.write(bytes(max(shutil.disk_usage(small_disk).free - num_bytes, 0)))

    def is_held_up(batch):
        return batch.errors and batch.errors.data[0].code == "disk_full"

    with Server(TINY, "--data-dir", small_disk) as server:
        spare = server.client.files.create(file=bytes(500_000), purpose="user_data")
        with Puppet(smolvlm, vocabulary, data_dir=small_disk) as puppet:  # leaves a batch that only waits
            puppet.load = None
            other = submit(puppet, numbered(1))
        leave_free(400_000)
        with pytest.raises(openai.APIStatusError, match="disk is full") as caught:
            server.client.files.create(file=bytes(3_000_000), purpose="user_data")
        assert caught.value.status_code == 507 and len(list(server.client.files.list())) == 2
        batch = once(server, submit(server, numbered(800)), is_held_up)
        assert batch.status == "in_progress" and server.ask("Hi").choices
        server.process.kill()
    leave_free(0)
    with Server(TINY, "--data-dir", small_disk) as server:
        once(server, batch, is_held_up)
        assert server.client.batches.cancel(other.id).status == "cancelling"
        assert (
            server.client.files.delete(other.input_file_id).deleted
            and server.client.files.delete(spare.id).deleted
        )
        once(server, batch, lambda now: now.status == "finalizing" and is_held_up(now))
        (small_disk / "filler").unlink()
        batch, answers, _ = ended(server, batch)
        wait_until(lambda: (small_disk / "store/store.sqlite3").stat().st_size < 100_000)
    assert ids(answers) == ids(numbered(800)) and not batch.errors
