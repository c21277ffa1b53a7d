"""Asks the server about a document, and decides whose fault a failure is.

A failure is the document's only if the same request then succeeds with a blank page in its place. So a dead
server writes no error rows, and a file that breaks the server cannot hold up every run.
"""

import asyncio
import base64
import io
import json
import mimetypes
import time
from collections.abc import AsyncIterator, Container
from typing import Any

import httpx
from PIL import Image

from sightserve.server.extract import exact_json
from sightserve.server.extract.problems import DocumentError, RunError, tell
from sightserve.server.extract.schema import Schema
from sightserve.server.settings import ExtractSettings

NO_REPLY = 0  # in place of a status
BUSY = frozenset([429, 503])
PASSING = frozenset([NO_REPLY, 408, 429, *range(500, 600)])
ATTEMPTS = 3
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0
LONGEST_MESSAGE = 500


class _Failure(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message.strip()[:LONGEST_MESSAGE].rstrip(".") + ".")
        self.status = status


class Reader:
    def __init__(self, http: httpx.AsyncClient, schema: Schema, settings: ExtractSettings) -> None:
        self._http, self._schema, self._settings = http, schema, settings
        self._server = f"The server at {http.base_url.copy_with(userinfo=b'')}".rstrip("/")
        self._is_waiting = False
        Image.new("RGB", (64, 64), "white").save(blank := io.BytesIO(), "PNG")
        self._trial = self._request("blank.png", blank.getvalue(), "low", max_tokens=1)

    async def check(self, awaited: Container[int] = PASSING - {NO_REPLY}) -> None:
        """By default a server that is not there is not waited for, since the URL may be wrong."""
        try:
            await self._ask(self._trial, awaited)
        except _Failure as failure:
            raise RunError(self._complaint(failure)) from failure

    async def read(self, name: str, content: bytes) -> tuple[Any, float | None]:
        """The answer, and the lowest confidence in it."""
        request = self._request(name, content, self._settings.detail, self._settings.max_tokens)
        attempts = 0
        while True:
            try:
                answer, confidence = _answer_in(await self._ask(request, BUSY))
                return self._schema.as_promised(answer), confidence
            except _Failure as failure:
                await self.check(PASSING)
                if (attempts := attempts + 1) == ATTEMPTS or failure.status not in PASSING:
                    lead = "The connection broke: " if failure.status == NO_REPLY else ""
                    raise DocumentError(f"{lead}{failure}") from failure
                await asyncio.sleep(FIRST_PAUSE * attempts)

    def _request(self, name: str, content: bytes, detail: str, max_tokens: int | None) -> bytes:
        kind = mimetypes.guess_type(name)[0] or "application/octet-stream"
        url = f"data:{kind};base64,{base64.b64encode(content).decode()}"
        parts = [
            {"type": "file", "file": {"file_data": url, "filename": name, "detail": detail}},
            {"type": "text", "text": self._settings.prompt},
        ]
        named_schema = {"name": "document", "schema": self._schema.as_asked()}
        request = {
            "messages": [{"role": "user", "content": parts}],
            "response_format": {"type": "json_schema", "json_schema": named_schema},
            # Or a small model puts the values under keys of its own, and leaves the columns empty.
            "structured_outputs": {"disable_additional_properties": True},
            "field_confidence": True,
            "temperature": 0,
            "max_tokens": max_tokens,
        }
        return json.dumps(request).encode()

    async def _ask(self, request: bytes, awaited: Container[int]) -> dict[str, Any]:
        deadline, pause = None, FIRST_PAUSE
        while True:
            try:
                choice = await self._post(request)
            except _Failure as failure:
                if failure.status not in awaited:
                    raise
                deadline = deadline or time.monotonic() + self._settings.wait
                if time.monotonic() >= deadline:
                    raise RunError(self._complaint(failure)) from failure
                if not self._is_waiting:
                    tell(f"{self._complaint(failure)} Trying again for up to {self._settings.wait} s.")
                self._is_waiting = True
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)
            else:
                self._is_waiting = False
                return choice

    async def _post(self, request: bytes) -> dict[str, Any]:
        # httpx keeps a request in a cycle of references, where plain bytes would pile up between collections.
        async def body() -> AsyncIterator[bytes]:
            yield request

        length = {"Content-Length": str(len(request))}
        try:
            response = await self._http.post("chat/completions", content=body(), headers=length)
        except httpx.RequestError as error:
            raise _Failure(NO_REPLY, str(error) or type(error).__name__) from error
        try:
            reply = response.json()
        except ValueError:
            reply = None
        match reply:
            case {"choices": [{"message": {}} as choice]} if response.is_success:
                return dict(choice)
            case {"error": {"message": str(message)}}:
                raise _Failure(response.status_code, message)
        words = "It is not a chat completion" if response.is_success else response.reason_phrase
        raise _Failure(response.status_code, words or "No reason was given")

    def _complaint(self, failure: _Failure) -> str:
        if failure.status == NO_REPLY:
            return f"{self._server} cannot be reached: {failure}"
        if failure.status == 401:
            return f"{self._server} needs {'another' if self._settings.api_key else 'an'} --api-key."
        return f"{self._server} answered {failure.status}: {failure}"


def _answer_in(choice: dict[str, Any]) -> tuple[Any, float | None]:
    if choice.get("finish_reason") != "stop":
        raise DocumentError(
            "The answer was cut off. Raise --max-tokens, or bound the schema with maxLength and maxItems."
        )
    try:
        data = exact_json.loads(choice["message"].get("content") or "")
    except (ValueError, RecursionError) as error:
        raise DocumentError("The answer is not JSON.") from error
    confidences = (choice.get("field_confidence") or {}).values()
    return data, round(min(confidences), 4) if confidences else None
