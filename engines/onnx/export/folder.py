"""A checkpoint to a folder of four stages, with the configs that describe them."""

import json
import logging
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from sightserve.engines.families import family_of
from sightserve.engines.model_files import GENAI_CONFIG, SETTINGS_FILES
from sightserve.engines.onnx.calls import PAD_INDEX, QUERY_LENGTHS, UNPAD_INDEX
from sightserve.engines.onnx.config import Decoder
from sightserve.engines.onnx.export.kernels import Convert, OnnxKernels
from sightserve.engines.onnx.export.ragged import RaggedTransformer
from sightserve.engines.onnx.manifest import MANIFEST, Activations, ExportPrecision, Manifest
from sightserve.engines.torch.calibration import profile_inputs
from sightserve.engines.torch.decoder import Embedding, Head, Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.tower import Tower
from sightserve.engines.torch.weights import Weights

Json = dict[str, Any]
Example = tuple[Tensor, dict[int, Any]]  # an input, and its axes that vary
ANY = Dim.DYNAMIC

log = logging.getLogger(__name__)


@torch.no_grad()
def write_folder(
    checkpoint: Path, folder: Path, precision: ExportPrecision, activations: Activations
) -> None:
    family, weights = family_of(checkpoint), Weights(checkpoint)
    spec = DecoderSpec.of(family.decoder_config())
    sizes: Json = {
        "hidden_size": spec.hidden_size,
        "head_size": spec.head_size,
        "num_attention_heads": spec.num_heads,
        "num_key_value_heads": spec.num_kv_heads,
        "num_hidden_layers": spec.num_layers,
    }
    model: Json = {
        "type": "decoder-pipeline",
        "vocab_size": spec.vocab_size,
        "context_length": spec.context_length,
    }
    profiles = profile_inputs(family) if precision in ("int8", "int4") else []
    kernels = OnnxKernels(precision, activations, profiles)
    in_fp32 = Kernels(torch.float32, torch.device("cpu"))

    def write_between_conversions(
        name: str, network: nn.Module, inputs: dict[str, Example], output: str
    ) -> Json:
        converted = nn.Sequential(Convert(kernels.dtype), network, Convert(torch.float32))
        return _write(folder, name, converted, inputs, [output])

    if tower := family.tower():
        tile: Example = torch.zeros(1, 3, tower.tile_size, tower.tile_size), {}
        vision = write_between_conversions(
            "vision", Tower(tower, weights, kernels), {"pixel_values": tile}, "image_features"
        )
        model["vision"] = {"filename": vision["filename"]}

    ids: Example = torch.zeros(2, 3, dtype=torch.int64), {0: ANY, 1: ANY}
    embeds: Example = torch.zeros(2, 3, spec.hidden_size), {0: ANY, 1: ANY}
    states: Example = embeds[0].to(kernels.dtype), embeds[1]
    stages = {}
    stages["embedding"] = _write(
        folder, "embedding", Embedding(family, weights, in_fp32), {"input_ids": ids}, ["inputs_embeds"]
    )
    stages["transformer"] = _write_transformer(
        folder,
        Transformer(family, spec, weights, kernels),
        spec,
        kernels,
        embeds,
        Decoder(**sizes).kv_names(),
    )
    stages["head"] = write_between_conversions(
        "head", Head(family, spec, weights, kernels), {"hidden_states": states}, "logits"
    )
    model["decoder"] = sizes | {"pipeline": [stages]}

    settings = {"model": model, "search": {"past_present_share_buffer": True}}
    (folder / GENAI_CONFIG).write_text(json.dumps(settings, indent=2) + "\n")
    manifest = Manifest(precision=precision, activations=activations, short_rope_limit=spec.short_rope_limit)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")
    for name in SETTINGS_FILES:
        if (checkpoint / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint / name, folder / name)


def _write_transformer(
    folder: Path,
    transformer: Transformer,
    spec: DecoderSpec,
    kernels: OnnxKernels,
    embeds: Example,
    kv_names: list[tuple[str, str]],
) -> Json:
    def integers(dtype: torch.dtype, *shape: int) -> Example:
        return torch.zeros(shape, dtype=dtype), dict.fromkeys(range(len(shape)), ANY)

    slots, longest, tokens, capacity = 4, 5, embeds[0].shape[:2].numel(), 7
    inputs = {
        "inputs_embeds": embeds,
        "position_ids": integers(torch.int64, slots, longest),
        PAD_INDEX: integers(torch.int64, slots, longest),
        UNPAD_INDEX: integers(torch.int64, tokens),
        QUERY_LENGTHS: integers(torch.int32, slots),
        "seqlens_k": integers(torch.int32, slots),
        "total_sequence_length": integers(torch.int32),
    }
    for past, _ in kv_names:
        cache = torch.zeros(slots, spec.num_kv_heads, capacity, spec.head_size, dtype=kernels.dtype)
        inputs[past] = cache, {0: ANY, 2: ANY}
    outputs = ["hidden_states", *(present for _, present in kv_names)]
    return _write(folder, "transformer", RaggedTransformer(transformer, spec, kernels), inputs, outputs)


def _write(
    folder: Path, name: str, network: nn.Module, inputs: dict[str, Example], outputs: list[str]
) -> Json:
    """Write one graph, and return its entry for the pipeline."""
    log.info("Writing the %s stage", name)
    shapes = torch.export.ShapesCollection()
    for tensor, axes in inputs.values():
        shapes[tensor] = axes
    arguments = tuple(tensor for tensor, _ in inputs.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it regrets optional packages that we do not use
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            arguments,
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes.dynamic_shapes(network, arguments),
            opset_version=23,
            verbose=False,
        )
    assert program
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    program.save(folder / f"{name}.onnx", external_data=True)
    return {"filename": f"{name}.onnx", "inputs": list(inputs), "outputs": outputs}
