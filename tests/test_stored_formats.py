"""What earlier releases wrote must go on opening. Never regenerate the folders in `stored/`."""

import shutil
from pathlib import Path

import pytest
from batching import ended, ids
from callers import Caller
from PIL import Image
from puppet import Puppet
from serving import image, logprobs, sightserve, text

STORED = Path(__file__).parent / "stored"


def test_export_format_1(serve):
    """A tiny seeded Idefics3. The logprobs are what transformers gave on its checkpoint."""
    picture = Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3)
    with serve(STORED / "export-format-1") as server:
        reply = server.ask([image(picture), text("Hi")], max_tokens=4, logprobs=True)
    assert logprobs(reply) == pytest.approx([-1.8455, -2.1715, -1.541, -0.9426], abs=0.002)


def copy_of(name, tmp_path):
    return shutil.copytree(STORED / name, tmp_path / "data")


def contents(answers):
    return [row["response"]["body"]["choices"][0]["message"]["content"] for row in answers]


@pytest.mark.parametrize("keys", [[], ["first-key", "second-key"]])
def test_store_format_1(smolvlm, vocabulary, tmp_path, keys):
    """A picture, a batch that has ended, and one that was stopped with a line to go."""
    puppet = Puppet(smolvlm, vocabulary, data_dir=copy_of("store-format-1", tmp_path), api_key=keys)
    puppet.says("After.")
    with puppet:
        (picture,) = puppet.client.files.list(purpose="user_data")
        data = puppet.client.files.content(picture.id).content
        assert (picture.filename, picture.bytes, data[:4]) == ("reçu.png", len(data), b"\x89PNG")
        stopped, done = puppet.client.batches.list()
        assert (done.metadata, done.errors.data[0].line) == ({"job": "done"}, 2)
        for batch, names, texts in [(done, ["a"], ["Red."]), (stopped, ["b", "c"], ["Before.", "After."])]:
            batch, answers, failures = ended(puppet, batch)
            assert (batch.status, ids(answers), len(failures)) == ("completed", names, 1)
            assert contents(answers) == texts
        for key in keys[1:]:
            assert holdings(puppet, key) == {}


def holdings(puppet, key):
    """The answers in each batch that the key sees, by the name that the batch shares with its picture."""
    caller, answers = Caller(puppet, key), {}
    for batch in caller.client.batches.list():
        batch, rows, failures = ended(caller, batch)
        assert (batch.status, len(failures)) == ("completed", 1)
        answers[batch.metadata["job"]] = contents(rows)
    files = list(caller.client.files.list())
    assert all(len(caller.client.files.content(file.id).content) == file.bytes for file in files)
    assert {file.filename for file in files if file.purpose == "user_data"} == {f"{n}.png" for n in answers}
    assert len(files) == 4 * len(answers)
    return answers


UNOWNED, FIRST, SECOND = {"unowned": ["Red."]}, {"first": ["Green."]}, {"second": ["Blue.", "After."]}


@pytest.mark.parametrize(
    "expected", [{}, {"second-key": UNOWNED | SECOND, "first-key": FIRST, "third-key": {}}]
)
def test_store_format_2(smolvlm, vocabulary, tmp_path, expected):
    """A picture and a batch on it, for no key and for each of two. The last was stopped with a line to go."""
    puppet = Puppet(smolvlm, vocabulary, data_dir=copy_of("store-format-2", tmp_path), api_key=list(expected))
    puppet.says("After.")
    with puppet:
        for key, held in (expected or {"unused": UNOWNED}).items():
            assert holdings(puppet, key) == held


def test_rekey_hands_over_what_one_key_holds(smolvlm, vocabulary, tmp_path):
    data_dir, keys = copy_of("store-format-2", tmp_path), ["--api-key", "second-key", "--api-key", "new-key"]
    result = sightserve("rekey", *keys, "--data-dir", data_dir)
    assert (result.returncode, result.stdout) == (0, "Files handed over: 2. Batches: 1.\n")
    for arguments, clue in [
        ([*keys, "--data-dir", data_dir], "Nothing is stored under the old key"),
        ([*keys[:2], "--data-dir", data_dir], "twice"),
        ([*keys, "--data-dir", tmp_path / "typo"], "no store"),
    ]:
        result = sightserve("rekey", *arguments)
        assert result.returncode == 1 and clue in result.stderr and "second-key" not in result.stderr
    assert not (tmp_path / "typo").exists()
    expected = {"first-key": UNOWNED | FIRST, "second-key": {}, "new-key": SECOND}
    puppet = Puppet(smolvlm, vocabulary, data_dir=data_dir, api_key=list(expected))
    puppet.says("After.")
    with puppet:
        assert {key: holdings(puppet, key) for key in expected} == expected
