"""One module for each model family: its chat format, image geometry, token layout and stop tokens."""

from pathlib import Path

from sightserve.engines.errors import StartupError
from sightserve.engines.families.base import Family
from sightserve.engines.families.idefics3 import Idefics3
from sightserve.engines.families.phi3 import Phi3
from sightserve.engines.families.phi3v import Phi3Vision
from sightserve.engines.model_files import GENAI_CONFIG, read_json

FAMILIES: dict[str, type[Family]] = {
    "idefics3": Idefics3,
    "llama": Family,
    "mistral": Family,
    "phi3": Phi3,
    "phi3_v": Phi3Vision,
    "phi3v": Phi3Vision,  # as genai_config.json spells it
}


def has_native_family(checkpoint: Path) -> bool:
    return read_json(checkpoint / "config.json").get("model_type") in FAMILIES


def family_of(folder: Path) -> Family:
    onnx_model = read_json(folder / GENAI_CONFIG, optional=True).get("model")
    config = read_json(folder / "config.json", optional=bool(onnx_model))
    model_type = config.get("model_type") or (onnx_model or {}).get("type")
    if model_type in FAMILIES:
        return FAMILIES[model_type](folder, config)
    if onnx_model and "vision" not in onnx_model:
        return Family(folder, config)  # the graphs hold all that is particular to a text model
    raise StartupError(
        f"The model type '{model_type}' is not supported in torch or ONNX. These are: {', '.join(FAMILIES)}. "
        "Serve other checkpoints with --engine transformers."
    )
