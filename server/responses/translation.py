"""A request for a response, to a brief."""

from dataclasses import replace

from sightserve.engines.prompt import Modality
from sightserve.server.chat.translation import file_part
from sightserve.server.generation.constraints import constraint_of, schema_in
from sightserve.server.generation.jobs import Brief
from sightserve.server.generation.messages import Conversation, MediaPart, Message, named_part
from sightserve.server.generation.requests import blank_request
from sightserve.server.responses import wire
from sightserve.server.tools.toolbox import Call, Function, Selection, toolbox_of


def translate(body: wire.ResponseRequest) -> Brief:
    form = body.text.format
    constraint = constraint_of(body, ("text.format", "json", schema_in(form.type, form, "text.format")))
    wants_logprobs = body.top_logprobs or wire.LOGPROBS in body.include
    blank = blank_request(body, constraint, body.top_logprobs if wants_logprobs else None)
    functions: dict[str, Function] = {f"tools[{i}]": tool for i, tool in enumerate(body.tools)}
    toolbox = toolbox_of(functions, _selection(body), body.parallel_tool_calls)
    return Brief(Conversation(_messages(body), toolbox), blank)


def _selection(body: wire.ResponseRequest) -> Selection:
    match body.tool_choice:
        case wire.FlatNamedTool(name=name):
            return Selection("required", [name], is_single=True)
        case wire.FlatAllowedTools(mode=mode, tools=tools):
            return Selection(mode, [tool.name for tool in tools])
        case mode:
            return Selection(mode)


def _messages(body: wire.ResponseRequest) -> list[Message]:
    messages = [Message("system", [body.instructions])] if body.instructions else []
    for index, item in enumerate(body.input):
        match item:
            case wire.InputMessage():
                role = "system" if item.role == "developer" else item.role
                messages.append(Message(role, _parts(item.content, f"input[{index}].content")))
            case wire.InputResult():
                messages.append(
                    Message("tool", _parts(item.output, f"input[{index}].output"), source=item.call_id)
                )
            case wire.InputCall():
                if not messages or messages[-1].role != "assistant":
                    messages.append(Message("assistant", []))
                messages[-1].calls.append(Call(item.call_id, item.name, item.arguments))
    return messages


def _parts(parts: list[wire.InputPart], param: str) -> list[str | MediaPart]:
    return [_part(part, f"{param}[{index}]") for index, part in enumerate(parts)]


def _part(part: wire.InputPart, param: str) -> str | MediaPart:
    match part:
        case wire.InputText():
            return part.text
        case wire.InputRefusal():
            return part.refusal
        case wire.InputImage():
            fields = {"image_url": part.image_url, "file_id": part.file_id}
            return named_part(param, Modality.IMAGE, fields, part.detail)
        case wire.InputFile():
            return file_part(part, param)
        case wire.InputAudio():
            inline = part.input_audio.data if part.input_audio else None
            fields = {"audio_url": part.audio_url, "file_id": part.file_id, "input_audio": inline}
            rate = part.format.sample_rate if part.format else None
            return replace(named_part(param, Modality.AUDIO, fields), pcm_rate=rate)
