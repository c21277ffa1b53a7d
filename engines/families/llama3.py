"""Llama 3's message format, as Meta's reference code writes it."""

import re
from dataclasses import replace

from sightserve.engines.chat_template import ChatTemplate, Turn
from sightserve.engines.contract import ChatFormat
from sightserve.engines.errors import TemplateRefusal
from sightserve.engines.families.templates import nested
from sightserve.engines.prompt import BREAK, Media, Modality

BEGIN, IMAGE, PYTHON_TAG = "<|begin_of_text|>", "<|image|>", "<|python_tag|>"
STOP_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# What Llama writes before and after a call's name: on one line, without spaces, or indented.
_GAPS = [("", " ", " "), ("", "", ""), ("\n  ", "\n  ", " "), ("\n    ", "\n    ", " ")]
HEADS = tuple(
    f'{{{first}{kind}"name":{colon}"'
    for first, comma, colon in _GAPS
    for kind in ("", f'"type":{colon}"function",{comma}')  # as the templates have it, and as Meta's code does
)
MIDDLES = tuple(f'",{comma}"parameters":{colon}' for _, comma, colon in _GAPS)
JOINTS = ("", ";", "; ", "\n")
# The built-in tools, each with its one argument.
BUILT_IN = {
    "code_interpreter": "code",
    "brave_search": "query",
    "wolfram_alpha": "query",
    "photogen": "query",
}

# Meta's format says nothing of how tools are offered. So `own`, the checkpoint's template, writes their
# definitions, along with the two messages that it may put them in.
TEMPLATE = r"""
{%- macro header(role) -%}
    <|start_header_id|>{{ 'ipython' if role == 'tool' else role }}<|end_header_id|>{{ '\n\n' + break }}
{%- endmacro -%}

{%- macro content_of(message) -%}
    {%- if message.content is string -%}
        {{ message.content }}
    {%- else -%}
        {%- for part in message.content -%}
            {{ '<|image|>' if part.type == 'image' else part.text }}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}

{%- macro built_in(name, arguments) -%}
    {%- if name in built_in_keys and arguments is mapping and arguments | length == 1 -%}
        {{ name if arguments[built_in_keys[name]] is string }}
    {%- endif -%}
{%- endmacro -%}

{%- macro written(name, arguments) -%}
    {%- if not built_in(name, arguments) -%}
        {{ {'type': 'function', 'name': name, 'parameters': arguments} | tojson(ensure_ascii=true) }}
    {%- elif name == 'code_interpreter' -%}
        {{ arguments.code }}
    {%- else -%}
        {{ name }}.call(query="{{ arguments.query }}")
    {%- endif -%}
{%- endmacro -%}

{%- if tools -%}
    {%- if messages[:2] | map(attribute='role') | list == ['system', 'system'] -%}
        {{ raise_exception('the tools belong between one system message and the first question') }}
    {%- endif -%}
    {%- set system = messages[:1] | selectattr('role', 'eq', 'system') | list -%}
    {%- set user = messages[system | length:][:1] | selectattr('role', 'eq', 'user') | list -%}
    {%- set opening = [{'role': 'system', 'content': content_of(system[0])}] if system else [] -%}
    {{ own(opening + [{'role': 'user', 'content': content_of(user[0]) if user else ''}], false) }}
    {%- set messages = messages[(system + user) | length:] -%}
{%- else -%}
    {{ bos_token }}
{%- endif -%}

{%- for message in messages -%}
    {%- set calls = message.tool_calls | map(attribute='function') | list -%}
    {{ header(message.role) }}
    {{- '<|python_tag|>' if calls and built_in(**calls[0]) == 'code_interpreter' }}
    {{- content_of(message) }}
    {%- for call in calls -%}
        {{ break + written(**call) }}
    {%- endfor -%}
    {{ '<|eom_id|>' if calls else '<|eot_id|>' }}
{%- endfor -%}
{{ header('assistant') if add_generation_prompt }}"""

# The published templates add these to the system message, and make one to hold them if there is none.
_DATES = re.compile(r"Cutting Knowledge Date: .*\nToday Date: .*\n\n")
_EMPTY_SYSTEM = "<|start_header_id|>system<|end_header_id|>\n\n<|eot_id|>"
_CHATS: list[list[Turn]] = [
    [("user", ["One"])],
    [("system", ["One"]), ("user", ["Two"]), ("assistant", ["Three"]), ("user", ["Four"])],
]
_WITH_PICTURE: list[Turn] = [("user", ["One", Media(Modality.IMAGE, b""), "Two"])]


def in_place_of(own: ChatFormat) -> ChatFormat | None:
    """Meta's format, unless the checkpoint's says anything else, such as a system prompt of its own."""
    syntax = own.tool_syntax
    if "<|start_header_id|>" not in own.template or (syntax and syntax.opener != PYTHON_TAG):
        return None
    words = frozenset([*BUILT_IN, *BUILT_IN.values()])
    metas = ChatFormat(
        "{% macro own(messages, add_generation_prompt) %}"
        + nested(own.template)
        + "{% endmacro %}"
        + TEMPLATE,
        {**own.variables, "bos_token": BEGIN, "break": BREAK, "built_in_keys": BUILT_IN},
        keeps_parts_apart=True,
        tool_syntax=syntax and replace(syntax, holds_text=True, holds_more_calls=True, words=words),
    )
    with_picture = "image" in own.template
    try:
        return metas if _samples(own, with_picture) == _samples(metas, with_picture) else None
    except TemplateRefusal:
        return None


def _samples(chat_format: ChatFormat, with_picture: bool) -> list[str]:
    template = ChatTemplate(chat_format)
    prompts = [template.write(chat, enable_thinking=thinks) for chat in _CHATS for thinks in (False, True)]
    if with_picture:
        seeing = replace(chat_format, takes_parts=True, markers={Modality.IMAGE: IMAGE})
        prompts.append(ChatTemplate(seeing).write(_WITH_PICTURE))
    texts = (_DATES.sub("", prompt.text.replace(BREAK, "")) for prompt in prompts)
    return [text.replace(_EMPTY_SYSTEM, "").removeprefix(BEGIN) for text in texts]
