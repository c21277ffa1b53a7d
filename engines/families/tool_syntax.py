"""Learns how a model calls tools, by having its chat template write some calls."""

import json
import re
from dataclasses import replace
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
    rf"<\|end_header_id\|>\n\n(?:{re.escape(llama3.PYTHON_TAG)})?(?P<head>{_AS_JSON}\}}<\|eo[mt]_id\|>"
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
        joints = (joint[1],) if joint else ()
        syntax = ToolSyntax(TAG, (call["head"],), (call["middle"],), call["tail"], joints)
    elif (call := _AS_LLAMA.search(one)) and llama3.PYTHON_TAG in tokens:
        heads, middles = _each_once(call["head"], *llama3.HEADS), _each_once(call["middle"], *llama3.MIDDLES)
        syntax = ToolSyntax(llama3.PYTHON_TAG, heads, middles, "}", llama3.JOINTS, needs_opener=False)
    else:
        return None
    named = {name: token.id for name, token in tokens.items() if name in syntax.opener or name in syntax.tail}
    spoken = [name for name, token in tokens.items() if name in named or not token.is_special]
    return replace(
        syntax,
        token_ids=named,
        prose_ids=tuple(tokens[name].id for name in spoken if name != syntax.opener),
        holds_text=bool(_written(template, ["One moment.", _CALL])),
        holds_more_calls=two.count(json.dumps(_CALL.arguments)) == 2,
    )


def _each_once(*texts: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(texts))


def _written(template: ChatTemplate, answer: Parts) -> str:
    """Empty if the template cannot write all of it."""
    try:
        return template.write(
            [("user", ["When is high water?"]), ("assistant", answer), ("tool", ["At noon."])], tools=[_TOOL]
        ).text
    except TemplateRefusal:
        return ""
