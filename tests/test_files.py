"""`/v1/files`, and who may reach it."""

import random
import socket
import sqlite3
import stat
from contextlib import closing

import openai
import pytest
from batching import line, submit
from openai.types import FileObject
from puppet import Puppet
from serving import wait_until


@pytest.fixture
def fresh(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary, storage_mb=3) as puppet:
        yield puppet


def upload(server, data=b"x", name="a.bin", purpose="user_data", **options):
    return server.client.files.create(file=(name, data), purpose=purpose, **options)


def on_disk(server):
    return sorted(path.name for path in (server.settings.data_dir / "store/files").iterdir())


@pytest.mark.parametrize("name", ["reçu 1.pdf", "../../up.html", "a;b%0A.txt"])
@pytest.mark.parametrize("size", [0, 2_500_000])
def test_a_file_comes_back_as_it_went(puppet, name, size):
    data = (b"\r\n--" + random.Random(0).randbytes(size))[:size]
    made = upload(puppet, data, name)
    FileObject.model_validate(made.to_dict())
    assert (made.filename, made.bytes, made.purpose, made.expires_at) == (name, size, "user_data", None)
    assert puppet.client.files.retrieve(made.id) == made == puppet.client.files.wait_for_processing(made.id)
    download = puppet.client.files.content(made.id)
    assert download.content == data and download.response.headers["content-disposition"].startswith(
        "attachment"
    )
    assert puppet.client.files.delete(made.id).deleted and made.id not in on_disk(puppet)
    for again in (puppet.client.files.retrieve, puppet.client.files.content, puppet.client.files.delete):
        with pytest.raises(openai.NotFoundError):
            again(made.id)
    with pytest.raises(openai.NotFoundError) as caught:
        puppet.ask([{"type": "file", "file": {"file_id": made.id}}])
    assert caught.value.param == "messages[0].content[0]"


def test_paging_even_while_deleting(fresh):
    made = [upload(fresh, purpose=("batch", "vision")[n % 2]).id for n in range(7)]
    files = fresh.client.files
    assert [file.id for file in files.list(limit=2)] == made[::-1]
    assert [file.id for file in files.list(limit=3, order="asc", purpose="vision")] == made[1::2]
    assert not files.list(limit=7).has_more
    assert [files.delete(file.id).id for file in files.list(limit=2)] == made[::-1]
    assert fresh.http.get("/v1/files?limit=0").json()["error"]["param"] == "limit"


def test_a_file_expires_only_if_asked_to(fresh):
    kept, brief = (
        upload(fresh, purpose="batch"),
        upload(fresh, expires_after={"anchor": "created_at", "seconds": 1}),
    )
    assert brief.expires_at == brief.created_at + 1
    wait_until(lambda: on_disk(fresh) == [kept.id])
    assert list(fresh.client.files.list()) == [kept]


def test_the_quota(fresh):
    first = upload(fresh, bytes(2 << 20))
    for size in (1 + (1 << 20), 30 << 20):
        with pytest.raises(openai.APIStatusError, match="1,048,576 bytes are left") as caught:
            upload(fresh, bytes(size))
        assert (caught.value.status_code, caught.value.code) == (413, "storage_quota_exceeded")
    assert on_disk(fresh) == [first.id]
    with pytest.raises(openai.APIStatusError, match="quota"):
        submit(fresh, b"\n" * (1 << 20))
    fresh.client.files.delete(first.id)
    assert submit(fresh, [line(1)]).id


@pytest.mark.parametrize(
    ("form", "param"),
    [
        ([("purpose", (None, "batch"))], "file"),
        ([("purpose", (None, "batch")), ("file", (None, "a.jsonl"))], "file"),
        ([("purpose", (None, "batch")), ("file", b"a"), ("file", b"b")], "file"),
        ([("file", b"a")], "purpose"),
        ([("file", b"a"), ("purpose", (None, "batch_output"))], "purpose"),
        ([("file", b"a"), ("purpose", (None, "batch")), ("expires_after", (None, "5"))], "expires_after"),
        ([("file", b"a"), ("purpose", (None, "x" * 2_000_000))], "file"),
    ],
)
def test_a_bad_upload_leaves_nothing(fresh, form, param):
    response = fresh.http.post("/v1/files", files=form)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
    assert on_disk(fresh) == []


def test_an_upload_that_breaks_off_leaves_nothing(fresh):
    kind = "multipart/form-data; boundary=x"
    head = '--x\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
    body = head % ("purpose", "") + "batch\r\n" + head % ("file", '; filename="a"') + "half of it"
    assert "cut short" in fresh.http.post("/v1/files", content=body, headers={"content-type": kind}).text
    with socket.create_connection(("127.0.0.1", fresh.http.base_url.port)) as connection:
        headers = f"Host: localhost\r\nContent-Type: {kind}\r\nContent-Length: 9999"
        connection.sendall(f"POST /v1/files HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        wait_until(lambda: on_disk(fresh))
    wait_until(lambda: not on_disk(fresh))


def test_the_store_is_made_on_first_use_and_is_private(fresh):
    fresh.ask("Hi")
    assert not list(fresh.settings.data_dir.iterdir())
    upload(fresh)
    assert stat.S_IMODE((fresh.settings.data_dir / "store").stat().st_mode) == 0o700


def test_a_later_format_is_left_alone(fresh):
    made = upload(fresh)
    with closing(sqlite3.connect(fresh.settings.data_dir / "store/store.sqlite3")) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(openai.APIStatusError, match="later release"):
        fresh.client.files.delete(made.id)
    assert on_disk(fresh) == [made.id] and fresh.ask("Hi").choices
