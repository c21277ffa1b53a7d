"""What earlier releases wrote must go on opening. Never regenerate the folders in `stored/`."""

import shutil
from pathlib import Path

import pytest
from batching import ended, ids
from PIL import Image
from puppet import Puppet
from serving import image, logprobs, text

STORED = Path(__file__).parent / "stored"


def test_export_format_1(serve):
    """A tiny seeded Idefics3. The logprobs are what transformers gave on its checkpoint."""
    picture = Image.frombytes("RGB", (16, 16), bytes(range(256)) * 3)
    with serve(STORED / "export-format-1") as server:
        reply = server.ask([image(picture), text("Hi")], max_tokens=4, logprobs=True)
    assert logprobs(reply) == pytest.approx([-1.8455, -2.1715, -1.541, -0.9426], abs=0.002)


def test_store_format_1(smolvlm, vocabulary, tmp_path):
    """A picture, a batch that has ended, and one that was stopped with a line to go."""
    puppet = Puppet(
        smolvlm, vocabulary, data_dir=shutil.copytree(STORED / "store-format-1", tmp_path / "data")
    )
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
            assert [row["response"]["body"]["choices"][0]["message"]["content"] for row in answers] == texts
