"""A model's chat template. It sees only stand-ins; what users typed is put in after rendering."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sightserve.engines.contract import ChatFormat, Start
from sightserve.engines.errors import RequestError, StartupError
from sightserve.engines.prompt import Media, Modality, Prompt, Text

Parts = list[str | Media]
Turn = tuple[str, Parts]  # with its role


class ChatTemplate:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._mark = secrets.token_hex(8)
        markers = map(re.escape, chat_format.markers.values())
        self._stand_ins = re.compile("|".join([f"{self._mark}:([0-9]+):", *markers]))
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        sandbox.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        sandbox.filters["tojson"] = lambda value, **options: json.dumps(
            value, **{"ensure_ascii": False} | options
        )
        try:
            self._template = sandbox.from_string(self._format.template, dict(self._format.variables))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The model's chat template cannot be read: {error}") from error

    def write(self, messages: list[Turn], starts_at: Start = "turn", **variables: bool) -> Prompt:
        """To be continued, the last message must hold something other than space."""
        texts: list[str] = []
        media: list[Media] = []
        masked = [{"role": role, "content": self._mask(parts, texts, media)} for role, parts in messages]
        try:
            rendered = self._template.render(
                messages=masked, add_generation_prompt=starts_at == "turn", **variables
            )
        except jinja2.TemplateError as error:
            _refuse(str(error))

        found = list(self._stand_ins.finditer(rendered))
        markers = sorted(match[0] for match in found if not match[1])
        has_all_media = markers == sorted(self._format.markers[blob.modality] for blob in media)
        if len({match[1] for match in found if match[1]}) != len(texts) or not has_all_media:
            _refuse("it would leave a part of them out")
        pieces: list[Text | Media] = []
        position = 0
        # A template may move one kind of media ahead of another.
        queues = {
            marker: iter([blob for blob in media if blob.modality == modality])
            for modality, marker in self._format.markers.items()
        }
        for match in found:
            pieces.append(Text(rendered[position : match.start()]))
            pieces.append(Text(texts[int(match[1])], typed=True) if match[1] else next(queues[match[0]]))
            position = match.end()
        ending = _trailing_space(messages[-1][1]) if starts_at == "message" else rendered[position:]
        return Prompt.join([*pieces, Text(ending)])

    def _mask(self, given: Parts, texts: list[str], media: list[Media]) -> str | list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        for part in given or [""]:
            if not isinstance(part, str):
                media.append(part)
                kind = part.modality.lower()
                parts.append({"type": kind, kind: ""})  # some templates look for the key
                continue
            # The space around the text stays in sight, since templates may trim it.
            if core := part.strip():
                part = part.replace(core, f"{self._mark}:{len(texts)}:", 1)
                texts.append(core)
            parts.append({"type": "text", "text": part})
        if self._format.takes_parts:
            return parts
        return "".join(
            part["text"]
            if "text" in part
            else self._format.markers[Modality(part["type"].upper())] + self._format.after_image
            for part in parts
        )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes nothing."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _trailing_space(parts: Parts) -> str:
    text = "".join(part if isinstance(part, str) else "." for part in parts)
    return text[len(text.rstrip()) :]


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"The model's chat template cannot take these messages: {reason}.", "messages")
