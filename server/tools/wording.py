"""What the model is told about tools."""

from sightserve.engines.chat_template import Turn
from sightserve.server.generation.descriptions import Field, asking_for, listing
from sightserve.server.tools.calls import CallFormat
from sightserve.server.tools.toolbox import Tool

SMALL_TALK = ("Hello, how are you?", "Why do cats purr?", "Write a story.")
MOST_TOOLS_IN_EXAMPLES = 12
LONGEST_EXAMPLE = 200


def note_on_calls(call_format: CallFormat, fields: list[list[Field]]) -> str:
    """For an answer that is to consist of calls. `fields` has each tool's."""
    per_call = ["Write one line for each call."] * call_format.is_parallel
    if call_format.has_names:
        lines = ["Tools:"]
        for tool, own in zip(call_format.tools, fields, strict=True):
            lines += [f"{tool.name}: {_about(tool, own)}".removesuffix(": "), *listing(own)]
        lines += ["Answer with a tool's name, then its arguments in JSON.", *per_call]
    else:
        (tool,), (own,) = call_format.tools, fields
        # The grammar will show the required keys, and a bare list of them leads small models astray.
        needs_list = any(field.descriptions or field.is_optional for field in own[1:])
        lines = [_about(tool, own), *per_call, *(asking_for(own) if needs_list else [])]
    return "\n".join(filter(None, lines))


def name_for_no_tool(tools: list[Tool]) -> str:
    return "just chat" if any(tool.name == "chat" for tool in tools) else "chat"


def asking_which_tool(tools: list[Tool], turns: list[Turn]) -> list[Turn]:
    """The conversation behind some examples, which get a small model to answer with a name."""
    no_tool, some = name_for_no_tool(tools), tools[:MOST_TOOLS_IN_EXAMPLES]
    menu = "".join(f"\n- {tool.name}: {tool.description}".removesuffix(": ") for tool in tools)
    instruction = f"Name the tool that each message needs, or say {no_tool}.{menu}"
    examples = [(message, no_tool) for message in SMALL_TALK]
    examples += [(f"{tool.name.replace('_', ' ').capitalize()}?", tool.name) for tool in some]
    examples += [(t.description.partition("\n")[0][:LONGEST_EXAMPLE], t.name) for t in some if t.description]
    shown: list[Turn] = []
    for message, name in examples:
        shown += [("user", [message]), ("assistant", [name])]
    if turns[0][0] == "system":
        return [("system", [*turns[0][1], "\n\n", instruction]), *shown, *turns[1:]]
    return [("system", [instruction]), *shown, *turns]


def result_heading(tool_name: str) -> str:
    return f"Result of {tool_name or 'the tool'}: "


def _about(tool: Tool, fields: list[Field]) -> str:
    descriptions = [tool.description, *(fields[0].descriptions if fields else [])]
    return " ".join(dict.fromkeys(filter(None, descriptions)))
