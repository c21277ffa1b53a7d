"""Messages to a prompt."""

from sightserve.engines.chat_template import ChatTemplate, Parts, Turn
from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Prompt
from sightserve.server.generation.messages import Conversation, Loaded, Message
from sightserve.server.tools.calls import as_text
from sightserve.server.tools.wording import result_heading


class PromptWriter:
    def __init__(self, info: ModelInfo) -> None:
        self._template = ChatTemplate(info.chat_format)

    def turns_of(self, messages: list[Message], media: Loaded) -> list[Turn]:
        """With media as bytes, and only the roles that every template knows."""
        turns: list[Turn] = []
        tool_names: dict[str, str] = {}
        follows_result = False
        for message in messages:
            role = message.role
            parts: Parts = []
            for part in message.parts:
                parts += [part] if isinstance(part, str) else media[part]
            for call in message.calls:
                tool_names[call.id] = call.name
                parts.append("\n" * any(parts) + as_text(call))
            if role == "tool":
                role, parts = "user", [result_heading(tool_names.get(message.source, message.source)), *parts]
            if follows_result and role == "user":  # some templates insist that the two sides take turns
                turns[-1][1].extend(["\n", *parts])
            else:
                turns.append((role, parts))
            follows_result = message.role == "tool"
        return turns

    def write(self, turns: list[Turn], conversation: Conversation, note: str = "") -> Prompt:
        """The note goes last in what the user said, so that a picture before it stays in the prefix cache."""
        if note:
            turns = _with_note(turns, note, len(turns) - (conversation.starts_at == "message"))
        return self._template.write(turns, conversation.starts_at, **conversation.template_variables)


def _with_note(turns: list[Turn], note: str, before: int) -> list[Turn]:
    try:
        note.encode()
    except UnicodeEncodeError as error:
        raise RequestError("A schema holds half of a surrogate pair, which is not text.") from error
    for index in reversed(range(before)):
        if turns[index][0] == "user":
            return [*turns[:index], ("user", [*turns[index][1], f"\n\n{note}"]), *turns[index + 1 :]]
    return [*turns[:before], ("user", [note]), *turns[before:]]
