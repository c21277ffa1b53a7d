"""Runs an ONNX folder."""

import logging
from pathlib import Path

from sightserve.engines.errors import StartupError
from sightserve.engines.extras import remedy_for_onnx_without_cuda
from sightserve.engines.kv_memory import KVShape, plan_limits
from sightserve.engines.memory import require_room
from sightserve.engines.model_files import read_json
from sightserve.engines.onnx.calls import (
    QUERY_LENGTHS,
    RaggedCaller,
    RectangleCaller,
    SoloCaller,
)
from sightserve.engines.onnx.config import GenaiConfig, refusal
from sightserve.engines.onnx.cuda import ArraysBesideGpus, has_cuda, has_flash_attention
from sightserve.engines.onnx.kv import BoundKV, device_memory
from sightserve.engines.onnx.manifest import Manifest
from sightserve.engines.onnx.pipeline import Pipeline, stored_bytes, with_decoder_options
from sightserve.engines.onnx.sessions import Session
from sightserve.engines.onnx.vision import VisionStage
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import CHEAP_TOKENS, Row, Traits, split_logits
from sightserve.engines.tiles import Floats, Tile

PHI_SHORT_CONTEXT = 4096
# The other kernel repeats each slot's whole capacity for every head of a group, at every step.
SEQUENCES_WITHOUT_FLASH = 8

log = logging.getLogger(__name__)


class OnnxRunner:
    def __init__(self, folder: Path, options: EngineOptions) -> None:
        settings, manifest = GenaiConfig.read(folder), Manifest.read(folder)
        may_use_cuda = runs_on_cuda(options)
        if not may_use_cuda or (manifest and manifest.activations == "fp32"):
            # Only half, since an embedding table can stay on the disk.
            require_room(stored_bytes(folder, settings) / 2, None)
        elif manifest:
            settings = settings.with_default_provider("cuda")  # our exports name none, to suit any machine
        model, decoder = settings.model, settings.model.decoder
        device = None if options.device == "auto" else options.device
        self._pipeline = pipeline = Pipeline(folder, settings, device)
        precision = manifest.precision if manifest else _stored_precision(folder, pipeline)
        if options.precision not in ("auto", precision):
            raise StartupError(f"{folder} holds {precision} graphs, which cannot run as {options.precision}.")
        self._vision = model.vision and VisionStage(
            Session(folder, with_decoder_options(model.vision, decoder), "model.vision", device), model.vision
        )

        sessions = [part.session for part in [self._vision, *pipeline.stages] if part]
        gpus = {home.number for session in sessions if (home := session.device) and home.kind == "cuda"}
        if may_use_cuda:
            _log_devices(sessions)

        memory = device_memory(pipeline.kv_homes)
        if memory and not pipeline.in_place:
            raise refusal("search.past_present_share_buffer", "off the CPU it must be true")
        is_grouped = decoder.num_attention_heads != decoder.num_key_value_heads
        if memory and is_grouped and not options.max_sequences and not all(map(has_flash_attention, gpus)):
            options = options.model_copy(update={"max_sequences": SEQUENCES_WITHOUT_FLASH})
        shape = KVShape(
            decoder.num_hidden_layers,
            decoder.num_key_value_heads,
            decoder.head_size,
            pipeline.kv_dtype.itemsize,
        )
        limits = plan_limits(options, shape.token_bytes, model.context_length, decoder.hidden_size, memory)
        short_rope_limit = manifest.short_rope_limit if manifest else _short_rope_limit(folder, settings)
        is_ragged = QUERY_LENGTHS in pipeline.inputs
        caller = RaggedCaller if is_ragged else RectangleCaller if pipeline.in_place else SoloCaller
        self._caller = caller(decoder.inputs, limits, short_rope_limit)
        pipeline.check(set(self._caller.call([Row(0, 0, [0], num_logits=1)]).feeds))

        capacity, kv_dtype = self._caller.capacity, pipeline.kv_dtype
        self._kv = BoundKV(shape, limits.num_slots, capacity, kv_dtype, pipeline.kv_homes)
        self.traits = Traits(
            f"onnx-{precision}",
            model.vocab_size,
            decoder.hidden_size,
            limits,
            short_rope_limit,
            gives_all_logits=pipeline.gives_all_logits,
            encodes_by_tile=not self._vision or self._vision.by_tile,
            batches_neighbours=caller is RectangleCaller,
            # Other graphs take a row of several tokens alone. In fp16 drafts would change answers.
            cheap_tokens=CHEAP_TOKENS if is_ragged and kv_dtype.itemsize == 4 else 0,
            arrays=ArraysBesideGpus(gpus),
            uses_gpu=bool(gpus),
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


def _log_devices(sessions: list[Session]) -> None:
    for session in sessions:
        log.info("%s runs on %s", session.key, ":".join(map(str, session.device or ["the CPU"])))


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
