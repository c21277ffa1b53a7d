"""Earlier calls and their results, as turns for a chat template."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from sightserve.engines.chat_template import MadeCall, Parts, Turn
from sightserve.engines.contract import ToolSyntax
from sightserve.engines.schemas.limits import checked_json
from sightserve.server.generation.messages import Loaded, Message
from sightserve.server.tools.calls import as_text
from sightserve.server.tools.wording import result_heading


def plain_turns(messages: list[Message], media: Loaded) -> list[Turn]:
    """With only the roles that every template knows."""
    turns: list[Turn] = []
    tool_names: dict[str, str] = {}
    follows_result = False
    for message in messages:
        role, parts = message.role, _parts_of(message, media)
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


def native_turns(messages: list[Message], media: Loaded, syntax: ToolSyntax) -> list[Turn]:
    """For a template that writes calls and results itself."""
    turns: list[Turn] = []
    for message in _with_results_in_order(messages):
        parts = _parts_of(message, media)
        for index, call in enumerate(message.calls):
            if not (syntax.holds_more_calls if index else syntax.holds_text or not any(parts)):
                turns.append((message.role, parts))
                parts = []
            parts.append(MadeCall(call.name, _parsed(call.arguments)))
        turns.append((message.role, parts))
    return turns


def _parts_of(message: Message, media: Loaded) -> Parts:
    parts: Parts = []
    for part in message.parts:
        parts += [part] if isinstance(part, str) else media[part]
    return parts


def _with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Templates write no ids, so only its place tells the model which call a result answers."""
    places: dict[str, int] = {}
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if are_results:
            run.sort(key=lambda result: places.get(result.source, len(places)))
        else:
            places = {call.id: n for n, call in enumerate(call for message in run for call in message.calls)}
        yield from run


def _parsed(arguments: str) -> Any:
    """What cannot be read and written again, such as a call that was cut, stays a string."""
    try:
        value = checked_json(arguments or "{}")
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        return arguments
    return value
