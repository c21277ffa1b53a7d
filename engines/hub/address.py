"""A model's place on the hub, and which of the files there it needs."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils._validators import validate_repo_id

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import GENAI_CONFIG, TOOL_TEMPLATE

SETTINGS = ("*.json", "*.jinja")
CHECKPOINT_WEIGHTS, ONNX_WEIGHTS = ("model*.safetensors",), ("*.onnx", "*data")


class Address(NamedTuple):
    repository: str
    subfolder: str  # empty, or with a slash at its end

    def __str__(self) -> str:
        return f"{self.repository}/{self.subfolder}".removesuffix("/")

    @classmethod
    def of(cls, model: str) -> Self:
        parts = model.split("/")
        try:
            validate_repo_id("/".join(parts[:2]))
            if len(parts) > 1 and ".." not in parts:
                return cls("/".join(parts[:2]), "".join(f"{part}/" for part in parts[2:] if part))
        except HFValidationError:
            pass
        raise StartupError(f"'{model}' is not a preset, a folder or a Hugging Face id such as owner/name.")

    def needs(self, names: Collection[str]) -> list[str]:
        """Of the repository's files. None, if there is no model that we can read."""
        is_onnx = self.subfolder + GENAI_CONFIG in names
        weights = self._matching(names, ONNX_WEIGHTS if is_onnx else CHECKPOINT_WEIGHTS)
        for_tools = [name for name in names if name == self.subfolder + TOOL_TEMPLATE]
        return self._matching(names, SETTINGS) + for_tools + weights if weights else []

    def _matching(self, names: Collection[str], patterns: tuple[str, ...]) -> list[str]:
        here = {name: own for name in names if self.subfolder + (own := name.rpartition("/")[2]) == name}
        return [name for name, own in here.items() if any(fnmatchcase(own, each) for each in patterns)]
