"""A chat request to an engine's request."""

import secrets

from sightserve.engines.contract import Request, Sampling, Stopping
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality
from sightserve.server.chat import wire
from sightserve.server.chat.constraints import constraint_of
from sightserve.server.chat.unsupported import check_other_fields
from sightserve.server.messages import MediaPart, Message
from sightserve.server.prompting import PromptWriter


def translate(body: wire.ChatRequest, request_id: str, writer: PromptWriter) -> Request:
    check_other_fields(body.model_extra or {})
    if body.top_logprobs and not body.logprobs:
        raise RequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    return Request(
        id=request_id,
        sampling=_sampling(body),
        stopping=_stopping(body),
        constraint=constraint_of(body),
        prompt=writer.write([_message(message, f"messages[{i}]") for i, message in enumerate(body.messages)]),
        num_choices=body.n,
        top_logprobs=body.top_logprobs if body.logprobs else None,
        spell_special_tokens=not body.skip_special_tokens,
        cache_scope=body.cache_salt if body.cache_prompt else secrets.token_hex(16),
    )


def _sampling(body: wire.ChatRequest) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=max(body.top_k, 0),
        min_p=body.min_p,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        repetition_penalty=body.repetition_penalty or body.repeat_penalty,
        logit_bias=body.logit_bias,
        seed=body.seed,
    )


def _stopping(body: wire.ChatRequest) -> Stopping:
    max_tokens = (
        body.max_completion_tokens or body.max_tokens or (None if body.n_predict < 0 else body.n_predict)
    )
    if max_tokens == 0:
        raise RequestError("'n_predict' must be at least 1, or -1 for no limit.", "n_predict")
    if max_tokens and body.min_tokens > max_tokens:
        raise RequestError(f"'min_tokens' is above the limit of {max_tokens} tokens.", "min_tokens")
    return Stopping(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        strings=tuple(filter(None, body.stop)),
        keep_string=body.include_stop_str_in_output,
        token_ids=frozenset(body.stop_token_ids),
        ignore_eos=body.ignore_eos,
    )


def _message(message: wire.ChatMessage, param: str) -> Message:
    role = "system" if message.role == "developer" else message.role
    if role == "tool" or role == "function" or message.tool_calls or message.function_call:
        raise RequestError("Tool calls and tool results are not supported.", param)
    if message.audio:
        raise RequestError("Audio replies are not supported.", f"{param}.audio")
    if message.content is None and role != "assistant":
        raise RequestError(f"A {message.role} message needs content.", f"{param}.content")
    parts = [_part(part, f"{param}.content[{i}]") for i, part in enumerate(message.content or [])]
    return Message(role, [*parts, message.refusal] if message.refusal else parts)


def _part(part: wire.Part, param: str) -> str | MediaPart:
    match part:
        case wire.TextPart():
            return part.text
        case wire.RefusalPart():
            return part.refusal
        case wire.ImagePart():
            return MediaPart(Modality.IMAGE_URL, part.image_url.url, param, part.image_url.detail)
        case wire.VideoPart():
            return MediaPart(Modality.VIDEO_URL, part.video_url.url, param)
        case wire.AudioUrlPart():
            return MediaPart(Modality.AUDIO_URL, part.audio_url.url, param)
        case wire.AudioPart():
            return MediaPart(Modality.AUDIO, part.input_audio.data, param)
