"""The playground in a real browser, as a user works it."""

import base64
import json
import mimetypes

from playwright.sync_api import expect

QUIET = "--disable-background-networking --disable-component-update --disable-sync --disable-quic".split()
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
AS_TRANSFER = """files => {
    const transfer = new DataTransfer();
    for (const [name, type, data] of files)
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
    return transfer;
}"""

expect.set_options(timeout=60_000)


def media_type(name):
    return mimetypes.guess_type(name)[0] or ""


class Playground:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.fetched, self.errors, self.refusals = [], [], []
        page.on("request", lambda request: self.fetched.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: message.type == "error" and self._log(message.text))
        page.goto(url)
        self.box = page.get_by_role("textbox", name="Message", exact=True)
        self.problem = page.locator("#problem")
        self.turns = page.locator(".turn")
        self.answer = self.turns.last.locator(".answer")

    def _log(self, error):
        """Chromium logs each 4xx as an error, even one that the page handles."""
        _, is_refusal, status = error.partition("the server responded with a status of ")
        self.refusals.append(int(status[:3])) if is_refusal else self.errors.append(error)

    def take_refusals(self):
        refusals, self.refusals = self.refusals, []
        return refusals

    def check_conduct(self):
        assert self.errors == self.refusals == []
        assert [url for url in self.fetched if not url.startswith((self.url, "data:"))] == []

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def set(self, label, value):
        self.page.get_by_label(label, exact=True).fill(value)

    def pick(self, files):
        with self.page.expect_file_chooser() as chooser:
            self.button("Add a file").click()
        chooser.value.set_files([{"name": n, "mimeType": media_type(n), "buffer": files[n]} for n in files])

    def drop(self, target, files):
        described = [[name, media_type(name), base64.b64encode(files[name]).decode()] for name in files]
        target.dispatch_event("drop", {"dataTransfer": self.page.evaluate_handle(AS_TRANSFER, described)})

    def paste_png(self, data):
        self.page.evaluate(
            "data => navigator.clipboard.write("
            "[new ClipboardItem({'image/png': new Blob([new Uint8Array(data)], {type: 'image/png'})})])",
            list(data),
        )
        self.page.keyboard.press("Control+V")

    def send(self, words=None):
        if words is not None:
            self.box.fill(words)
        self.button("Send").click()

    def ask(self, words=None):
        count = self.turns.count()
        self.send(words)
        self.wait_for_answers(count + 1)

    def wait_for_answers(self, count):
        expect(self.page.locator(".turn[aria-busy=false]")).to_have_count(count)

    def copy(self, label, within=None):
        button = (within or self.turns.last).get_by_role("button", name=label)
        button.click()
        expect(button).to_contain_text("Copied")
        return self.page.evaluate("navigator.clipboard.readText()")

    def draft(self):
        """Its texts and the names of its files, in order."""
        parts = self.page.locator("#draft textarea, #draft figcaption span")
        return parts.evaluate_all("parts => parts.map((part) => part.value ?? part.textContent)")

    def fields(self):
        """The value and the score of each field, by its JSON pointer."""
        rows = self.turns.last.locator(".field").evaluate_all(
            "rows => rows.map((row) => [row.title, ...[...row.children].map((cell) => cell.textContent)])"
        )
        return {pointer: tuple(cells) for pointer, _, *cells in rows}

    def evaluate_in(self, module, function, argument=None):
        """Calls a JavaScript function with the module's exports and the argument."""
        script = f"async (x) => ({function})(await import({json.dumps(f'{self.url}playground/{module}')}), x)"
        return self.page.evaluate(script, argument)
