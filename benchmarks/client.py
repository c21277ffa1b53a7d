"""A chat client that times what it is told."""

import base64
import io
import json
import time
from dataclasses import dataclass, field

import httpx


@dataclass
class Reply:
    text: str = ""
    arrivals: list[float] = field(default_factory=list)  # of each piece of text, in seconds from the request
    seconds: float = 0
    prompt_tokens: int = 0
    tokens: int = 0


class Client:
    def __init__(self, url, model=None, key="unused", detail=None):
        self._http = httpx.Client(base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=900)
        self._model = model or self._http.get("models").raise_for_status().json()["data"][0]["id"]
        self._detail = {"detail": detail} if detail else {}

    def ask(self, *parts, max_tokens, system=None, schema=None, **options):
        """A part is text or a picture's file. With no schema, the answer has exactly `max_tokens` tokens."""
        messages = [self.message(system, role="system")] if system else []
        messages.append(self.message(*parts))
        body = {"model": self._model, "messages": messages, "temperature": 0, "max_tokens": max_tokens}
        if schema:
            body["response_format"] = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": schema},
            }
        body |= {
            "ignore_eos": not schema,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        reply, started = Reply(), time.perf_counter()
        with self._http.stream("POST", "chat/completions", json=body) as response:
            if response.is_error:
                raise RuntimeError(f"HTTP {response.status_code}: {response.read()[:300]!r}")
            for line in response.iter_lines():
                chunk = json.loads(line[5:]) if line.startswith("data: {") else {}
                if "error" in chunk:
                    raise RuntimeError(chunk["error"])
                if usage := chunk.get("usage"):
                    reply.prompt_tokens, reply.tokens = usage["prompt_tokens"], usage["completion_tokens"]
                if text := "".join(
                    choice["delta"].get("content") or "" for choice in chunk.get("choices", [])
                ):
                    reply.text += text
                    reply.arrivals.append(time.perf_counter() - started)
        reply.seconds = time.perf_counter() - started
        return reply

    def choose(self, *parts, **fields):
        """The one choice of a whole, greedy reply."""
        messages = [self.message(*parts)]
        return self.post("chat/completions", messages=messages, **fields)["choices"][0]

    def respond(self, picture, question, **fields):
        parts = [
            {"type": "input_image", "detail": "auto", **self._detail, "image_url": self._url(picture)},
            {"type": "input_text", "text": question},
        ]
        return self.post("responses", input=[{"role": "user", "content": parts}], **fields)

    def post(self, route, **fields):
        body = {"model": self._model, "temperature": 0} | fields
        return self._http.post(route, json=body).raise_for_status().json()

    def message(self, *parts, role="user"):
        return {"role": role, "content": [self._part(part) for part in parts]}

    def _part(self, part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": "image_url", "image_url": {"url": self._url(part), **self._detail}}

    def _url(self, picture):
        kind = "png" if picture.startswith(b"\x89PNG") else "jpeg"
        return f"data:image/{kind};base64,{base64.b64encode(picture).decode()}"


def tool(name, description, parameters):
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def as_file(picture, kind):
    file = io.BytesIO()
    picture.save(file, kind)
    return file.getvalue()
