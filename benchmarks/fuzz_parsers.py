"""Fuzz the parsers that read what strangers send. Run `pip install atheris` first: the dev extra lacks it.

    python benchmarks/fuzz_parsers.py [--seconds 25] [--seed 1] [TARGET ...]

Fails if anything but a parser's own error escapes it, or if it does not give back what went in. Each fault
is printed once, with its input. Names resolve and URLs answer from memory, so nothing is connected to.
"""

import argparse
import asyncio
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import traceback
import warnings
from contextlib import nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import atheris

# Without the libraries' branches, inputs that differ only within them would be dropped as alike.
with atheris.instrument_imports(include=["sightserve", "httpx", "PIL", "python_multipart", "referencing"]):
    import httpx
    from PIL import Image
    from starlette.formparsers import MultiPartException
    from starlette.requests import Request

    Image.init()

    from sightserve.engines import pictures
    from sightserve.engines.chat_template import ChatTemplate
    from sightserve.engines.contract import ChatFormat, Constraint, Odds
    from sightserve.engines.decoding import compiling, trial
    from sightserve.engines.errors import RequestError
    from sightserve.engines.prompt import Media, Modality, Prompt, Text
    from sightserve.engines.schemas import keywords
    from sightserve.server import access, bodies, endpoints, openapi
    from sightserve.server.admission import Admission, Held, Ticket
    from sightserve.server.batches import lines
    from sightserve.server.bounded_json import JsonError, read_json
    from sightserve.server.chat import forms
    from sightserve.server.documents import kinds, orders, pages
    from sightserve.server.exchange import Exchange
    from sightserve.server.extract import csv_format, jsonl_format, rows, schema
    from sightserve.server.generation import confidence, descriptions, jobs, prompting, reading
    from sightserve.server.keys import Keys
    from sightserve.server.settings import Settings
    from sightserve.server.storage import uploads
    from sightserve.server.tools import calls, parsing, toolbox
    from sightserve.server.urls.fetching import Fetcher
    from sightserve.server.validation import parse

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "description": "Who", "pattern": "^[a-z]+$", "maxLength": 9},
        "sum": {"type": ["number", "null"], "minimum": 0, "exclusiveMaximum": 9.5, "multipleOf": 0.5},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}, "minItems": 1},
    },
    "required": ["name"],
    "$defs": {"part": {"anyOf": [{"enum": ["a", 1]}, {"properties": {"on": {"format": "date"}}}]}},
}
ANSWER = {"name": 'a"é', "sum": -1.5e3, "parts": [[], {"on/~": None}, True]}
# Mutated bytes are seldom JSON, so JSON is also mutated as a tree, with these and the source's own words.
ODD_VALUES = [None, True, False, 0, -1, 2**64, 10**399, 1e308, 5e-324, 0.1, "", " ", "\ud800", "\0", "#", "a"]
ODD_VALUES += [[], {}, [[]], [{}], [None], {"": {}}, {"$ref": "#"}, float("inf"), float("nan")]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% if m.content is string %}{{ m.content | trim }}{% else %}"
    "{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}{% endfor %}"
)
PICTURE = Media(Modality.IMAGE, b"picture")
TARGETS = {}
run = asyncio.new_event_loop().run_until_complete


def target(*seeds, refusal=RequestError):
    """A seed that is not bytes stands for its JSON."""

    def enrol(function):
        is_json = not isinstance(seeds[0], bytes)
        data = [json.dumps(seed).encode() if is_json else seed for seed in seeds]
        TARGETS[function.__name__] = SimpleNamespace(
            call=function, seeds=data, refusal=refusal, is_json=is_json
        )
        return function

    return enrol


def text_of(data):
    """As JSON can spell it, with halves of surrogate pairs."""
    return data.decode(errors="surrogateescape")


def examples_of(described):
    examples = described["openapi_extra"]["requestBody"]["content"]["application/json"]["examples"]
    return [example["value"] for example in examples.values()]


def form_of(**fields):
    """Its content type is the first line."""
    files = {
        name: ("a", value) if isinstance(value, bytes) else (None, value) for name, value in fields.items()
    }
    kind = "multipart/form-data; boundary=B; charset=utf-8"
    return (
        f"{kind}\n".encode() + httpx.Request("POST", "/", files=files, headers={"content-type": kind}).read()
    )


