"""Time any OpenAI-compatible server at reading unseen receipts into JSON, one at a time.

python benchmarks/extract.py http://127.0.0.1:8000/v1 [--count 10] [--seed 1] [--detail auto]

Use a new seed for each run against a running server, or its caches will answer.
"""

import argparse
import base64
import json
import statistics
import time
from pathlib import Path

from openai import OpenAI
from receipts import receipt_file

SCHEMA = json.loads((Path(__file__).parents[1] / "docs/examples/receipt.schema.json").read_text())
QUESTION = "Give the store, date and total of this receipt as JSON."


def read_receipt(client, model, seed, detail):
    """Seconds taken, prompt tokens, and fields read right."""
    data, truth = receipt_file(seed)
    picture = {"url": f"data:image/jpeg;base64,{base64.b64encode(data).decode()}", "detail": detail}
    parts = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": QUESTION}]
    started = time.perf_counter()
    reply = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": parts}],
        response_format={"type": "json_schema", "json_schema": {"name": "receipt", "schema": SCHEMA}},
        temperature=0,
        max_tokens=120,
    )
    seconds, (choice,) = time.perf_counter() - started, reply.choices
    found = json.loads(choice.message.content) if choice.finish_reason == "stop" else {}
    return seconds, reply.usage.prompt_tokens, sum(found.get(key) == value for key, value in truth.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--count", type=int, default=10)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--detail", default="auto")
    arguments = parser.parse_args()

    client = OpenAI(base_url=arguments.url, api_key="unused")
    model, first = client.models.list().data[0].id, 1000 * arguments.seed
    _warm_up, *runs = (
        read_receipt(client, model, first + n, arguments.detail) for n in range(arguments.count + 1)
    )
    seconds, tokens, right = zip(*runs, strict=True)
    print(
        f"{statistics.median(seconds):.2f} s a receipt (median), {tokens[0]} prompt tokens, "
        f"{sum(right)} of {len(SCHEMA['required']) * len(runs)} fields right"
    )


if __name__ == "__main__":
    main()
