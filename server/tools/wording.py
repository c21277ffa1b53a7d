"""What the model is told about tools."""

from sightserve.engines.chat_template import Turn
from sightserve.server.generation.descriptions import Field, listing
from sightserve.server.tools.calls import CallFormat
from sightserve.server.tools.toolbox import Tool

NO_TOOL = "no tool"  # no tool's name has a space
LONGEST_EXAMPLE = 200
_GREETING, *_OTHER_CHAT = "Hello, how are you?", "Why do cats purr?", "Write a story."


def note_on_calls(call_format: CallFormat, fields: list[list[Field]]) -> str:
    """For an answer that is to consist of calls. `fields` has each tool's."""
    lines = []
    for tool, own in zip(call_format.tools, fields, strict=True):
        about = " ".join(
            dict.fromkeys(filter(None, [tool.description, *(own[0].descriptions if own else [])]))
        )
        if call_format.has_names:
            lines += [f"{tool.name}: {about}" if about else tool.name, *listing(own)]
        else:
            lines += [about, "Answer in JSON with these fields:", *listing(own)]
    if call_format.has_names:
        lines = ["Tools:", *lines, "Answer with a tool's name, then its arguments in JSON."]
    if call_format.is_parallel:
        lines.append("If several calls are needed, write one on each line.")
    return "\n".join(filter(None, lines))


def asking_which_tool(tools: list[Tool], turns: list[Turn]) -> list[Turn]:
    """The conversation behind some examples, which get a small model to answer with a name."""
    menu = "".join(f"\n- {tool.name}: {tool.description}".removesuffix(": ") for tool in tools)
    instruction = f"Name the tool that each message needs, or say {NO_TOOL}.{menu}"
    examples = [(_GREETING, NO_TOOL), *((_example(tool), tool.name) for tool in tools)]
    examples += [(message, NO_TOOL) for message in _OTHER_CHAT]
    shown: list[Turn] = []
    for message, name in examples:
        shown += [("user", [message]), ("assistant", [name])]
    if turns[0][0] == "system":
        return [("system", [*turns[0][1], "\n\n", instruction]), *shown, *turns[1:]]
    return [("system", [instruction]), *shown, *turns]


def result_heading(tool_name: str) -> str:
    return f"Result of {tool_name or 'the tool'}: "


def _example(tool: Tool) -> str:
    return tool.description.partition("\n")[0][:LONGEST_EXAMPLE] or tool.name.replace("_", " ").capitalize()
