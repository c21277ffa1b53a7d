"""The playground, in Chromium."""

import asyncio
import json
import os
import random
import re
import shutil
import subprocess
import sys
import threading
import zipfile
from pathlib import Path

import pytest
from browsing import DESKTOP, PHONE, QUIET, Playground
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from puppet import Puppet
from serving import data_url, file_bytes, text, wait_until

from sightserve.engines.contract import Delta
from sightserve.server import playground
from sightserve.server.bounded_json import read_json

ROOT = Path(__file__).parents[1]
RED, BLUE = (Image.new("RGB", (60, 40), colour) for colour in ("red", "blue"))
PDF = file_bytes(RED, "PDF", save_all=True, append_images=[BLUE])
MARKUP = "<img src=x onerror=alert(1)><b>&amp;"
AWKWARD = "it's \"$(touch ran)\" `touch ran` $HOME !! \\n \\\nEND\n'''\t\x7f\u2028 naïve 日本 🧾"


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Every page that a test opens must stay on its origin, and log no error."""
    opened = []

    def visit(server, device=DESKTOP, prefix=""):
        page = browser.new_page(permissions=["clipboard-read", "clipboard-write"], **device)
        url = f"{server.url}/{prefix}"
        if prefix:  # as a proxy would
            page.route(f"{url}**", lambda route: route.continue_(url=route.request.url.replace(prefix, "")))
        opened.append(Playground(page, url))
        return opened[-1]

    yield visit
    for user in opened:
        user.page.close()
        user.check_conduct()


@pytest.fixture
def user(visit, puppet):
    puppet.says()
    return visit(puppet)


@pytest.fixture
def bodies(monkeypatch):
    """The chat requests as the puppet's server got them."""
    bodies = []

    def recording(data):
        bodies.append(json.loads(data))
        return read_json(data)

    monkeypatch.setattr("sightserve.server.bodies.read_json", recording)
    return bodies


@pytest.fixture
def pause_at(puppet, monkeypatch):
    """Makes the puppet fall silent once it has said some words, until it is cancelled."""
    cancelled, generate = threading.Event(), puppet.generate

    def pause_at(words):
        async def pausing(request):
            said = ""
            async for event in generate(request):
                yield event
                said += event.text if isinstance(event, Delta) else ""
                while words in said and not cancelled.is_set():
                    await asyncio.sleep(0.01)

        monkeypatch.setattr(puppet, "generate", pausing)
        monkeypatch.setattr(puppet, "cancel", lambda _: cancelled.set())
        return cancelled

    return pause_at