def request_of(data):
    kind, _, body = data.partition(b"\n")
    chunks = [body[len(body) // 2 :], body[: len(body) // 2]]

    async def receive():
        return {"type": "http.request", "body": chunks.pop(), "more_body": bool(chunks)}

    return Request({"type": "http", "headers": [(b"content-type", kind)]}, receive)


def file_of(kind, mode="RGB", **options):
    Image.linear_gradient("L").resize((8, 6)).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@cache
def template_of(takes_parts):
    return ChatTemplate(ChatFormat(TEMPLATE, takes_parts=takes_parts))


@cache
def writer():
    return prompting.PromptWriter(SimpleNamespace(chat_format=ChatFormat(TEMPLATE)))


@cache
def table_schema():
    Path("schema.json").write_text(json.dumps(SCHEMA))
    return schema.Schema(Path("schema.json"))


@cache
def gates():
    return [access.Gate(None, Keys(keys), ("allowed",)) for keys in [(), ("key",)]]


@target(json.dumps(ANSWER).encode(), "[1e5]".encode("utf-16"), refusal=JsonError)
def bounded_json(data):
    read_json(data)


def plan(endpoint, data):
    task = endpoint.translate(bodies._parse(endpoint.body, data))
    if isinstance(task, jobs.Brief):
        parts = [part for message in task.conversation.messages for part in message.parts]
        jobs.Planner(task, {part: [PICTURE] for part in parts}, writer()).plan()


CALL = {"name": "paint", "arguments": "{}"}
CALL_AND_RESULT = [
    {"role": "assistant", "tool_calls": [{"id": "1", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "file", "file": {"file_id": "a"}}]},
]


@target(*examples_of(openapi.CHAT), {"messages": CALL_AND_RESULT, "logit_bias": {"1": 1}, "stop": ["a"]})
def chat(data):
    plan(endpoints.CHAT, data)


@target(*examples_of(openapi.RESPONSES), {"input": [{"type": "function_call", "call_id": "1", **CALL}]})
def responses(data):
    plan(endpoints.RESPONSES, data)


@target(*examples_of(openapi.COMPLETIONS), {"prompt": [[1], [2]], "structured_outputs": {"choice": ["a"]}})
def completions(data):
    plan(endpoints.COMPLETIONS, data)


@target(form_of(image=b"PNG", prompt="Hi", schema=b"{}", stop='["a"]', detail="low", n="2", system="Be"))
def chat_form(data):
    with suppress(MultiPartException):  # which Starlette turns into a 400
        endpoints.CHAT.translate(
            parse(endpoints.CHAT.body, forms._body(run(forms._fields(request_of(data)))))
        )


@target(form_of(purpose="batch", file=b"data", **{"expires_after[seconds]": "60"}))
def upload_form(data):
    files = SimpleNamespace(
        room=lambda: 1 << 20,
        check_room=lambda *_: None,
        drafting=lambda: nullcontext(SimpleNamespace(file=io.BytesIO())),
        add_upload=lambda _, label: label.filename.encode(),
    )
    run(uploads.receive_upload(request_of(data), files, ""))


@target(b'\xef\xbb\xbf{"custom_id": "a", "body": {}}\r\n\n{"custom_id": "\\u00e9"}\n[]', refusal=())
def batch_lines(data):
    (path := Path("lines.jsonl")).write_bytes(data)
    for line, error in lines.scan(path, lines.Line(0, 0, 0)):
        if error:
            lines.failed(line, error).text.encode()
        else:
            assert line.read(path)["custom_id"] == line.custom_id


@target(b"data:image/png;base64,aGk%2B-_\n8=", b"aGk=")
def data_url(data):
    reading._decode(text_of(data))


@target(
    b"https://me:pw@b\xc3\xbccher.example:8/a?b#c\n//other.example/%41\n../b",
    b"http://[2606:4700::1]/\nhttp://110.0.0.1",
)
def urls(data):
    """The first line is asked for, and each further one is where a redirect leads."""
    first, *locations = data.split(b"\n")

    async def resolve(host):
        return ["10.0.0.1"] if host.startswith("10.") else ["93.184.216.34", "2606:4700::1"]

    def answer(request):
        assert request.url.host == "93.184.216.34"
        if locations:
            return httpx.Response(302, headers=[(b"location", locations.pop(0))])
        return httpx.Response(200, stream=httpx.ByteStream(b"picture"))

    run(Fetcher(Settings(), resolve, httpx.MockTransport(answer)).fetch(text_of(first), lambda _: None))


@target(
    b"/docs\nlocalhost:80\nBasic OmtleQ==\nhttp://localhost:80", b"/v1\n[::1]\nBearer key\nnull\nsame-site"
)
def headers(data):
    path, *values = data.split(b"\n")
    pairs = list(zip([b"host", b"authorization", b"origin", b"sec-fetch-site"], values, strict=False))
    scope = {"type": "http", "method": "GET", "path": text_of(path), "server": ("::1", 0), "headers": pairs}
    for gate in gates():
        scope["exchange"] = Exchange(Ticket(Admission(Held())))
        with suppress(RequestError):
            gate._check(scope, Request(scope).headers)


SCHEMAS = [
    SCHEMA,
    {"allOf": [{"$id": "a:b", "prefixItems": [{"const": 1}]}], "patternProperties": {"^a": {}}},
]


@target(*SCHEMAS)
def schemas(data):
    flags = {"is_closed": bool(len(data) & 1), "is_object": bool(len(data) & 2)}
    compiling.translate(Constraint("json", text_of(data), **flags), trial._bytes_only(300))


@target(b"regex (a|\\d+)[^b]{1,3}", b'grammar root ::= "a" [b-c]* x\nx ::= "y"?', b'grammar start: /a/ "b"+')
def grammars(data):
    kind, _, source = data.decode(errors="replace").partition(" ")
    compiling.translate(Constraint("regex" if kind == "regex" else "grammar", source), trial._bytes_only(300))


@target(*SCHEMAS)
def schema_descriptions(data):
    fields = descriptions.fields_of(Constraint("json", text_of(data)))
    descriptions.note_on(fields)
    descriptions.key_meanings(fields)


@target(b'a {"b": |1}\n|b| {}|\na {', refusal=())
def tool_calls(data):
    """Wherever the text is cut, which is at each bar, the calls are the same."""
    call_format = calls.CallFormat([toolbox.Tool("a", "", None)] * (1 + len(data) % 2), True)

    def read(texts):
        reader = parsing.CallReader(call_format)
        return [
            call[1:]
            for call in parsing.whole_calls([piece for text in texts for piece in reader.read(text)[1]])
        ]

    texts = text_of(data).split("|")
    assert read(texts) == read(["".join(texts)])


@target(ANSWER, refusal=())
def field_confidence(data):
    """A grammar lets only JSON through, but a limit may cut it anywhere."""
    try:
        text = json.dumps(read_json(data), ensure_ascii=bool(len(data) % 2)).encode()
    except (JsonError, UnicodeEncodeError):
        return
    odds = [Odds(start, start + 2, -0.1, -0.05) for start in range(0, len(text), 2)]
    whole = confidence.confidence_in(text, odds, is_whole=True)
    for end in range(0, len(text), 1 + len(text) // 20):
        assert confidence.confidence_in(text[:end], odds).items() <= whole.items()
        if text.startswith(b"{"):
            spans = [(0, len(text)), (len(text), len(text) + end)]
            confidence.confidence_in_calls(text + text[:end], odds, spans, True)


def parts_of(text):
    return [part or PICTURE for part in text.split("\1")]


TYPED = f" Hi \1\1<image>\1<|_IMAGE:{'0' * 64}|>\2\n\1b ".encode()


@target(TYPED, refusal=())
def prompt_pieces(data):
    given = [Text(part, typed=True) if isinstance(part, str) else part for part in parts_of(text_of(data))]
    assert [piece for piece in Prompt.join(given).pieces() if piece[0]] == given


@target(TYPED, refusal=())
def stand_ins(data):
    turns = [("user", parts_of(text)) for text in text_of(data).split("\2")]
    given = [part.strip() if isinstance(part, str) else part for _, parts in turns for part in parts]
    pieces = template_of(bool(len(data) % 2)).write(turns).pieces()
    kept = [piece if piece == PICTURE else piece.text for piece in pieces if piece == PICTURE or piece.typed]
    assert list(filter(None, kept)) == list(filter(None, given))


@target(
    *(file_of("TIFF", mode, dpi=(200, 100)) for mode in ("1", "I;16", "F", "CMYK")),
    file_of("TIFF", compression="tiff_lzw", save_all=True, append_images=[Image.new("P", (2, 2))]),
)
def tiff(data):
    if kinds.kind_of(data) == "TIFF":
        pages.pages_for(orders.Order("draw", "TIFF", data, "low"))


@target(*map(file_of, pictures.FORMATS), file_of("PNG", "I;16", transparency=3), file_of("JPEG", "CMYK"))
def picture(data):
    assert pictures.open_picture(data, "It").mode == "RGB"


def read_table(kind, data):
    """After a header and a row of ours. `ValueError` is how a format disowns a file."""
    form = kind(table_schema())
    own = form.header + form.text_of(rows.Row("a.png", {"name": "=a"}, 0.5), {})
    for text in (text_of(data), own + text_of(data)):
        with suppress(ValueError):
            stored = list(form.parse(io.StringIO(text, newline="")))
            for row in stored:
                kind(table_schema()).text_of(rows.Row(row.path, error="Bad"), row.notes)


@target(b'path,name,sum,parts,confidence,error,schema_id,note\r\na,"b\n""",1,,,Bad,s1,x\r\n', refusal=())
def csv_table(data):
    read_table(csv_format.CsvFormat, data)


@target({"path": "a", "data": ANSWER, "error": "Bad", "schema_id": "s1", "note": [1.0]}, refusal=())
def jsonl_table(data):
    read_table(jsonl_format.JsonlFormat, data)


def mutate_json(words, data, max_size, seed):
    chance = random.Random(seed)
    try:
        root = [read_json(data)]
    except JsonError:
        root = None
    if not root or chance.random() < 0.2:
        return atheris.Mutate(data, max_size)
    holders = [root]
    for holder in holders:
        values = holder.values() if isinstance(holder, dict) else holder
        holders += [value for value in values if isinstance(value, dict | list)]
    holder = chance.choice(holders)
    value = json.loads(json.dumps(chance.choice(chance.choice([ODD_VALUES, ODD_VALUES, words, holders]))))
    keys = list(holder) if isinstance(holder, dict) else range(len(holder))
    if keys and chance.random() < 0.5:
        holder[chance.choice(keys)] = value
    elif isinstance(holder, dict):
        holder[chance.choice(words)] = value
    else:
        holder.append(value)
    return json.dumps(root[0]).encode()[:max_size]


def words_for(name):
    if endpoint := getattr(endpoints, name.upper(), None):
        return sorted(set(re.findall(r'"([a-z_]+)"', json.dumps(endpoint.body.model_json_schema()))))
    more = "$id $schema $anchor $defs id description nullable array integer number object string".split()
    return sorted(keywords.ENFORCED.union(keywords.UNENFORCEABLE, more))


def fuzz(name, seconds, seed):
    """Goes on after a fault, so that one does not hide the next. libFuzzer ends the process."""
    chosen, places = TARGETS[name], set()
    warnings.simplefilter("ignore")
    pages.allow = lambda _: None  # its alarm is for the sandbox, and libFuzzer has its own
    pictures.MAX_PIXELS = 1_000_000  # larger ones take no other path, only longer

    def attempt(data):
        try:
            chosen.call(data)
        except chosen.refusal:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            if (place := (type(error), frames[-1].filename, frames[-1].lineno)) not in places:
                places.add(place)
                print(f"{name} fails on {data!r}\n{traceback.format_exc(-4)}", flush=True)

    Path("corpus").mkdir()
    for number, data in enumerate(chosen.seeds):
        chosen.call(data)  # a seed that is refused would lead nowhere
        Path("corpus", str(number)).write_bytes(data)
    flags = f"-max_total_time={seconds} -seed={seed} -max_len=4096 -timeout=20 -print_final_stats=1".split()
    mutator = {"custom_mutator": partial(mutate_json, words_for(name))} if chosen.is_json else {}
    atheris.Setup([name, "corpus", *flags], attempt, **mutator)
    atheris.Fuzz()


def passes(name, seconds, seed):
    command = [sys.executable, Path(__file__).resolve(), name, f"--seconds={seconds}", f"--seed={seed}"]
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run([*command, "--within", folder], capture_output=True, errors="replace")
        crashes = [path.read_bytes() for path in Path(folder).glob("*-*")]
    count = re.search(r"number_of_executed_units: (\d+)", result.stderr)
    print(f"{result.stdout}{name:22}{int(count[1]) if count else 0:10,} executions", flush=True)
    if result.returncode:
        complaint = re.sub(r"(?m)^(INFO|#).*\n", "", result.stderr)[-3000:]
        print(f"{complaint}\n{name} ends the process on {crashes}")
    return not (result.returncode or result.stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=25, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--within", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    if arguments.within:
        os.chdir(arguments.within)
        fuzz(*arguments.targets, arguments.seconds, arguments.seed)
    failed = [
        name for name in arguments.targets or TARGETS if not passes(name, arguments.seconds, arguments.seed)
    ]
    sys.exit(f"Faults in {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
