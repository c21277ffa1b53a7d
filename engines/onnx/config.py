"""`genai_config.json`, read strictly: whatever we could not honour is refused, by name."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
)

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import GENAI_CONFIG, inside_folder, read_json


def refusal(key: str, reason: str) -> StartupError:
    return StartupError(f"{GENAI_CONFIG}: cannot honour '{key}': {reason}.")


def _merged(objects: Any) -> Any:
    """The pipeline may be one object, or a list of objects with any number of stages each."""
    if not (isinstance(objects, list) and all(isinstance(item, dict) for item in objects)):
        return objects
    stages = {name: stage for item in objects for name, stage in item.items()}
    if len(stages) != sum(map(len, objects)):
        raise ValueError("two stages have the same name")
    return stages


def _only_attention(kinds: list[str]) -> list[str]:
    if not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ValueError("only attention layers are supported")
    return kinds


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Graph(Section):
    filename: Annotated[str, AfterValidator(inside_folder)]
    session_options: dict[str, Any] | None = None
    run_options: dict[str, str] | None = None


class Stage(Graph):
    inputs: list[str]
    outputs: list[str]
    run_on_prompt: bool = Field(
        True, validation_alias=AliasChoices("run_on_prompt", "run_on_first_token_generation")
    )
    run_on_token_gen: bool = Field(
        True, validation_alias=AliasChoices("run_on_token_gen", "run_on_nth_token_generation")
    )
    output_names_forwarder: dict[str, str] = {}
    inherit_session_options: bool = False
    is_lm_head: bool = False
    reset_session_idx: Literal[-1] = -1


class DecoderInputs(Section):
    """The graphs' names for what the runtime supplies."""

    input_ids: str = "input_ids"
    inputs_embeds: str = "inputs_embeds"
    attention_mask: str = "attention_mask"
    position_ids: str = "position_ids"
    seqlens_k: str = "seqlens_k"
    total_sequence_length: str = Field(
        "total_sequence_length", validation_alias=AliasChoices("total_sequence_length", "total_seq_len")
    )
    # Never supplied: a graph that really takes one of these two is refused when the pipeline is checked.
    past_sequence_length: str = ""
    current_sequence_length: str = ""
    past_key_names: str = "past_key_values.%d.key"
    past_value_names: str = "past_key_values.%d.value"


class DecoderOutputs(Section):
    logits: str = "logits"
    hidden_states: str = "hidden_states"
    present_key_names: str = "present.%d.key"
    present_value_names: str = "present.%d.value"


class Decoder(Graph):
    filename: Annotated[str, AfterValidator(inside_folder)] = ""
    hidden_size: PositiveInt
    head_size: PositiveInt
    num_attention_heads: PositiveInt | None = None
    num_key_value_heads: PositiveInt
    num_hidden_layers: PositiveInt
    layer_types: Annotated[list[str], AfterValidator(_only_attention)] = []
    inputs: DecoderInputs = DecoderInputs()
    outputs: DecoderOutputs = DecoderOutputs()
    pipeline: Annotated[dict[str, Stage], BeforeValidator(_merged)] = {}

    def kv_names(self) -> list[tuple[str, str]]:
        """Past and present names: layer 0's keys, layer 0's values, layer 1's keys, ..."""
        patterns = [
            (self.inputs.past_key_names, self.outputs.present_key_names),
            (self.inputs.past_value_names, self.outputs.present_value_names),
        ]
        layers = map(str, range(self.num_hidden_layers))
        return [
            (past.replace("%d", n), present.replace("%d", n)) for n in layers for past, present in patterns
        ]


class EmbeddingInputs(Section):
    input_ids: str = "input_ids"
    image_features: str = "image_features"


class EmbeddingOutputs(Section):
    inputs_embeds: str = "inputs_embeds"


class Embedding(Graph):
    inputs: EmbeddingInputs = EmbeddingInputs()
    outputs: EmbeddingOutputs = EmbeddingOutputs()


class VisionInputs(Section):
    pixel_values: str = "pixel_values"
    image_sizes: str = "image_sizes"


class VisionOutputs(Section):
    image_features: str = Field(
        "image_features", validation_alias=AliasChoices("image_features", "visual_features")
    )


class Vision(Graph):
    config_filename: str = ""  # for onnxruntime-genai's own image processor
    inputs: VisionInputs = VisionInputs()
    outputs: VisionOutputs = VisionOutputs()


class Model(Section):
    type: str
    vocab_size: PositiveInt
    context_length: PositiveInt
    decoder: Decoder
    embedding: Embedding | None = None
    vision: Vision | None = None
    eos_token_id: int | list[int] | None = None
    # These say nothing that the tokenizer's own files do not.
    bos_token_id: Any = None
    pad_token_id: Any = None
    image_token_id: Any = None
    bot_token_id: Any = None
    eot_token_id: Any = None
    bor_token_id: Any = None
    eor_token_id: Any = None
    prompt_templates: Any = None


class Search(BaseModel):
    """The sampling keys are left unread: requests bring their own, with the API's defaults."""

    past_present_share_buffer: bool = False
    num_beams: Literal[1] = 1
    no_repeat_ngram_size: Literal[0] = 0


class Batching(Section):
    static_batching: Any = None


class GenaiConfig(Section):
    model: Model
    search: Search = Search()
    engine: Batching = Batching()

    def with_default_provider(self, provider: str) -> "GenaiConfig":
        """For the decoder, unless it names its own, and so for the graphs that take its options."""
        options: dict[str, Any] = {"provider_options": [{provider: {}}]}
        options |= self.model.decoder.session_options or {}
        decoder = self.model.decoder.model_copy(update={"session_options": options})
        return self.model_copy(update={"model": self.model.model_copy(update={"decoder": decoder})})

    @classmethod
    def read(cls, folder: Path) -> "GenaiConfig":
        try:
            return cls.model_validate(read_json(folder / GENAI_CONFIG))
        except ValidationError as error:
            problem = error.errors()[0]
            reason = "it is not supported" if problem["type"] == "extra_forbidden" else problem["msg"]
            raise refusal(".".join(map(str, problem["loc"])), reason.removeprefix("Value error, ")) from error
