"""Messages to a prompt."""

from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.contract import ModelInfo
from sightserve.engines.prompt import Media, Prompt
from sightserve.server.media import resolve
from sightserve.server.messages import MediaPart, Message


class PromptWriter:
    def __init__(self, info: ModelInfo) -> None:
        self._template = ChatTemplate(info.chat_format)
        self._modalities = info.modalities

    def write(self, messages: list[Message]) -> Prompt:
        return self._template.write([(m.role, [self._resolved(part) for part in m.parts]) for m in messages])

    def _resolved(self, part: str | MediaPart) -> str | Media:
        return part if isinstance(part, str) else resolve(part, self._modalities)
