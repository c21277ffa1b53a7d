"""Batches through the SDK."""

import json

from serving import wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


def line(custom_id, url=COMPLETIONS, **body):
    body = (
        body
        if url != COMPLETIONS
        else {"prompt": f"Say {custom_id}", "max_tokens": 2, "temperature": 0} | body
    )
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def jsonl(lines):
    return b"".join(
        (entry if isinstance(entry, bytes) else json.dumps(entry).encode()) + b"\n" for entry in lines
    )


def submit(server, lines, endpoint=COMPLETIONS, **options):
    data = lines if isinstance(lines, bytes) else jsonl(lines)
    file = server.client.files.create(file=("requests.jsonl", data), purpose="batch")
    options = {"completion_window": "24h"} | options
    return server.client.batches.create(input_file_id=file.id, endpoint=endpoint, **options)


def once(server, batch, condition):
    return wait_until(lambda: condition(now := server.client.batches.retrieve(batch.id)) and now)


def ended(server, batch):
    """The batch, its answers and its failures."""
    batch = once(server, batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled"))
    texts = [
        server.client.files.content(name).text if name else ""
        for name in (batch.output_file_id, batch.error_file_id)
    ]
    answers, failures = ([json.loads(row) for row in text.splitlines()] for text in texts)
    counts = {"total": len(answers + failures), "completed": len(answers), "failed": len(failures)}
    assert batch.request_counts.model_dump() == counts
    return batch, answers, failures


def ids(rows):
    return [row["custom_id"] for row in rows]
