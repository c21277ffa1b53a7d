"""Fields that we do not act on: ignored if they cannot change the answer, and refused if they can."""

import logging
import re
from typing import Any

from sightserve.engines.errors import RequestError

IGNORED = frozenset(
    "access_programs background_options guided_decoding_backend max_tool_calls metadata prediction "
    "prompt_cache_options prompt_cache_retention reasoning reasoning_effort "
    "safety_identifier service_tier storage_routing store user verbosity".split()
)
# Each may be absent, empty, false or zero. Some are read by one API, and refused by the others.
REFUSED = frozenset(
    "allowed_token_ids audio background bad_words chat_template chat_template_kwargs context_management "
    "continue_final_message conversation custom_logit_processor dry_multiplier echo function_call functions "
    "image input instructions logits_processors logprobs lora lora_path messages mirostat "
    "mm_processor_kwargs moderation previous_response_id prompt prompt_embeds prompt_logprobs suffix system "
    "text tools top_logprobs truncate_prompt_tokens use_beam_search xtc_probability".split()
)
# Each may be absent or have one of these values, which ask for nothing.
REFUSED_UNLESS: dict[str, list[Any]] = {
    "best_of": [0, 1],
    "modalities": [["text"]],
    "tool_choice": ["none", "auto"],
    "truncation": ["disabled"],
    "typical_p": [1],
    "web_search_options": [],
}
_NO_STATE = "This server stores no responses: send the whole conversation in 'input'."
_INSTEAD = {
    "conversation": _NO_STATE,
    "function_call": "Use 'tool_choice'.",
    "functions": "Use 'tools'.",
    "media_io_kwargs": "A video's 'num_frames', beside its 'url', sets its number of frames.",
    "mm_processor_kwargs": "A picture's 'detail' sets its number of crops.",
    "previous_response_id": _NO_STATE,
    "system": "Give it as a message with that role.",
}
_LOOKS_LIKE_A_CONSTRAINT = re.compile("guided|grammar|schema|regex|structur|constrain|format", re.IGNORECASE)

MOST_LOGGED = 256
_logged: set[str] = set()

log = logging.getLogger(__name__)


def check_other_fields(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in IGNORED:
            continue
        if name in REFUSED_UNLESS:
            is_refused = value not in REFUSED_UNLESS[name]
        elif name == "media_io_kwargs":
            is_refused = isinstance(value, dict) and bool(value.get("video"))
        elif name in REFUSED or _LOOKS_LIKE_A_CONSTRAINT.search(name[:256]):
            is_refused = bool(value)
        else:
            _log_unknown(name)
            continue
        if is_refused:
            advice = _INSTEAD.get(name, "Ignoring it could change the answer.")
            raise RequestError(
                f"'{name[:64]}' is not supported here. {advice}", name[:64], "unsupported_parameter"
            )


def _log_unknown(name: str) -> None:
    """Only what looks like a field's name, and not a prompt or a key in the wrong place."""
    if name not in _logged and len(_logged) < MOST_LOGGED and re.fullmatch("[a-z_]{1,32}", name):
        _logged.add(name)
        log.info("Ignoring the unknown request field %r", name)
