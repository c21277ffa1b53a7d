"""Runs an ONNX folder."""

from pathlib import Path

from sightserve.engines.errors import StartupError
from sightserve.engines.extras import remedy_for_onnx_without_cuda
from sightserve.engines.kv_memory import DeviceMemory, KVShape, plan_limits
from sightserve.engines.memory import require_room
from sightserve.engines.model_files import read_json
from sightserve.engines.onnx.calls import (
    MAX_PADDED_TOKENS,
    QUERY_LENGTHS,
    RaggedCaller,
    RectangleCaller,
    SoloCaller,
)
from sightserve.engines.onnx.config import GenaiConfig, refusal
from sightserve.engines.onnx.kv import BoundKV
from sightserve.engines.onnx.manifest import Manifest
from sightserve.engines.onnx.pipeline import Pipeline, stored_bytes, with_decoder_options
from sightserve.engines.onnx.sessions import Session, has_cuda
from sightserve.engines.onnx.vision import VisionStage
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import CHEAP_TOKENS, Row, Traits, split_logits
from sightserve.engines.tiles import Floats, Tile

PHI_SHORT_CONTEXT = 4096


class OnnxRunner:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        settings, manifest = GenaiConfig.read(folder), Manifest.read(folder)
        model, decoder = settings.model, settings.model.decoder
        device: str | None = "cuda" if runs_on_cuda(options) else "cpu"
        if device == "cpu":
            # Only half, since an embedding table can stay on the disk.
            require_room(stored_bytes(folder, settings) / 2, None)
        if options.device == "auto" and not (manifest and device == "cuda"):
            device = None  # the folder's own providers; our exports name none, to suit any machine
        self._pipeline = pipeline = Pipeline(folder, settings, device)
        precision = manifest.precision if manifest else _stored_precision(folder, pipeline)
        if options.precision not in ("auto", precision):
            raise StartupError(f"{folder} holds {precision} graphs, which cannot run as {options.precision}.")
        self._vision = model.vision and VisionStage(
            Session(folder, with_decoder_options(model.vision, decoder), "model.vision", device), model.vision
        )

        on_host = pipeline.device == "cpu"
        if not (on_host or pipeline.in_place):
            raise refusal("search.past_present_share_buffer", "off the CPU it must be true")
        shape = KVShape(
            decoder.num_hidden_layers,
            decoder.num_key_value_heads,
            decoder.head_size,
            pipeline.kv_dtype.itemsize,
        )
        memory = None if on_host else DeviceMemory(3 << 30, is_paged=False)
        limits = plan_limits(options, shape, model.context_length, decoder.hidden_size, memory)
        short_rope_limit = manifest.short_rope_limit if manifest else _short_rope_limit(folder, settings)
        is_ragged = QUERY_LENGTHS in pipeline.inputs
        caller = RaggedCaller if is_ragged else RectangleCaller if pipeline.in_place else SoloCaller
        self._caller = caller(decoder.inputs, limits, short_rope_limit)
        pipeline.check(set(self._caller.call([Row(0, 0, [0], num_logits=1)]).feeds))

        # Attention wants room for a row's padding as well as its tokens.
        capacity = limits.context_length + (MAX_PADDED_TOKENS // 2 if is_ragged else 0)
        self._kv = BoundKV(shape, limits.num_slots, capacity, pipeline.kv_dtype, pipeline.device)
        self.traits = Traits(
            f"onnx-{precision}",
            model.vocab_size,
            decoder.hidden_size,
            limits,
            short_rope_limit,
            can_reuse_prefix=on_host,  # the runtime offers no copy between parts of a device's tensors
            gives_all_logits=pipeline.gives_all_logits,
            encodes_by_tile=not self._vision or self._vision.by_tile,
            batches_neighbours=caller is RectangleCaller,
            cheap_tokens=CHEAP_TOKENS if is_ragged else 0,  # other graphs take a row of several tokens alone
        )

    def encode(self, tiles: list[Tile]) -> list[Floats]:
        assert self._vision
        return [self._vision.encode(tile) for tile in tiles]

    def run(self, rows: list[Row]) -> dict[int, Floats]:
        logits: dict[int, Floats] = {}
        for group in self._caller.group(rows):
            logits |= split_logits(self._pipeline.run(self._caller.call(group), self._kv), group)
            for row in group:
                self._caller.lengths[row.slot] = row.end
        return logits

    def keep(self, slot: int, source: int, length: int) -> None:
        self._kv.keep(slot, source, length)
        self._caller.lengths[slot] = length


def runs_on_cuda(options: EngineOptions) -> bool:
    if options.device == "cuda" and not has_cuda():
        raise StartupError(
            "--device cuda was asked for, but ONNX Runtime finds no CUDA device: "
            f"{remedy_for_onnx_without_cuda()}, or use --device cpu."
        )
    return options.device != "cpu" and has_cuda()


def _stored_precision(folder: Path, pipeline: Pipeline) -> str:
    """A foreign folder states it nowhere but in its graphs."""
    import onnx  # our own exports start faster without it

    attending = next(stage for stage in pipeline.stages if stage.kv)
    nodes = onnx.load(folder / attending.spec.filename, load_external_data=False).graph.node
    bits = [
        a.i for node in nodes if node.op_type == "MatMulNBits" for a in node.attribute if a.name == "bits"
    ]
    if bits:
        return f"int{min(bits)}"
    return (
        "int8" if any("Integer" in node.op_type for node in nodes) else f"fp{8 * pipeline.kv_dtype.itemsize}"
    )


def _short_rope_limit(folder: Path, settings: GenaiConfig) -> int | None:
    """Where a foreign graph switches to its long rope factors. The ONNX config does not say."""
    stated = read_json(folder / "config.json", optional=True).get("original_max_position_embeddings")
    limit: int | None = stated or (PHI_SHORT_CONTEXT if settings.model.type.startswith("phi3") else None)
    return limit if limit and limit < settings.model.context_length else None
