"""An answer's bytes to text that is safe to send: whole characters, and no part of a stop string."""

import codecs


class Detokeniser:
    def __init__(
        self, stops: tuple[str, ...] = (), keep_stop: bool = False, drop_space: bool = False
    ) -> None:
        self.has_stopped = False
        self._stops = stops
        self._keep_stop = keep_stop
        self._drop_space = drop_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes) -> str:
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        text = self._held + self._decoder.decode(data)
        if not self._stops:
            return text
        # The stop that ends first wins, so that the result does not depend on how tokens split the text.
        hits = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if hits:
            end, start = min(hits)
            self.has_stopped = True
            return text[: end if self._keep_stop else start]
        safe = next((i for i in range(len(text)) if self._may_begin_stop(text[i:])), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.has_stopped else self._held + self._decoder.decode(b"", final=True)

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)
