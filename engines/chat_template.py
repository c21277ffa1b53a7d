"""A model's chat template. It sees only stand-ins; what users typed is put in after rendering."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sightserve.engines.contract import ChatFormat, Start
from sightserve.engines.errors import StartupError, TemplateRefusal
from sightserve.engines.prompt import BREAK, Media, Prompt, Text
from sightserve.engines.stand_ins import STAND_IN, StandIns, to_json

LEFT_OUT = "it would leave a part of them out"


class Definition(NamedTuple):
    """Of a tool."""

    name: str
    description: str
    parameters: Any


class MadeCall(NamedTuple):
    name: str
    arguments: Any


Parts = list[str | Media | MadeCall]
Turn = tuple[str, Parts]  # with its role


class ChatTemplate:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._replaced = re.compile("|".join([STAND_IN, *map(re.escape, chat_format.markers.values())]))
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.globals |= {
            "raise_exception": _complain,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        sandbox.filters["tojson"] = to_json
        try:
            self._template = sandbox.from_string(self._format.template, dict(self._format.variables))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The model's chat template cannot be read: {error}") from error

    def write(
        self,
        messages: list[Turn],
        starts_at: Start = "turn",
        tools: Sequence[Definition] = (),
        **variables: bool,
    ) -> Prompt:
        """To be continued, the last message must hold something other than space."""
        syntax = self._format.tool_syntax
        stand_ins = StandIns(syntax.words if syntax else ())
        parts = [part for _, own in messages for part in own]
        has_tools = bool(tools) or any(isinstance(part, MadeCall) for part in parts)
        context: dict[str, Any] = {
            "messages": [self._message(turn, stand_ins, has_tools) for turn in messages],
            "add_generation_prompt": starts_at == "turn",
        }
        if tools:
            context["tools"] = [_function(stand_ins.for_data(t._asdict(), is_owed=False)) for t in tools]
        try:
            rendered = self._template.render(context | variables)
        except Exception as error:  # it is a stranger's program, and may fail in any way
            raise TemplateRefusal(str(error)) from error

        *pieces, ending = self._put_in(rendered, stand_ins, [p for p in parts if isinstance(p, Media)])
        if starts_at == "message":
            ending = Text(_trailing_space(messages[-1][1]))
        return Prompt.join([*pieces, ending])

    def _message(self, turn: Turn, stand_ins: StandIns, has_tools: bool) -> dict[str, Any]:
        role, parts = turn
        content = [part for part in parts if not isinstance(part, MadeCall)]
        # Where templates write tools, even those that take parts often expect a string.
        wants_string = has_tools or (role == "system" and not self._format.takes_system_parts)
        as_parts = self._format.takes_parts and not (
            wants_string and all(isinstance(p, str) for p in content)
        )
        masked = [self._part(part, stand_ins, as_parts) for part in content or [""]]
        message = {"role": role, "content": masked if as_parts else "".join(masked)}
        if calls := [part for part in parts if isinstance(part, MadeCall)]:
            message["tool_calls"] = [
                _function({"name": stand_ins.for_data(name), "arguments": stand_ins.for_data(arguments)})
                for name, arguments in calls
            ]
        return message

    def _part(self, part: str | Media, stand_ins: StandIns, as_parts: bool) -> Any:
        if isinstance(part, str):
            edge = BREAK * self._format.keeps_parts_apart
            text = edge + stand_ins.for_text(part) + edge
            return {"type": "text", "text": text} if as_parts else text
        if not as_parts:
            return self._format.markers[part.modality] + self._format.after_image
        kind = part.modality.lower()
        return {"type": kind, kind: ""}  # some templates look for the key

    def _put_in(self, rendered: str, stand_ins: StandIns, media: list[Media]) -> list[Text | Media]:
        """The last piece is what the template wrote after all of them."""
        found = list(self._replaced.finditer(rendered))
        markers = sorted(match[0] for match in found if not match["number"])
        if markers != sorted(self._format.markers[blob.modality] for blob in media):
            raise TemplateRefusal(LEFT_OUT)
        # A template may move one kind of media ahead of another.
        queues = {
            marker: iter([blob for blob in media if blob.modality == modality])
            for modality, marker in self._format.markers.items()
        }
        pieces: list[Text | Media] = []
        position = 0
        for match in found:
            pieces.append(Text(rendered[position : match.start()]))
            pieces.append(
                Text(stand_ins.take(match), typed=True) if match["number"] else next(queues[match[0]])
            )
            position = match.end()
        if stand_ins.unwritten:
            raise TemplateRefusal(LEFT_OUT)
        return [*pieces, Text(rendered[position:])]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _function(fields: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": fields}


def _trailing_space(parts: Parts) -> str:
    text = "".join(part if isinstance(part, str) else "." for part in parts)
    return text[len(text.rstrip()) :]


def _complain(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
