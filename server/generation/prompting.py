"""Turns to a prompt."""

from collections.abc import Sequence
from itertools import takewhile

from sightserve.engines.chat_template import ChatTemplate, Definition, Turn
from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError, TemplateRefusal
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
        starts_at, variables = conversation.starts_at, conversation.template_variables
        try:
            prompt = self._template.write(turns, starts_at, tools, **variables)
        except TemplateRefusal:
            if (joined := _with_one_system_turn(turns)) == turns:
                raise
            prompt = self._template.write(joined, starts_at, tools, **variables)
        try:
            prompt.text.encode()
        except UnicodeEncodeError as error:
            raise RequestError("A schema holds half of a surrogate pair, which is not text.") from error
        return prompt


def _with_one_system_turn(turns: list[Turn]) -> list[Turn]:
    """Agents open with several, and many templates have a place for only one."""
    opening = [parts for _, parts in takewhile(lambda turn: turn[0] == "system", turns)]
    joined = [part for parts in opening for part in ("\n\n", *parts)][1:]
    return [("system", joined), *turns[len(opening) :]] if opening else turns


def _with_note(turns: list[Turn], note: str, before: int) -> list[Turn]:
    for index in reversed(range(before)):
        if turns[index][0] == "user":
            return [*turns[:index], ("user", [*turns[index][1], f"\n\n{note}"]), *turns[index + 1 :]]
    return [*turns[:before], ("user", [note]), *turns[before:]]
