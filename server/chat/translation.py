"""A chat request to a brief."""

from collections.abc import Sequence
from dataclasses import replace

from sightserve.engines.contract import Start
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality
from sightserve.server.chat import wire
from sightserve.server.generation.constraints import constraint_of
from sightserve.server.generation.jobs import Brief
from sightserve.server.generation.messages import Conversation, MediaPart, Message, named_part, video_parts
from sightserve.server.generation.requests import blank_request
from sightserve.server.tools.toolbox import Call, Selection, toolbox_of


def translate(body: wire.ChatRequest) -> Brief:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("'top_logprobs' needs 'logprobs' to be true.", "top_logprobs")
    blank = blank_request(body, constraint_of(body), body.top_logprobs if body.logprobs else None)
    messages = [_message(message, f"messages[{i}]") for i, message in enumerate(body.messages)]
    functions = {f"tools[{i}].function": tool.function for i, tool in enumerate(body.tools)}
    toolbox = toolbox_of(functions, _selection(body), body.parallel_tool_calls)
    if toolbox and (body.continue_final_message or body.add_generation_prompt is False):
        raise RequestError("A call needs a turn of its own. Set 'tool_choice' to 'none'.", "tool_choice")
    starts_at = _start(body, messages[-1])
    if body.continue_final_message and starts_at == "turn":
        messages.pop()
    variables = body.chat_template_kwargs.model_dump(exclude_none=True)
    return Brief(Conversation(messages, toolbox, starts_at, variables), blank)


def _start(body: wire.ChatRequest, last: Message) -> Start:
    if not body.continue_final_message:
        return "text" if body.add_generation_prompt is False else "turn"
    if body.add_generation_prompt:
        message = "'continue_final_message' and 'add_generation_prompt' cannot both be true."
        raise RequestError(message, "add_generation_prompt")
    if last.calls or any(not isinstance(part, str) or part.strip() for part in last.parts):
        return "message"
    if last.role != "assistant" or len(body.messages) == 1:
        raise RequestError("The final message has nothing to continue.", "continue_final_message")
    return "turn"  # an assistant's empty message is a turn just opened


def _selection(body: wire.ChatRequest) -> Selection:
    match body.tool_choice:
        case wire.NamedTool(function=function):
            return Selection("required", [function.name], is_single=True)
        case wire.AllowedTools(allowed_tools=allowed):
            return Selection(allowed.mode, [tool.function.name for tool in allowed.tools])
        case mode:
            return Selection(mode)


def _message(message: wire.ChatMessage, param: str) -> Message:
    if message.audio:
        raise RequestError("Audio replies are not supported.", f"{param}.audio")
    calls = [Call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
    calls += [Call("", old.name, old.arguments)] if (old := message.function_call) else []
    if message.role != "assistant":
        if calls:
            raise RequestError("Only an assistant calls tools.", f"{param}.tool_calls")
        if message.content is None:
            raise RequestError(f"A {message.role} message needs content.", f"{param}.content")
    parts: list[str | MediaPart] = []
    for index, part in enumerate(message.content or []):
        parts += _parts(part, f"{param}.content[{index}]")
    parts += [message.refusal] if message.refusal else []
    match message.role:
        case "tool" | "function":
            return Message("tool", parts, source=message.tool_call_id or message.name)
        case "developer":
            return Message("system", parts)
        case role:
            return Message(role, parts, calls)


def _parts(part: wire.Part, param: str) -> Sequence[str | MediaPart]:
    match part:
        case wire.TextPart():
            return [part.text]
        case wire.RefusalPart():
            return [part.refusal]
        case wire.ImagePart():
            return [MediaPart(Modality.IMAGE_URL, part.image_url.url, param, part.image_url.detail)]
        case wire.FilePart(file=file):
            return [file_part(file, param)]
        case wire.VideoPart(video_url=video):
            return video_parts(video.url, param, video.detail, video.num_frames)
        case wire.AudioUrlPart():
            return [MediaPart(Modality.AUDIO_URL, part.audio_url.url, param)]
        case wire.AudioPart():
            return [MediaPart(Modality.AUDIO, part.input_audio.data, param)]


def file_part(file: wire.FileSource, param: str) -> MediaPart:
    fields = {"file_data": file.file_data, "file_id": file.file_id, "file_url": file.file_url}
    return replace(named_part(param, None, fields, file.detail), num_frames=file.num_frames)
