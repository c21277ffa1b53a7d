"""A checkpoint's processor and model, from transformers' own classes. None of the folder's code is run."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import weight_files

# The first that has a class for the model is used.
AUTO_CLASSES: tuple[tuple[Any, Any], ...] = (
    (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
    (transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING, transformers.AutoModelForMultimodalLM),
    (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
)
FOLDER_ONLY: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}


def check_type(model_type: object) -> None:
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"The model type '{model_type}' is not supported: transformers {transformers.__version__} has "
            "no class for it, and code that comes with a model is never run."
        )
    if not any(transformers.CONFIG_MAPPING[model_type] in mapping for mapping, _ in AUTO_CLASSES):
        raise StartupError(f"The model type '{model_type}' is not supported: it is not a chat model.")


def load_processor(folder: Path, model_type: str) -> Any:
    """For a text model, this is its tokenizer, even where the files name the processor of a larger kin."""
    has_media = transformers.CONFIG_MAPPING[model_type] in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING
    auto_class = transformers.AutoProcessor if has_media else transformers.AutoTokenizer
    with naming_missing_packages():
        return auto_class.from_pretrained(folder, **FOLDER_ONLY)


def load_network(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    weight_files(folder)  # refuses a missing shard, or one outside the folder
    config = transformers.AutoConfig.from_pretrained(folder, **FOLDER_ONLY)
    if config.is_encoder_decoder:
        raise StartupError(f"{folder} holds an encoder-decoder model, which is not supported.")
    # Named, or config.json could ask for an implementation from the hub.
    options = FOLDER_ONLY | {"attn_implementation": None, "experts_implementation": None}
    auto_class = next(auto_class for mapping, auto_class in AUTO_CLASSES if type(config) in mapping)
    with naming_missing_packages():
        model, report = auto_class.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(report["missing_keys"]):  # transformers has filled them with noise
        raise StartupError(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    model.generation_config = transformers.GenerationConfig()  # requests have the only say
    return model.to(device).eval()


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    try:
        yield
    except (ImportError, ValueError) as error:
        if re.search("torchvision", str(error), re.IGNORECASE):
            version = torch.__version__.partition("+")[0]
            raise StartupError(
                "This model's processor needs torchvision. Run "
                f"`pip install torchvision torch=={version}`, with the index that torch came from."
            ) from error
        if isinstance(error, ImportError):
            reason = " ".join(str(error).split())
            raise StartupError(f"This model needs a package that is not installed: {reason}") from error
        raise
