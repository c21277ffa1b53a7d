"""Checkpoints without weights, whose small templates have the layouts of published ones."""

import json
from pathlib import Path

# As Llama 3.1's: dates, tools in the first user message, one call a message and no text beside it.
LLAMA = r"""{{ bos_token }}<|start_header_id|>system<|end_header_id|>

{{ 'Environment: ipython\n' if tools }}Cutting Knowledge Date: December 2023
Today Date: 26 Jul 2024

{% if messages[0].role == 'system' %}
    {{- messages[0].content | trim -}}
    {% set messages = messages[1:] %}
{% endif %}<|eot_id|>
{%- for m in messages -%}
    <|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>{{ '\n\n' }}
    {%- if tools and loop.first %}
        {{- 'Functions:\n\n' }}{% for tool in tools %}{{ tool | tojson(indent=4) + '\n\n' }}{% endfor %}
    {%- endif %}
    {%- if 'tool_calls' in m %}
        {{- raise_exception('One call only') if m.tool_calls | length > 1 }}
        {%- set call = m.tool_calls[0].function -%}
        {"name": "{{ call.name }}", "parameters": {{ call.arguments | tojson }}}
    {%- else %}
        {{- m.content | tojson if m.role == 'tool' else m.content | trim }}
    {%- endif -%}
    <|eot_id|>
{%- endfor %}
{{- '<|start_header_id|>assistant<|end_header_id|>\n\n' if add_generation_prompt }}
"""
# Its system message is never empty.
LLAMA_WITH_PERSONA = LLAMA.replace(
    "{% endif %}<|eot_id|>", "{% else %}You are a pirate.{% endif %}<|eot_id|>"
)

CHATML = r"""{% for m in messages %}
<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""

# As Qwen's: tools in the system message, calls in tags after any text, and results in a user's turn.
TAGS = r"""{% macro parts(m) %}
    {%- if m.content is string %}{{ m.content }}{% else %}
        {%- for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{% if tools %}
<|im_start|>system
<tools>
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
</tools><|im_end|>
{% endif %}
{% for m in messages %}
<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}
{{ '<tool_response>\n' + parts(m) + '\n</tool_response>' if m.role == 'tool' else parts(m) }}
    {%- for call in m.tool_calls | map(attribute='function') %}
        {{- '\n' if m.content or not loop.first }}<tool_call>
{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}
</tool_call>
    {%- endfor %}<|im_end|>
{% endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
# As Hermes's: it reads the schemas, and writes no text beside calls.
SIGNATURES = TAGS.replace("else parts(m) }}", "else parts(m) if not m.tool_calls }}").replace(
    "{{ tool | tojson }}",
    """{% set f = tool.function %}{{ f.name }}({% for key, own in f.parameters.properties.items() %}
{{- key + '?' * (key not in f.parameters.required) }}: {{ {'string': 'str'}[own.type] + ' ' }}
{%- endfor %}) {{ f.description }}""",
)
IN_XML = TAGS.replace(
    """{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}}""",
    "<function={{ call.name }}>{% for k in call.arguments %}<{{ k }}>{{ call.arguments[k] }}{% endfor %}",
)


def save_tagging(folder, smolvlm, template=TAGS):
    """SmolVLM's settings, with some spare tokens made into those that Qwen has for calls and thoughts."""
    names = {"<issue_start>": "<tool_call>", "<issue_closed>": "</tool_call>", "<jupyter_start>": "<think>"}
    definition = json.loads((smolvlm / "tokenizer.json").read_bytes())
    for token in definition["added_tokens"]:
        if name := names.get(token["content"]):
            definition["model"]["vocab"][name] = definition["model"]["vocab"].pop(token["content"])
            token.update(content=name, special=False)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    settings = {"eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


def llama3_tokenizer(cache):
    """Meta's ranks as a tokenizer.json. As in the vision models, the image token is one past the others."""
    if not (file := cache / "tokenizer.json").exists():
        from llama_models.llama3 import tokenizer
        from transformers.convert_slow_tokenizer import TikTokenConverter

        names = list(tokenizer.Tokenizer.get_instance().special_tokens)
        names = [*(name.replace("<|image|>", "<|unused|>") for name in names), "<|image|>"]
        ranks = Path(tokenizer.__file__).with_name("tokenizer.model")
        converter = TikTokenConverter(str(ranks), tokenizer.Tokenizer.pat_str, extra_special_tokens=names)
        converter.converted().save(str(partial := file.with_suffix(".partial")), pretty=False)
        partial.rename(file)
    return file


def save_template(folder, template):
    """With no more of a tokenizer than a chat format needs: Llama's takes most of a second to read."""
    names = ["<|python_tag|>", "<tool_call>", "</tool_call>"]
    added = [{"id": n, "content": name, "special": not n} for n, name in enumerate(names)]
    (file := folder / "tags.json").write_text(json.dumps({"added_tokens": added}))
    return save_text_model(folder, file, template)


def save_text_model(folder, tokenizer_file, template=LLAMA):
    (folder / "tokenizer.json").symlink_to(tokenizer_file)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    settings = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
