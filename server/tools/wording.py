"""What the model is told about tools."""

from sightserve.server.generation.descriptions import Field, asking_for, listing
from sightserve.server.tools.calls import CallFormat
from sightserve.server.tools.toolbox import Tool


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


def result_heading(tool_name: str) -> str:
    return f"Result of {tool_name or 'the tool'}: "


def _about(tool: Tool, fields: list[Field]) -> str:
    descriptions = [tool.description, *fields[0].descriptions]
    return " ".join(dict.fromkeys(filter(None, descriptions)))
