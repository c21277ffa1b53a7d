"""Fields that we do not act on: ignored if they cannot change the answer, and refused if they can."""

import functools
import logging
import re
from typing import Any

from sightserve.engines.errors import RequestError

IGNORED = frozenset(
    "guided_decoding_backend metadata parallel_tool_calls prediction priority prompt_cache_key "
    "prompt_cache_options prompt_cache_retention reasoning_effort safety_identifier service_tier "
    "store user verbosity".split()
)
# Each may be absent, empty, false or zero.
REFUSED = frozenset(
    "allowed_token_ids audio bad_words best_of chat_template chat_template_kwargs "
    "continue_final_message echo function_call functions mirostat mm_processor_kwargs moderation "
    "prompt_embeds prompt_logprobs tools truncate_prompt_tokens use_beam_search".split()
)
# Each may be absent or have one of these values, which ask for nothing.
REFUSED_UNLESS: dict[str, list[Any]] = {
    "add_generation_prompt": [True],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "web_search_options": [],
}
_LOOKS_LIKE_A_CONSTRAINT = re.compile("guided|grammar|schema|regex|structur|constrain|format", re.IGNORECASE)

log = logging.getLogger(__name__)


def check_other_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in IGNORED:
            continue
        if name in REFUSED_UNLESS:
            is_refused = value not in REFUSED_UNLESS[name]
        elif name in REFUSED or _LOOKS_LIKE_A_CONSTRAINT.search(name):
            is_refused = bool(value)
        else:
            _log_unknown(name[:64])
            continue
        if is_refused:
            raise RequestError(_refusal(name), name, "unsupported_parameter")


def _refusal(name: str) -> str:
    if name in ("functions", "function_call"):
        return f"'{name}' gave way to 'tools'. Neither is supported here; use 'response_format'."
    if name in ("tools", "tool_choice"):
        return "Tool calls are not supported. For JSON that fits a schema, use 'response_format'."
    return f"'{name}' is not supported, and ignoring it could change the answer."


@functools.lru_cache(maxsize=256)
def _log_unknown(name: str) -> None:
    log.info("Ignoring the unknown request field %r", name)
