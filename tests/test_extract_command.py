"""`sightserve extract`, mostly against a mock whose answer to a file is the file's own text."""

import base64
import csv
import io
import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from puppet import Puppet
from pydantic import BaseModel
from serving import COMMAND, sightserve, wait_until

from sightserve.server import cli
from sightserve.server.extract import reader
from sightserve.server.settings import gather_settings

EXAMPLES = Path(__file__).resolve().parents[1] / "docs" / "examples"
TRIAL = "blank.png"
BOTH_FORMATS = pytest.mark.parametrize("output", ["out.csv", "out.jsonl"])


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        file = request["messages"][0]["content"][0]["file"]
        name, text = file["filename"], base64.b64decode(file["file_data"].partition(",")[2])
        self.server.requests.append(request | {"name": name, "key": self.headers["Authorization"]})
        outcome = self.server.decide(name) or "stop" if self.path == "/v1/chat/completions" else 404
        if outcome == "hang up":
            return
        if isinstance(outcome, int):
            status, reply = outcome, {"error": {"message": "No \x1b[2Jgood."}}
        else:
            message, confidence = {"content": text.decode(errors="replace")}, {"/a": 0.9, "/b": 0.25}
            choice = {"message": message, "finish_reason": outcome, "field_confidence": confidence}
            status, reply = 200, {"choices": [choice]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """`decide` may give a status, a finish reason or "hang up" for a file's name."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.decide = f"http://127.0.0.1:{self.server_port}", [], lambda name: None

    def sent(self):
        """Since the last call."""
        names, self.requests = [request["name"] for request in self.requests], []
        return sorted(name for name in names if name != TRIAL)


@pytest.fixture(autouse=True)
def mock(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reader, "FIRST_PAUSE", 0.01)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))  # loading certificates is most of a short run
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    use_schema(closed(note={}))
    with Mock() as mock:
        monkeypatch.setenv("SIGHTSERVE_URL", mock.url)
        monkeypatch.setenv("SIGHTSERVE_SCHEMA", str(tmp_path / "schema.json"))
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


@pytest.fixture
def extract(monkeypatch, capfd):
    """The command in this process, which saves starting Python for each case."""
    monkeypatch.setattr(cli, "configure_logging", lambda _: None)  # its handler would outlive the capture

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["sightserve", "extract", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return subprocess.CompletedProcess(arguments, ending.value.code, *capfd.readouterr())

    return run


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def use_schema(schema):
    Path("schema.json").write_text(json.dumps(schema))


def scans(*names, answer='{"note": "fine"}'):
    for name in names:
        (path := Path("scans", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(answer)


def rows(output):
    file = io.StringIO(Path(output).read_bytes().decode("utf-8-sig"), newline="")
    return list(csv.DictReader(file) if output.endswith(".csv") else map(json.loads, file))


def outcomes(output):
    return [(row["path"].removeprefix("scans/"), not row["error"]) for row in rows(output)]


def printed(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_stops(result, clue):
    assert result.returncode == 2 and clue in result.stderr.splitlines()[-1], result.stderr


@contextmanager
def stuck_at(stuck_name, mock, output, num_rows):
    """A run in its own process that waits for one answer."""
    go_on = threading.Event()
    mock.decide = lambda name: name == stuck_name and go_on.wait() and None
    with subprocess.Popen([*COMMAND, "extract", "scans", "--output", output], stderr=subprocess.PIPE) as run:
        try:
            wait_until(lambda: Path(output).exists() and Path(output).read_text().count("fine") == num_rows)
            yield run
        finally:
            go_on.set()
            run.complaint = run.communicate()[1].decode()


def test_the_sample_receipt_is_read_by_the_real_model(server):
    scans("broken.jpg", answer="not a picture")
    shutil.copy(EXAMPLES / "receipt.jpg", "scans")
    options = ["--schema", EXAMPLES / "receipt.schema.json", "--url", server.url, "--detail", "original"]
    result = sightserve("extract", *options, "scans/", "--output", "out.csv")
    broken, receipt = rows("out.csv")
    assert result.returncode == 1 and broken["error"] and broken["error"] in result.stderr
    assert [*receipt.values()][:4] == ["scans/receipt.jpg", "Corner Kitchen", "2020-09-07", "26.65"]
    assert 0 < float(receipt["confidence"]) < 1 and not receipt["error"]


def test_a_plain_schema_gets_no_keys_of_the_models_own(extract, puppet):
    use_schema({"type": "object", "properties": {"note": {"enum": [1, 2]}}})
    puppet.says("for the trial request", '{"note": 1, "other": 2}')
    extract(EXAMPLES / "receipt.jpg", "--url", puppet.url, "--detail", "low", "--output", "out.csv")
    (row,) = rows("out.csv")
    assert row["note"] == "1" and "extra" not in row


def test_an_optional_field_is_asked_for_and_may_be_absent(extract, puppet):
    use_schema(closed(a={"enum": [1]}, b={"$ref": "#/$defs/b"}) | {"$defs": {"b": {"enum": [2]}}})
    arguments = [EXAMPLES / "receipt.jpg", "--url", puppet.url, "--detail", "low"]
    puppet.says("for the trial request", '{"a": 1, "b": null}')
    assert printed(extract(*arguments))[0]["data"] == {"a": 1}
    assert json.loads(puppet.requests[-1].constraint.source)["required"] == ["a", "b"]


def test_the_real_routes_cut_an_answer_off_and_refuse_a_schema(extract, puppet):
    arguments = [EXAMPLES / "receipt.jpg", "--url", puppet.http.base_url, "--detail", "low"]
    puppet.says("for the trial request", '{"note": "longer than the limit"}')
    result = extract(*arguments, "--max-tokens", 12)
    (row,) = printed(result)
    assert (result.returncode, row["data"]) == (1, None) and "cut off" in row["error"]
    use_schema(closed(tags={"type": "array", "uniqueItems": True}))
    assert_stops(extract(*arguments, "--output", "out.csv"), "uniqueItems")
    assert not Path("out.csv").exists()


def test_a_server_with_a_key_wants_it(extract, smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary, api_key="sesame") as puppet:
        arguments = [EXAMPLES / "receipt.jpg", "--url", puppet.http.base_url, "--detail", "low"]
        assert_stops(extract(*arguments), "needs an --api-key")
        assert_stops(extract(*arguments, "--api-key", "barley"), "needs another --api-key")
        puppet.says("for the trial request", '{"note": 1.50}')
        assert '"data": {"note": 1.50}' in extract(*arguments, "--api-key", "sesame").stdout


def test_the_command_starts_without_the_servers_libraries():
    scans("a.jpg")
    result = sightserve("extract", "scans", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split()[-1] for line in result.stderr.splitlines()}
    assert printed(result)[0]["data"] == {"note": "fine"}
    assert "httpx" in imported and not imported & {"fastapi", "huggingface_hub", "llguidance", "tokenizers"}


def test_one_config_file_serves_both_commands(extract, mock, monkeypatch):
    scans("a.jpg")
    config = f'\ufeffmodel = "smollm2"\r\nport = {mock.server_port}\r\napi-key = "k"\r\nmax_tokens = 7\r\n'
    Path("both.toml").write_text(config + 'prompt = "Lies dies."\r\n')
    monkeypatch.delenv("SIGHTSERVE_URL")
    monkeypatch.setenv("SIGHTSERVE_MAX_TOKENS", "9")
    assert extract("scans", "--config", "both.toml").returncode == 0
    request = mock.requests[-1]
    assert (request["key"], request["max_tokens"], request["temperature"]) == ("Bearer k", 9, 0)
    assert request["messages"][0]["content"][1]["text"] == "Lies dies."
    assert gather_settings({"config": "both.toml"}).port == mock.server_port
    Path("both.toml").write_text(config + "apikey = 'secret'")
    assert_stops(extract("scans", "--config", "both.toml"), "Bad setting apikey: there is no such setting")


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_loopback_gets_no_proxy_and_no_openai_key(extract, mock, monkeypatch, ending):
    scans("a.jpg")
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, mock.url)  # which answers 404 when it is asked as a proxy
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    assert extract("scans", "--url", mock.url + ending).returncode == 0
    assert {request["key"] for request in mock.requests} == {None}


def test_documents_are_sent_several_at_a_time(extract, mock):
    scans(*[f"{number}.jpg" for number in range(6)])
    three = threading.Barrier(3, timeout=20)
    mock.decide = lambda name: name != TRIAL and three.wait() and None
    assert extract("scans", "--concurrency", 3).returncode == 0


def test_a_folder_gives_each_document_once_and_in_order(extract):
    scans("b.JPG", "a/z.pdf", "c.HEIC", "notes.txt", "named.dat", "empty/.keep")
    scans(".DS_Store", "Thumbs.db", "._b.JPG", ".cache/x.png")
    for name, target in {"a/up": "..", "same.jpg": "b.JPG", "loop": "loop", "gone.png": "nowhere"}.items():
        Path("scans", name).symlink_to(target)
    os.mkfifo("scans/pipe.jpg")
    schema = shutil.copy("schema.json", "scans")
    arguments = ["scans", "scans/named.dat", "./scans/a/../b.JPG", "--schema", schema]
    for _ in range(2):
        result = extract(*arguments, "--output", "scans/out.csv")
        assert result.returncode == 1 and "PDFs: 3." in result.stderr
    good = [(name, True) for name in ("a/z.pdf", "b.JPG", "c.HEIC", "named.dat")]
    assert outcomes("scans/out.csv") == [*good, ("gone.png", False)]


def test_a_folder_that_cannot_be_listed_has_a_row_until_it_can(extract, monkeypatch):
    scans("a.jpg", "locked/b.jpg")
    scandir = os.scandir

    def refusing(path):  # permissions do not stop root
        if path == "scans/locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", refusing)
        assert extract("scans", "--output", "out.csv").returncode == 1
    assert outcomes("out.csv") == [("a.jpg", True), ("locked", False)]
    assert extract("scans", "--output", "out.csv").returncode == 0
    assert outcomes("out.csv") == [("a.jpg", True), ("locked/b.jpg", True)]


@BOTH_FORMATS
def test_odd_names_are_known_again_from_anywhere(extract, mock, monkeypatch, tmp_path, output):
    names = ["=1+1", "'=1+1", "-a;@b", 'a,"b"\r\nc', "é", os.fsdecode(b"\xe9"), r"\xe9", "\tx", "\x1b[2J\x9b"]
    scans(*[f"{name}.jpg" for name in names])
    monkeypatch.chdir("scans")
    assert extract(".", "--output", output).returncode == 0
    assert len({row["path"] for row in rows(output)}) == len(mock.sent()) == len(names)
    before = Path(output).read_bytes()
    monkeypatch.chdir(tmp_path)
    Path("scans").rename("moved")
    Path("link").symlink_to("moved")
    assert extract(tmp_path / "link", "--output", f"moved/{output}").returncode == 0
    assert not mock.sent() and Path("moved", output).read_bytes() == before


@BOTH_FORMATS
def test_error_rows_are_tried_again_and_replaced(extract, mock, output):
    scans("a.jpg", "b.jpg", "c.jpg", "d.jpg", "e.jpg")
    mock.decide = {"a.jpg": 400, "c.jpg": "length", "d.jpg": 500, "e.jpg": "hang up"}.get
    assert extract("scans", "--output", output).returncode == 1
    assert [name for name, is_good in outcomes(output) if is_good] == ["b.jpg"]
    assert mock.sent() == ["a.jpg", "b.jpg", "c.jpg", *["d.jpg"] * 3, *["e.jpg"] * 3]
    mock.decide = {"c.jpg": 400}.get
    assert extract("scans/a.jpg", "scans/b.jpg", "scans/c.jpg", "--output", output).returncode == 1
    assert mock.sent() == ["a.jpg", "c.jpg"]
    assert sorted(outcomes(output)) == [(f"{letter}.jpg", letter in "ab") for letter in "abcde"]


@BOTH_FORMATS
def test_a_table_cut_at_any_byte_is_made_whole(extract, output):
    scans("a.jpg", "b\n.jpg", answer='{"note": "é,\\n\\"x"}')
    extract("scans", "--output", output)
    whole, expected = Path(output).read_bytes(), rows(output)
    for size in range(len(whole)):
        Path(output).write_bytes(whole[:size])
        assert extract("scans", "--output", output).returncode == 0, size
        assert rows(output) == expected and whole.startswith(Path(output).read_bytes()), size


@pytest.mark.parametrize(("blow", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_stopped_run_is_taken_up(extract, mock, blow, status):
    scans("a.jpg", "b.jpg", "c.jpg")
    mock.decide = {"a.jpg": 400}.get
    extract("scans/a.jpg", "--output", "out.csv")
    with stuck_at("c.jpg", mock, "out.csv", num_rows=2) as run:
        assert_stops(extract("scans", "--output", "out.csv"), "Another run")
        run.send_signal(blow)
        assert run.wait() == status
    assert "Traceback" not in run.complaint and mock.sent()
    assert extract("scans", "--output", "out.csv").returncode == 0
    assert outcomes("out.csv") == [("a.jpg", True), ("b.jpg", True), ("c.jpg", True)]
    assert set(mock.sent()) == {"c.jpg"} and {*Path().iterdir()} == {
        *map(Path, ["out.csv", "scans", "schema.json"])
    }


def test_a_table_that_is_saved_during_a_run_stops_it(mock):
    scans("a.jpg", "b.jpg")
    with stuck_at("b.jpg", mock, "out.csv", num_rows=1) as run:
        Path(shutil.copy("out.csv", "saved")).replace("out.csv")
    assert run.returncode == 2 and "Another program" in run.complaint
    assert outcomes("out.csv") == [("a.jpg", True)]


def test_a_full_disk_leaves_whole_rows(extract):
    scans(*[f"{number}.jpg" for number in range(9)])

    def little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (250, 250))

    assert_stops(
        sightserve("extract", "scans", "--output", "out.jsonl", preexec_fn=little_room), "Cannot write"
    )
    assert len(rows("out.jsonl")) == 2
    assert extract("scans", "--output", "out.jsonl").returncode == 0 and len(rows("out.jsonl")) == 9


def save_as(change=lambda cells: cells, encoding="utf-8", **dialect):
    table = list(csv.reader(io.StringIO(Path("out.csv").read_text("utf-8-sig"))))
    with Path("out.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(map(change, table))


def test_a_spreadsheets_changes_are_kept(extract, mock):
    scans("a.jpg", "b.jpg")
    mock.decide = {"a.jpg": 400}.get
    extract("scans", "--output", "out.csv")
    save_as(lambda cells: [f"seen {cells[0]}", *cells[::-1]], quoting=csv.QUOTE_ALL, lineterminator="\n")
    good_row = Path("out.csv").read_bytes().splitlines(keepends=True)[-1]
    with Path("out.csv").open("a") as file:
        file.write("=SUM(C2:C3),,,,,\n")
    scans("c.jpg")
    mock.decide = {}.get
    assert extract("scans", "--output", "out.csv").returncode == 0
    assert [(row["seen path"], row["path"], row["note"]) for row in rows("out.csv")] == [
        ("seen scans/b.jpg", "scans/b.jpg", "fine"),
        ("=SUM(C2:C3)", "", ""),
        ("seen scans/a.jpg", "scans/a.jpg", "fine"),
        ("", "scans/c.jpg", "fine"),
    ]
    assert good_row in (saved := Path("out.csv").read_bytes()) and saved.startswith(b"\xef\xbb\xbf")


@pytest.mark.parametrize("ending", ["", "\n,=SUM(B2:B3),,,"])
def test_corrections_in_an_editor_are_kept(extract, mock, ending):
    scans("a.jpg", "b.jpg")
    mock.decide = {"a.jpg": 400}.get
    extract("scans", "--output", "out.csv")
    text = Path("out.csv").read_text().rstrip().replace("schema_id", "schema_id,checked")
    Path("out.csv").write_text(
        text := text.replace("a.jpg,", "a.jpg,typed").replace("fine", "fixed") + ending
    )
    assert "2 already done" in extract("scans", "--output", "out.csv").stderr
    assert Path("out.csv").read_text() == text


@BOTH_FORMATS
def test_the_error_row_of_a_file_that_has_gone_goes_too(extract, output):
    scans("a.jpg")
    for _ in range(2):
        assert extract("scans", "scnas", "--output", output).returncode == 1
        assert outcomes(output) == [("a.jpg", True), ("scnas", False)]
    assert extract("scans", "--output", output).returncode == 0 and outcomes(output) == [("a.jpg", True)]


def test_a_table_outlives_its_documents_but_is_not_doubled_by_a_move(extract):
    scans("a.jpg")
    extract("scans", "--output", "out.csv")
    Path("elsewhere").mkdir()
    assert_stops(extract("scans", "--output", shutil.copy("out.csv", "elsewhere")), "moved")
    Path("scans/a.jpg").rename("scans/b.jpg")
    assert extract("scans", "--output", "out.csv").returncode == 0 and len(rows("out.csv")) == 2


def spoil(old, new):
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().replace(old, new, 1))


@pytest.mark.parametrize(
    ("output", "change", "clue"),
    [
        ("out.csv", lambda: save_as(delimiter=";"), "commas"),
        ("out.csv", lambda: save_as(encoding="cp1252"), "UTF-8"),
        ("out.csv", lambda: save_as(encoding="utf-16"), "UTF-8"),
        ("out.csv", lambda: save_as(lambda cells: [cells[0], *cells[2:]]), "no column 'note'"),
        ("out.csv", lambda: spoil(b"scans/a", b'"scans/a'), "never closed"),
        ("out.csv", lambda: spoil("é.jpg,".encode(), 'é.jpg,"'.encode()), "never closed"),
        (
            "out.jsonl",
            lambda: Path("out.jsonl").write_text(Path("out.jsonl").read_text()[:-2] + ",}"),
            "line 2",
        ),
        ("out.csv", lambda: spoil(b"scans/a", b"scans/b.jpg,torn,,,\r\nscans/a"), "row 2"),
        ("out.csv", lambda: Path("out.csv").write_text("path,size"), "not a header"),
        ("out.csv", lambda: use_schema(closed(note={"type": "string"})), "another schema"),
        ("out.jsonl", lambda: use_schema(closed(other={})), "another schema"),
        ("out.jsonl", lambda: Path("out.jsonl").write_text("my only copy"), "line 1"),
        ("out.jsonl", lambda: Path("out.jsonl").write_text('{"path": "a"}'), "line 1"),
    ],
)
def test_a_table_that_cannot_be_continued_is_left_alone(extract, output, change, clue):
    scans("a.jpg", "é.jpg")
    extract("scans", "--output", output)
    scans("new.jpg")
    change()
    before = Path(output).read_bytes()
    assert_stops(extract("scans", "--output", output), clue)
    assert Path(output).read_bytes() == before


@pytest.mark.parametrize(("status", "clue"), [(401, "--api-key"), (400, "good"), (404, "404"), (500, "500")])
@pytest.mark.parametrize("num_good", [0, 1])
def test_a_fault_of_the_whole_run_writes_no_error_rows(extract, mock, status, clue, num_good):
    scans(*[f"{number:02}.jpg" for number in range(50)])
    mock.decide = lambda _: len(mock.requests) > 2 * num_good and status
    assert_stops(extract("scans", "--output", "out.csv", "--wait", 0, "--concurrency", 1), clue)
    assert outcomes("out.csv") == [("00.jpg", True)] if num_good else not Path("out.csv").exists()
    assert len(mock.sent()) < 10


def test_a_server_that_comes_back_is_waited_for(extract, mock):
    scans("a.jpg", "b.jpg")
    troubles = iter([503, None, *[429] * 4, *["hang up"] * 4, 502, 503])
    mock.decide = lambda _: next(troubles, None)
    result = extract("scans", "--output", "out.csv", "--concurrency", 1)
    assert result.returncode == 0 and "Trying again" in result.stderr
    assert outcomes("out.csv") == [("a.jpg", True), ("b.jpg", True)]


def test_a_server_that_is_not_there_is_not_waited_for(extract):
    scans("a.jpg")
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        result = extract("scans", "--url", f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}")
    assert_stops(result, "cannot be reached")
    assert result.stderr.count("\n") == 1 and "secret" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "clue"),
    [
        (["scnas"], "no file or folder scnas"),
        (["schema.json"], "no pictures"),
        (["scans", "--output", "out.xlsx"], ".csv or .jsonl"),
        (["scans", "--output", "absent/out.csv"], "No such file"),
        (["scans", "--schema", "absent.json"], "absent.json"),
        (["scans", "--concurrency", "0"], "concurrency"),
        (["scans", "--url", "ftp://127.0.0.1"], "URL"),
        (["scans", "--api-key", "clé"], "API key"),
    ],
)
def test_a_bad_start_ends_in_one_sentence(extract, arguments, clue):
    scans("a.jpg")
    assert_stops(extract(*arguments), clue)


def test_control_characters_do_not_reach_the_terminal(extract, mock):
    scans("\x1b[2J\x9b\u202e.jpg")
    mock.decide = lambda name: name != TRIAL and 400
    result = extract("scans")
    assert printed(result)[0]["path"] == "scans/\x1b[2J\x9b\u202e.jpg" and "good" in result.stderr
    assert (result.stdout + result.stderr).replace("\n", "").isprintable()


class Shop(BaseModel):
    name: str
    parent: "Shop | None"


class Sale(BaseModel):
    path: str
    error: bool
    shop: Shop | None
    lines: list[float]
    confidence: float | Shop


@pytest.mark.parametrize(
    ("schema", "answer", "cells"),
    [
        (
            json.loads(
                json.dumps(Sale.model_json_schema()).replace(
                    '"required"', '"additionalProperties": true, "required"'
                )
            ),
            '{"path": "p", "error": false, "shop": {"name": "Zoë", "parent": {"name": "b"}, "vat": 1.0}, '
            '"lines": [1.50, -2e3], "confidence": -0.10, "x": [], "x": null}',
            {
                "data.path": "p",
                "data.error": "false",
                "shop.name": "Zoë",
                "shop.parent": '{"name": "b"}',
                "lines": "[1.50, -2e3]",
                "data.confidence": "-0.10",
                "extra": '{"x": [], "x+": null, "shop.vat": 1.0}',
            },
        ),
        (
            closed(a=closed(b={}), **{"a.b": {}}) | {"required": ["a"]},
            '{"a": null, "a.b": 2}',
            {"a.b": "", "data.a.b": "2"},
        ),
        ({"type": "array"}, '["a", 1]', {"data": '["a", 1]'}),
        ({"type": "object"}, '{"a": 1}', {"data": '{"a": 1}'}),
    ],
)
def test_every_value_finds_a_column(extract, schema, answer, cells):
    use_schema(schema)
    scans("a.jpg", answer=answer)
    extract("scans", "--output", "out.csv")
    (row,) = rows("out.csv")
    assert row.pop("schema_id") and Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert [*row.items()] == [*{"path": "scans/a.jpg", **cells, "confidence": "0.2500", "error": ""}.items()]
    assert f'"data": {answer},' in extract("scans").stdout.replace("x+", "x")


@pytest.mark.parametrize("answer", ['{"note": 1, "lost": 2}', "Sure!", ""])
def test_an_answer_that_fits_no_columns_is_an_error(extract, answer):
    scans("a.jpg", answer=answer)
    assert extract("scans", "--output", "out.csv").returncode == 1
    assert outcomes("out.csv") == [("a.jpg", False)]


def test_no_cell_is_a_formula_wherever_the_line_is_split(extract):
    use_schema(closed(**{"=name": {}}))
    texts = [
        "=1+1",
        "+1",
        "-1",
        "@A1",
        "\t1",
        "\r1",
        " =1",
        "a;=1",
        'a;"=1',
        "a\n=1",
        "a\t=1",
        "\0=1",
        "a-b; c",
    ]
    for number, text in enumerate(texts):
        scans(f"={number:02}.jpg", answer=json.dumps({"=name": text}))
    for _ in range(2):
        assert extract("scans", "--output", "scans/out.csv").returncode == 0
    table = rows("scans/out.csv")
    assert [row["'=name"].replace("'", "") for row in table] == texts and table[-1]["'=name"] == texts[-1]
    assert [row["'=name"][0] for row in table[:7]] == ["'"] * 7
    for separator in ",;\t":
        with Path("scans/out.csv").open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip(' "\0').startswith(tuple("=+-@"))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_schema_saved_another_way_is_the_same_schema(extract, encoding):
    schema = closed(note={"description": "Größe"})
    use_schema(schema)
    scans("a.jpg")
    extract("scans", "--output", "out.csv")
    Path("schema.json").write_text(json.dumps(schema, indent=2, ensure_ascii=False), encoding, newline="\r\n")
    assert "1 already done" in extract("scans", "--output", "out.csv").stderr


@pytest.mark.parametrize(
    ("text", "clue"),
    [
        (b'{\r\n  // a receipt\r\n  "type": "object"}', "line 2, column 3"),
        (b'{\n"type": "object",}', "line 2, column 1"),
        (b'{"title": "Gr\xf6\xdfe"}', "UTF-8"),
        (b"[]", "JSON object"),
        (b'{"$ref": "#/nowhere"}', "names nothing"),
    ],
)
def test_a_bad_schema_is_explained(extract, text, clue):
    scans("a.jpg")
    Path("schema.json").write_bytes(text)
    assert_stops(extract("scans"), clue)