def run_copied(language, code, folder, **environment):
    command = {"curl": ["bash"], "Python": [sys.executable]}[language]
    done = subprocess.run(
        command,
        input=code.encode(),
        capture_output=True,
        cwd=folder,
        env=os.environ | environment,
        timeout=120,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def test_files_are_served_fresh_under_a_strict_policy(puppet):
    for path in ("/", "/playground/main.js"):
        headers = puppet.http.get(path).headers
        assert headers["cache-control"] == "no-cache"
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
    assert puppet.http.get("/playground/__init__.py").status_code == 404
    assert not {"/", "/playground/{name}"} & puppet.http.get("/openapi.json").json()["paths"].keys()


def test_the_wheel_holds_every_file(tmp_path):
    for name in ("configs", "docs", "engines", "server"):
        shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    static = zipfile.Path(next(tmp_path.glob("dist/*.whl")), "sightserve/server/playground/static/")
    packed = {path.name: path.read_bytes() for path in static.iterdir()}
    assert packed == {name: content for name, (content, _) in playground.FILES.items()}


def test_the_real_model_reads_the_sample(visit, server):
    user = visit(server)
    user.page.get_by_role("button", name="Read a sample receipt").click()
    user.wait_for_answers(1)
    values, scores = zip(*user.fields().values(), strict=True)
    assert values == ("Corner Kitchen", "2020-09-07", "26.65")
    assert all(re.fullmatch(r"\d+% (high|medium|low)", score) for score in scores)
    picture, fields = (user.page.locator(part).bounding_box() for part in (".pages img", ".fields"))
    assert picture["width"] > 200 and picture["x"] + picture["width"] < fields["x"]
    expect(user.page.locator(".figures")).to_have_text(
        re.compile(r"\d m?s to first token \S+ tokens/s \d+ tokens")
    )


def test_a_chat_by_keyboard_keeps_its_turns_until_a_new_one(user, puppet, bodies):
    puppet.says("One.", "Two.", "Three.", "Four.")
    keyboard = user.page.keyboard
    expect(user.box).to_be_focused()
    for key in ("Enter", "a", "Shift+Enter", "b", "Enter"):
        keyboard.press(key)
    user.wait_for_answers(1)
    keyboard.type("c\n")
    user.wait_for_answers(2)
    assert bodies[1]["messages"] == [
        {"role": "user", "content": [text("a\nb")]},
        {"role": "assistant", "content": "One."},
        {"role": "user", "content": [text("c")]},
    ]

    for key in ["Shift+Tab"] * 4 + ["Enter"]:  # back to Edit
        keyboard.press(key)
    keyboard.type("d\n")
    expect(user.answer).to_have_text("Three.")
    assert bodies[2]["messages"][1:] == [bodies[1]["messages"][1], {"role": "user", "content": [text("cd")]}]

    user.button("New chat").press("Enter")
    keyboard.type("e\n")
    expect(user.turns.locator(".answer")).to_have_text(["Four."])
    assert bodies[3]["messages"] == [{"role": "user", "content": [text("e")]}]


def test_files_go_between_the_pieces_of_text(user, puppet, bodies):
    user.box.fill("first second")
    for _ in " second":
        user.box.press("ArrowLeft")
    user.paste_png(file_bytes(RED))
    expect(user.button("Remove image.png")).to_be_visible()
    user.page.keyboard.press("End")
    photo = file_bytes(BLUE, "JPEG")
    user.drop(user.page.locator("header"), {"blue.jpg": photo})
    user.page.keyboard.type("third")
    user.pick({"two.pdf": PDF, "unwanted.png": file_bytes(RED), "also.png": file_bytes(RED)})
    user.page.keyboard.press("Backspace")
    user.button("Remove unwanted.png").click()
    assert user.draft() == ["first", "image.png", " second", "blue.jpg", "third", "two.pdf", ""]

    user.page.get_by_label("Picture detail").select_option("low")
    user.ask()
    first, pasted, *rest = bodies[0]["messages"][0]["content"]
    assert first == text("first") and pasted["image_url"]["url"].startswith("data:image/png;base64,")
    document = {"filename": "two.pdf", "detail": "low", "file_data": data_url("application/pdf", PDF)}
    assert rest == [
        text(" second"),
        {"type": "image_url", "image_url": {"detail": "low", "url": data_url("image/jpeg", photo)}},
        text("third"),
        {"type": "file", "file": document},
    ]


def test_pages_that_a_browser_cannot_show_stand_beside_the_fields(user, puppet):
    puppet.says("{}", "{}")
    user.pick({"two.pdf": PDF, "scan.tiff": file_bytes(RED, "TIFF")})
    user.page.get_by_label("Picture detail").select_option("low")
    user.set("JSON schema", '{"type": "object"}')
    user.ask("Read.")
    user.ask("And again, with no file.")
    pages = user.turns.last.locator(".pages img")
    shown = pages.evaluate_all("all => Promise.all(all.map((page) => page.decode().then(() => page.alt)))")
    assert shown == ["two.pdf, page 1", "two.pdf, page 2", "scan.tiff"]
    pages.nth(1).click()
    expect(user.page.get_by_role("dialog").get_by_alt_text("two.pdf, page 2")).to_be_visible()


def test_a_file_that_is_no_picture_is_named_and_dropped(user):
    user.box.fill("Keep this.")
    user.pick({"broken.png": b"not a picture", "cut.pdf": b"%PDF-1.4"})
    for name in ("broken.png", "cut.pdf"):
        expect(user.problem).to_contain_text(re.compile(rf"{name}: \w"))
    assert user.draft() == ["Keep this."]
    assert user.take_refusals() == [400, 400]


def test_a_dropped_schema_is_used_and_outlasts_the_sample(user, puppet):
    box = user.page.get_by_label("JSON schema", exact=True)
    user.drop(box, {"mine.json": b'\xef\xbb\xbf{"type": "object"}\r\n'})
    expect(box).to_have_value('{"type": "object"}\n')
    user.page.once("dialog", lambda question: question.dismiss())  # or an early one would block the click
    with user.page.expect_event("dialog"):
        user.page.get_by_role("button", name="Read a sample receipt").click()
    puppet.says('{"item": "tea", "item": "milk"}')
    user.ask("Read.")
    expect(user.page.locator(".field .value")).to_have_text(["tea", "milk"])


def test_an_answer_streams_and_can_be_stopped(user, puppet, pause_at):
    puppet.says("So far, and no further")
    cancelled = pause_at("So far,")
    user.send("Go.")
    expect(user.answer).to_have_text("So far,")
    user.button("Stop").click()
    wait_until(cancelled.is_set)
    expect(user.page.locator(".note")).to_have_text("Stopped.")
    user.ask("Next.")
    assert "So far,<end_of_utterance>" in puppet.prompts[1]


def test_escape_before_any_text_gives_the_message_back(user, puppet, pause_at):
    cancelled = pause_at("")
    user.send("Go.")
    wait_until(lambda: puppet.requests)
    user.page.keyboard.press("Escape")
    wait_until(cancelled.is_set)
    expect(user.box).to_have_value("Go.")
    assert user.turns.count() == 0 and user.problem.text_content() == ""


def test_the_end_of_the_answer_stays_in_view_until_the_reader_scrolls_away(user, puppet):
    puppet.says("line\n" * 40)
    user.ask("Go.")
    figures = user.page.locator(".figures")
    user.box.fill("a long draft\n" * 8)
    user.box.press("x")
    expect(figures).to_be_in_viewport()
    user.page.locator("#scroller").evaluate("scroller => scroller.scrollTo(0, 0)")
    user.box.fill("")
    user.page.screenshot()  # waits for a frame, in which the page could scroll back
    expect(user.page.locator(".message")).to_be_in_viewport()


def test_settings_reach_the_request_and_outlast_a_reload(user, puppet, bodies):
    puppet.says("A long answer")
    for label, value in {"System prompt": "Be brief.", "Temperature": "0.25", "Max tokens": "5"}.items():
        user.set(label, value)
    user.page.reload()
    user.ask("Go.")
    assert (bodies[0]["temperature"], bodies[0]["max_tokens"]) == (0.25, 5)
    assert bodies[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    expect(user.page.locator(".note")).to_contain_text("Cut off")
    expect(user.page.locator(".figures")).to_contain_text("/s 5 tokens")


def test_the_rate_counts_tokens_after_the_first_arrival(user):
    def figures(*arrivals):
        script = """({Speed}, arrivals) => {
            const speed = new Speed(1000);
            const usage = {prompt_tokens: 40, prompt_tokens_details: {cached_tokens: 30}};
            for (const [time, completion_tokens] of arrivals)
                speed.record(time, {completion_tokens, ...usage});
            return speed.figures().map(([number]) => number);
        }"""
        return user.evaluate_in("speed.js", script, arrivals)

    assert figures((1010, 0), (1250, 1), (1250, 4), (1750, 54), (1900, 54)) == ["250 ms", "100", "54", "75%"]
    assert figures((3500, 2), (3500, 3)) == ["2.50 s", "\N{EN DASH}", "3", "75%"]


def test_fields_are_nested_and_spelled_as_the_model_wrote_them(user, puppet):
    answer = '{"b": 1.50, "2": 12345678901234567890, "a/~": [{"x": "\\"}"}, null], "none": [], "blank": ""}'
    puppet.says(answer)
    user.set("JSON schema", '{"type": "object"}')
    user.ask("Read.")
    assert user.copy("Copy answer") == answer
    assert [(pointer, value) for pointer, (value, _) in user.fields().items()] == [
        ("/b", "1.50"),
        ("/2", "12345678901234567890"),
        ("/a~1~0/0/x", '"}'),
        ("/a~1~0/1", "null"),
        ("/none", "[]"),
        ("/blank", '""'),
    ]
    assert {score for _, score in user.fields().values()} <= {"99% high", "100% high"}


def test_each_level_of_confidence_has_a_shade_a_number_and_a_word(user):
    script = """({fieldList}, confidence) => {
        const list = document.body.appendChild(fieldList('[1, 2, 3, "unfini', confidence));
        return [...list.children].map((row) => [row.lastChild.textContent, getComputedStyle(row).background]);
    }"""
    rows = user.evaluate_in("fields.js", script, {"/0": 0.8, "/1": 0.799, "/2": 0})
    scores, shades = zip(*rows, strict=True)
    assert scores == ("80% high", "79% medium", "0% low", "cut off")
    assert len(set(shades)) == 4


def test_every_beginning_of_an_answer_can_be_read(user):
    answer = json.dumps({"a\\": ['é"🧾', -1e-7, {"b": {}}], "c": True})
    script = """({read, write}, answer) =>
        [...answer].map((_, end) => write(read(answer.slice(0, end + 1))))"""
    readings = user.evaluate_in("json.js", script, answer)
    assert readings[answer.index("00e9")] == '{"a\\\\": [""]}'
    assert json.loads(readings[-1]) == json.loads(answer)


def test_markup_stays_text(user, puppet):
    puppet.says(MARKUP, json.dumps({MARKUP: MARKUP}))
    user.pick({f"{MARKUP}.png": file_bytes(RED)})
    user.page.get_by_label("Picture detail").select_option("low")
    user.ask(MARKUP)
    user.set("JSON schema", '{"type": "object"}')
    user.ask("As JSON.")
    places = ("figcaption", ".message p", ".answer", ".name", ".value")
    shown = [user.page.locator(place).first.text_content() for place in places]
    assert shown == [f"{MARKUP}.png", *[MARKUP] * 4]


def test_errors_are_shown_and_the_message_is_kept(user, puppet):
    user.page.get_by_label("Picture detail").select_option("low")
    user.box.fill("Before")
    user.pick({"red.png": file_bytes(RED)})
    user.set("JSON schema", '{"type": ')
    user.send("after")
    expect(user.page.get_by_label("JSON schema")).to_be_focused()
    expect(user.page.locator("#schema-problem")).to_contain_text("not JSON")

    user.set("JSON schema", '{"type": "array", "uniqueItems": true}')
    user.send()
    expect(user.problem).to_contain_text("'uniqueItems'")
    assert user.take_refusals() == [400]

    puppet.says("Half an answer", fails_after=5)
    user.page.get_by_role("switch").uncheck()
    user.send()
    expect(user.problem).to_have_text("Broken.")
    assert user.draft() == ["Before", "red.png", "after"] and user.turns.count() == 0

    user.page.context.set_offline(True)
    user.send()
    expect(user.problem).to_have_text("The server cannot be reached.")
    assert "ERR_INTERNET_DISCONNECTED" in wait_until(lambda: user.errors).pop()

    puppet.says("Whole.")
    user.page.context.set_offline(False)
    user.ask()
    assert (user.answer.text_content(), user.problem.text_content()) == ("Whole.", "")


def test_copied_code_sends_the_same_request(user, puppet, bodies, tmp_path):
    noise = Image.frombytes("RGB", (1000, 800), random.Random(0).randbytes(2_400_000))
    properties = {"b": {"const": AWKWARD}, "1": {"enum": [None, True, False, 1.0]}}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    puppet.says('It\'s "$(so)" \\ é')
    user.page.get_by_label("Picture detail").select_option("low")
    user.set("System prompt", AWKWARD)
    user.pick({"noise.png": file_bytes(noise), "it's.pdf": PDF})
    user.ask(AWKWARD)
    user.set("JSON schema", json.dumps(schema))
    user.box.fill("Again.")
    unsent = user.copy("Copy as curl", user.page.get_by_role("region", name="The unsent request"))
    user.ask()
    sent = bodies[1]
    assert sent["messages"][0]["content"] == sent["messages"][1]["content"][-1]["text"] == AWKWARD
    assert json.dumps(sent["response_format"]["json_schema"]["schema"]) == json.dumps(schema)

    codes = {language: user.copy(f"Copy as {language}") for language in ("curl", "Python")}
    assert codes["curl"] == unsent
    assert run_copied("curl", codes["curl"], tmp_path).endswith("data: [DONE]\n\n")
    assert run_copied("Python", codes["Python"], tmp_path).startswith(user.answer.text_content() + "\n{")
    assert bodies[2:] == [sent, sent]
    assert not any(tmp_path.iterdir())


def test_copying_works_without_the_clipboard_api(user, puppet):
    puppet.says("Copied all the same.")
    user.ask("Go.")
    user.page.evaluate("navigator.clipboard.writeText = undefined")
    assert user.copy("Copy answer") == "Copied all the same."


def test_the_key_is_asked_for_and_stays_out_of_copied_code(visit, smolvlm, vocabulary, tmp_path):
    key = "open-sesame"
    with Puppet(smolvlm, vocabulary, api_key=key) as guarded:
        guarded.says("Welcome.", "Welcome.", "Welcome.")
        user = visit(guarded)
        user.button("Cancel").click()
        expect(user.problem).to_contain_text("key")
        user.send("Hello.")
        user.set("API key", "wrong")
        user.page.keyboard.press("Enter")
        expect(user.page.get_by_role("dialog")).to_contain_text("did not accept")
        user.set("API key", key)
        user.page.keyboard.press("Enter")
        user.wait_for_answers(1)
        for language in ("curl", "Python"):
            code = user.copy(f"Copy as {language}")
            assert key not in code
            run_copied(language, code, tmp_path, OPENAI_API_KEY=key)
        assert len(guarded.requests) == 3
        user.page.reload()
        expect(user.page.locator("#model")).to_have_text("puppet")
    assert user.take_refusals() == [401] * 3
    assert not any(key in url for url in user.fetched)


def test_it_works_behind_a_path_prefix(visit, puppet):
    puppet.says("Here.")
    user = visit(puppet, prefix="behind/proxy/")
    user.ask("Where?")
    assert user.answer.text_content() == "Here."
    assert "/behind/proxy/v1/chat/completions'" in user.copy("Copy as curl")


def test_it_fits_a_phone(visit, puppet):
    puppet.says(json.dumps({"k" * 60: [["v" * 60]]}))
    user = visit(puppet, PHONE)
    user.button("Settings").tap()
    user.page.get_by_label("Picture detail").select_option("low")
    user.set("JSON schema", "[]")
    user.button("Done").tap()
    user.pick({f"{'long' * 30}.png": file_bytes(RED)})
    user.page.keyboard.type("one\ntwo")
    assert user.draft()[-1] == "one\ntwo"
    user.button("Send").tap()
    expect(user.page.get_by_label("JSON schema")).to_be_focused()  # the sheet opens on what is wrong
    user.set("JSON schema", '{"type": "object"}')
    user.button("Done").tap()
    user.ask()
    edges = user.page.locator("header *, main *").evaluate_all(
        "nodes => nodes.map((node) => node.getBoundingClientRect()).flatMap((box) => [box.left, box.right])"
    )
    assert min(edges) >= 0 and max(edges) <= PHONE["viewport"]["width"]
    for part in (".pages img", ".score", "#send"):
        expect(user.page.locator(part)).to_be_in_viewport()
