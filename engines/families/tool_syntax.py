"""Learns how a model calls tools, by having its chat template write some calls."""

import json
import re
from pathlib import Path

from sightserve.engines.chat_template import ChatTemplate, Definition, MadeCall, Parts
from sightserve.engines.contract import ChatFormat, ToolSyntax
from sightserve.engines.errors import TemplateRefusal
from sightserve.engines.families import llama3
from sightserve.engines.vocabulary import control_tokens

TAG = "<tool_call>"
_TOOL = Definition("tide", "Tell the tide.", {"type": "object", "properties": {"port": {"type": "string"}}})
_CALL = MadeCall(_TOOL.name, {"port": "Brest"})
_AS_JSON = (
    rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"){_CALL.name}'
    rf'(?P<middle>",\s*"\w+":\s*){re.escape(json.dumps(_CALL.arguments))}'
)
_IN_TAGS = re.compile(rf"{TAG}(?P<head>\s*{_AS_JSON}(?P<tail>\s*\}}\s*</tool_call>)")
_AS_LLAMA = re.compile(
    rf"<\|end_header_id\|>\n\n(?:{re.escape(llama3.PYTHON_TAG)})?(?P<head>{_AS_JSON}(?P<tail>\}})<\|eo[mt]_id\|>"
)


def tool_syntax_of(chat_format: ChatFormat, folder: Path) -> ToolSyntax | None:
    """None unless the template shows the tools, and writes a call as JSON in one of the two known ways."""
    if "tool_calls" not in chat_format.template:
        return None
    template = ChatTemplate(chat_format)
    one, two = _written(template, [_CALL]), _written(template, [_CALL, _CALL])
    if _TOOL.description not in one:
        return None
    tokens = control_tokens(folder)
    if call := _IN_TAGS.search(one):
        joint = re.search(rf"{re.escape(call[0])}(\s*){re.escape(call[0])}", two)
        opener, heads, joints = TAG, [call["head"]], [joint[1] + TAG] if joint else []
    elif (call := _AS_LLAMA.search(one)) and llama3.PYTHON_TAG in tokens:
        opener, heads, joints = llama3.PYTHON_TAG, [call["head"], *llama3.HEADS], [*llama3.JOINTS]
    else:
        return None
    named = {name: token.id for name, token in tokens.items() if name in opener or name in call["tail"]}
    return ToolSyntax(
        opener,
        tuple(dict.fromkeys(heads)),
        call["middle"],
        call["tail"],
        tuple(joints),
        token_ids=named,
        prose_ids=tuple(t.id for name, t in tokens.items() if not t.is_special and name not in named),
        needs_opener=opener == TAG,
        holds_text=bool(_written(template, ["One moment.", _CALL])),
        holds_more_calls=two.count(json.dumps(_CALL.arguments)) == 2,
    )


def _written(template: ChatTemplate, answer: Parts) -> str:
    """Empty if the template cannot write all of it."""
    try:
        return template.write(
            [("user", ["When is high water?"]), ("assistant", answer), ("tool", ["At noon."])], tools=[_TOOL]
        ).text
    except TemplateRefusal:
        return ""
