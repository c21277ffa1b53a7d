"""Mixed requests, no two with the same picture or schema, and a client that judges each reply."""

import json
import random
from typing import NamedTuple

from local import data_url, file_bytes, image, text
from PIL import Image, ImageDraw, ImageFont
from receipts import WARES

CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
KINDS = ["picture", "picture", "pdf", "response", "tool", "completion", "completion", "chat", "chat"]


class Order(NamedTuple):
    path: str
    body: dict
    mark: str | None = None  # that each answer must hold, and that no other request knows


class Reply(NamedTuple):
    status: int
    request_id: str
    reply_id: str | None = None
    texts: dict | None = None  # by choice
    num_finished: int = 0
    error: dict | None = None
    retry_after: str | None = None


def valid(rng: random.Random) -> Order:
    mark, kind = f"{rng.getrandbits(32):08x}", rng.choice(KINDS)
    key = f"{rng.choice(WARES)} {rng.randrange(10**6)}"
    fields = {key: {"type": "integer", "minimum": 0, "maximum": rng.randint(9, 9999)}, "id": {"const": mark}}
    schema = {"type": "object", "properties": fields, "required": [*fields], "additionalProperties": False}
    question = (
        f"Order {rng.randrange(10**6)}: {', '.join(rng.choices(WARES, k=rng.randint(1, 30)))}. How many?"
    )
    common = {"stream": rng.random() < 0.5, "seed": rng.randrange(10**6), "max_tokens": 60}
    parts, extra = [text(question)], {"guided_json": schema}
    match kind:
        case "picture":
            parts.insert(0, image(file_bytes(_label(rng), rng.choice(["JPEG", "PNG", "WEBP"])), "low"))
        case "pdf":
            url = data_url("application/pdf", file_bytes(_label(rng), "PDF"))
            parts.insert(0, {"type": "file", "file": {"file_data": url, "detail": "low"}})
        case "response":
            url = data_url("image/png", file_bytes(_label(rng)))
            content = [{"type": "input_image", "image_url": url, "detail": "low"}]
            return Order(
                RESPONSES, {"input": [{"role": "user", "content": content}], **extra, **common}, mark
            )
        case "tool":
            tool = {"type": "function", "function": {"name": "count"}}
            tools = [tool | {"function": {"name": "count", "parameters": schema}}]
            extra = {"tools": tools, "tool_choice": tool}
        case "completion":
            body = {"prompt": question, "n": rng.randint(1, 3), "guided_regex": f" [a-z]{{1,12}} {mark}"}
            return Order(COMPLETIONS, body | common, mark)
        case "chat":
            mark, extra = None, {"max_tokens": rng.randint(1, 40)}
    return Order(CHAT, {"messages": [{"role": "user", "content": parts}], **common, **extra}, mark)


def invalid(rng: random.Random) -> Order:
    def saying(*parts):
        return {"messages": [{"role": "user", "content": list(parts)}]}

    picture = file_bytes(_label(rng))
    faults = [
        saying(image(picture[: rng.randrange(20, len(picture) // 2)])),
        saying(image(rng.randbytes(999))),
        saying(image(b"%PDF-1.7\n" + rng.randbytes(999))),
        saying(*[image(picture)] * 20),
        saying({"type": "image_url", "image_url": "file:///picture.png"}),
        saying(text("word " * rng.randint(9000, 90_000))),
        {"guided_json": {"type": "array", "uniqueItems": True, "maxItems": rng.randint(2, 999)}},
        {"guided_regex": f"({rng.random()}"},
        {"n": 10**6},
        {"logit_bias": {"999999": 1}},
        {"model": "another"},
    ]
    return Order(CHAT, saying(text("Hi")) | {"stream": rng.random() < 0.5} | rng.choice(faults))


def _label(rng):
    picture = Image.new("RGB", (rng.randint(200, 900), rng.randint(200, 900)), tuple(rng.randbytes(3)))
    words = f"{rng.choice(WARES)}\n{rng.randrange(10**6)}"
    ImageDraw.Draw(picture).text((20, 20), words, "white", ImageFont.load_default(50))
    return picture


async def send(http, order: Order) -> Reply:
    async with http.stream("POST", order.path, json=order.body) as response:
        if response.headers["content-type"].startswith("text/event-stream"):
            chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line[:7] == "data: {"]
        else:
            chunks = [json.loads(await response.aread())]
    texts, reply_id, num_finished, error = {}, None, 0, None
    for chunk in chunks:
        whole = chunk.get("response", chunk)
        reply_id, error = whole.get("id", reply_id), whole.get("error") or error
        if whole.get("status") in ("completed", "incomplete"):
            texts[0], num_finished = whole["output"][0]["content"][0]["text"], 1
        for choice in chunk.get("choices", []):
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            pieces = [call["function"]["arguments"] for call in message.get("tool_calls", [])]
            texts[choice["index"]] = "".join(
                [texts.get(choice["index"], ""), message.get("content") or "", *pieces]
            )
            num_finished += bool(choice["finish_reason"])
    request_id, retry_after = response.headers["x-request-id"], response.headers.get("retry-after")
    return Reply(response.status_code, request_id, reply_id, texts, num_finished, error, retry_after)


def is_whole_and_own(order: Order, reply: Reply) -> bool:
    return (
        (reply.status, reply.error, reply.num_finished) == (200, None, order.body.get("n", 1))
        and reply.reply_id.endswith(reply.request_id)
        and all((order.mark or "") in answer for answer in reply.texts.values())
    )


async def count_changed(http, answered: list[tuple[Order, Reply]]) -> int:
    """Asks again, one at a time and past the caches. In int8 an answer must not depend on either."""
    changed = 0
    for order, reply in answered:
        again = await send(http, order._replace(body=order.body | {"cache_prompt": False}))
        changed += again.texts != reply.texts
    return changed


def open_counts(server) -> float:
    metrics = server.metrics()
    names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc", "held_request_bytes")
    return sum(metrics[name] for name in names)
