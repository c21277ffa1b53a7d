"""A model's chat template. It sees only stand-ins; what users typed is put in after rendering."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from sightserve.engines.contract import ChatFormat, Start
from sightserve.engines.errors import RequestError, StartupError
from sightserve.engines.prompt import Media, Prompt, Text

Parts = list[str | Media]
Turn = tuple[str, Parts]  # with its role


class ChatTemplate:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._mark = secrets.token_hex(8)
        self._stand_ins = re.compile(f"{self._mark}:([0-9]+):|{re.escape(self._format.image_marker)}")
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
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
        if len({match[1] for match in found if match[1]}) != len(texts) or sum(
            not m[1] for m in found
        ) != len(media):
            _refuse("it would leave a part of them out")
        pieces: list[Text | Media] = []
        position, images = 0, iter(media)
        for match in found:
            pieces.append(Text(rendered[position : match.start()]))
            pieces.append(Text(texts[int(match[1])], typed=True) if match[1] else next(images))
            position = match.end()
        ending = _trailing_space(messages[-1][1]) if starts_at == "message" else rendered[position:]
        return Prompt.join([*pieces, Text(ending)])

    def _mask(self, given: Parts, texts: list[str], media: list[Media]) -> str | list[dict[str, Any]]:
        parts: list[dict[str, Any]] = []
        for part in given or [""]:
            if not isinstance(part, str):
                media.append(part)
                parts.append({"type": "image"})
                continue
            # The space around the text stays in sight, since templates may trim it.
            if core := part.strip():
                part = part.replace(core, f"{self._mark}:{len(texts)}:", 1)
                texts.append(core)
            parts.append({"type": "text", "text": part})
        if self._format.takes_parts:
            return parts
        return "".join(
            part.get("text", self._format.image_marker + self._format.after_image) for part in parts
        )


def _trailing_space(parts: Parts) -> str:
    text = "".join(part if isinstance(part, str) else "." for part in parts)
    return text[len(text.rstrip()) :]


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"The model's chat template cannot take these messages: {reason}.", "messages")
