"""A checkpoint's own chat template."""

import logging
from pathlib import Path

from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.contract import ChatFormat
from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import TOOL_TEMPLATE, read_json

log = logging.getLogger(__name__)


def read_template(folder: Path) -> str:
    """Where the checkpoint has another one for tools, the two are joined."""
    named = _named_templates(folder)
    if not (default := named.get("default")):
        raise StartupError(f"{folder} has no chat template. Use the model's instruction-tuned version.")
    if not (for_tools := named.get("tool_use")):
        return default
    try:
        ChatTemplate(ChatFormat(for_tools))
    except StartupError as error:  # tools can do without it
        log.warning("Leaving out the template for tools. %s", error)
        return default
    return "{% if tools %}" + nested(for_tools) + "{% else %}" + nested(default) + "{% endif %}"


def nested(template: str) -> str:
    """To write the same between two tags. Jinja drops a line break after a tag, and at a template's end."""
    return "\n" + template.removesuffix("\n")


def _named_templates(folder: Path) -> dict[str, str]:
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / TOOL_TEMPLATE,
    }
    if files["default"].exists():
        return {name: file.read_text("utf-8-sig") for name, file in files.items() if file.exists()}
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    stored = (settings | read_json(folder / "chat_template.json", optional=True)).get("chat_template", "")
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored}
