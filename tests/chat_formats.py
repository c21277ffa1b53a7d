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


def save_llama3(folder, tokenizer_file, template=LLAMA):
    (folder / "tokenizer.json").symlink_to(tokenizer_file)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    settings = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
