"""Asking the model which tools a conversation needs.

A small model that is shown all the tools while it writes works its way down the list, and is thrown in
plain chat. So it is asked apart, and then sees only the tools that it picked.
"""

import json
import math

from sightserve.engines.chat_template import Turn
from sightserve.engines.contract import Constraint, TokenLogprobs
from sightserve.server.tools.calls import parts_for
from sightserve.server.tools.toolbox import Tool, Toolbox

SMALL_TALK = (
    "Hello, how are you?",
    "Thank you.",
    "Why do cats purr?",
    "What is the capital of Peru?",
    "Write a story.",
    "Make a list of ideas.",
)
MOST_TOOLS_IN_EXAMPLES = 8
LONGEST_EXAMPLE = 200
MOST_PICKS = 8
# The grammar makes the model give some name. It counts only if the model would likely have given it unforced.
LEAST_LOGPROB = math.log(0.5)


class Picking:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self._by_name = {tool.name: tool for tool in toolbox.tools}
        self._no_tool = "just chat" if "chat" in self._by_name else "chat"
        self._most = min(MOST_PICKS, len(toolbox.tools)) if toolbox.is_parallel else 1

    def turns(self, conversation: list[Turn]) -> list[Turn]:
        """The conversation behind some examples, which get a small model to answer with a name."""
        tools, is_required = self._toolbox.tools, self._toolbox.is_required
        instruction = "Name the tool that each message needs" + (
            "." if is_required else f", or say {self._no_tool}."
        )
        instruction += " If it needs several, put commas between them." * (self._most > 1)
        instruction += "".join(f"\n- {tool.name}: {tool.description}".removesuffix(": ") for tool in tools)
        examples = [] if is_required else [(message, self._no_tool) for message in SMALL_TALK]
        some = tools[:MOST_TOOLS_IN_EXAMPLES]
        for messages in zip(*map(_requests_for, some), strict=True):
            examples += [
                (message, tool.name) for message, tool in zip(messages, some, strict=True) if message
            ]
        shown: list[Turn] = []
        for message, name in examples:
            shown += [("user", [message]), ("assistant", [name])]
        if conversation[0][0] == "system":
            return [("system", [*conversation[0][1], "\n\n", instruction]), *shown, *conversation[1:]]
        return [("system", [instruction]), *shown, *conversation]

    def constraint(self) -> Constraint:
        start = "NAME" + f' (", " NAME){{0,{self._most - 1}}}' * (self._most > 1)
        start += "" if self._toolbox.is_required else f" | {json.dumps(self._no_tool)}"
        lark = f"start: {start}\nNAME: {' | '.join(map(json.dumps, self._by_name))}"
        return Constraint("grammar", lark, "tools", parts_for(self._toolbox.tools))

    def picked(self, answer: list[TokenLogprobs]) -> list[Tool]:
        names, logprobs = b"".join(token.shown for token in answer).decode().split(", "), [0.0]
        for token in answer:
            logprobs += [0.0] * token.shown.count(b",")
            logprobs[-1] += token.chosen.value
        picked: dict[str, Tool] = {}
        for name, logprob in zip(names, logprobs, strict=False):
            is_owed = self._toolbox.is_required and not picked
            if name not in self._by_name or (logprob < LEAST_LOGPROB and not is_owed):
                break
            picked[name] = self._by_name[name]
        return list(picked.values())


def _requests_for(tool: Tool) -> tuple[str, ...]:
    """Made-up messages that call for the tool, in the forms that real ones take."""
    words = tool.name.replace("_", " ")
    return (
        f"{words.capitalize()}?",
        tool.description.partition("\n")[0][:LONGEST_EXAMPLE],
        f"Please {words} for Anna in Lisbon.",
        f"What's the {words.rpartition(' ')[2]} for Lisbon?",
    )
