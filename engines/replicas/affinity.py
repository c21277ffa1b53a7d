"""What makes requests want the same replica."""

import hashlib

from sightserve.engines.contract import Request
from sightserve.engines.prompt import Prompt

RECENT_TEXTS = 16  # how far back in a conversation its last request is looked for
RAW_OPENING = 1024  # characters or tokens


def keys_of(request: Request) -> list[bytes]:
    """First its own key, then any that earlier turns of its conversation would have had."""
    digest, keys = hashlib.sha256(request.cache_scope.encode()), []
    for piece in _pieces(request):
        digest.update(piece.encode(errors="replace"))
        keys.append(digest.digest())
    return keys[::-1]


def _pieces(request: Request) -> list[str]:
    prompt = request.prompt
    if request.cache_key:
        return [f"key {request.cache_key}"]
    if not isinstance(prompt, Prompt):
        return [f"raw {prompt[:RAW_OPENING]}"]
    if prompt.blobs:
        return [f"image {next(iter(prompt.blobs))}"]
    # A follow-up finds the request that it extends. Those that only share a system prompt find nothing.
    ends = [end for _, end in prompt.typed_ranges[-RECENT_TEXTS:]] or [len(prompt.text)]
    return [prompt.text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
