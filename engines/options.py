"""What an operator may choose about an engine."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

Precision = Literal["auto", "fp32", "bf16", "fp16", "int8", "int4"]


class EngineOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str = Field("smolvlm", min_length=1, description="a preset, a Hugging Face id or a folder")
    engine: Literal["auto", "torch", "onnx", "transformers"] = Field(
        "auto", description="auto: the fastest that can run the model on this processor"
    )
    precision: Precision = Field("auto", description="auto: the fastest that passes a check against fp32")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto: cuda if there is one")
    threads: PositiveInt | None = Field(
        None, description="threads that compute; by default one for each core, within any CPU quota"
    )
    data_dir: Path = Field(Path("~/.sightserve"), description="where models, uploads and batches are kept")
    context_length: PositiveInt | None = Field(
        None, description="most tokens in a prompt plus its answer; by default what model and KV cache allow"
    )
    kv_cache_mb: PositiveInt | None = Field(
        None, description="bound on the KV cache; by default 1024 or more, and on a GPU most of what is free"
    )
    encoder_cache_mb: PositiveInt = Field(256, description="bound on the embeddings of encoded tiles")
    max_sequences: PositiveInt | None = Field(
        None, description="most answers being written at once; by default 32, or 128 on a GPU"
    )
    step_tokens: PositiveInt | None = Field(
        None, description="most tokens computed in one step; by default set by the model's size"
    )
    step_timeout: PositiveInt = Field(300, description="seconds in one step, after which the engine has hung")

    @property
    def kernels_dir(self) -> Path:
        return self.data_dir.expanduser() / "kernels"


def local_folder(model: str) -> Path | None:
    folder = Path(model).expanduser()
    return folder.resolve() if folder.is_dir() else None
