"""Turns to a prompt."""

from collections.abc import Sequence

from sightserve.engines.chat_template import ChatTemplate, Definition, Turn
from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Prompt
from sightserve.server.generation.messages import Conversation


class PromptWriter:
    def __init__(self, info: ModelInfo) -> None:
        self.tool_syntax = info.chat_format.tool_syntax
        self._template = ChatTemplate(info.chat_format)

    def write(
        self, turns: list[Turn], conversation: Conversation, note: str = "", tools: Sequence[Definition] = ()
    ) -> Prompt:
        """The note goes last in what the user said, so that a picture before it stays in the prefix cache."""
        if note:
            turns = _with_note(turns, note, len(turns) - (conversation.starts_at == "message"))
        prompt = self._template.write(turns, conversation.starts_at, tools, **conversation.template_variables)
        try:
            prompt.text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("A schema holds half of a surrogate pair, which is not text.") from error
        return prompt


def _with_note(turns: list[Turn], note: str, before: int) -> list[Turn]:
    for index in reversed(range(before)):
        if turns[index][0] == "user":
            return [*turns[:index], ("user", [*turns[index][1], f"\n\n{note}"]), *turns[index + 1 :]]
    return [*turns[:before], ("user", [note]), *turns[before:]]
