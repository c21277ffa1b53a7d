"""The decoder's stages, opened, checked and run in order."""

from pathlib import Path

import numpy as np
from tqdm import tqdm

from sightserve.engines.onnx import config
from sightserve.engines.onnx.calls import Call
from sightserve.engines.onnx.config import GenaiConfig, refusal
from sightserve.engines.onnx.kv import BoundKV, Homes
from sightserve.engines.onnx.sessions import Session
from sightserve.engines.onnx.stage import Stage
from sightserve.engines.onnx.tensors import Tensor, take_rows, to_host, write_rows
from sightserve.engines.tiles import Floats, Indices


class Pipeline:
    def __init__(self, folder: Path, settings: GenaiConfig, device: str | None) -> None:
        self._model = model = settings.model
        self.in_place = settings.search.past_present_share_buffer
        self.stages: list[Stage] = []
        for key, graph in tqdm(_graphs(model).items(), desc="Loading stages", unit="stage"):
            session = Session(folder, graph, key, device)
            self.stages.append(Stage(session, self._as_stage(graph, session), model.decoder))
        self.inputs = {name for stage in self.stages for name in stage.inputs}
        # A graph can be built to drop the logits of all positions but the last.
        outputs = [
            v for stage in self.stages if stage.runs_in(True) for v in stage.session.runtime.get_outputs()
        ]
        self.gives_all_logits = not any(
            v.name == model.decoder.outputs.logits and v.shape[1:2] == [1] for v in outputs
        )

        attending = next((stage for stage in self.stages if stage.kv), None)
        if not attending:
            raise refusal("model.decoder.inputs.past_key_names", "no graph has such an input")
        self.kv_homes: Homes = {}
        for stage in self.stages:
            for index, (past, _) in stage.kv.items():
                if self.kv_homes.setdefault(index, stage.session.device) != stage.session.device:
                    raise refusal(
                        f"{stage.session.key}.session_options.provider_options",
                        f"it shares '{past}' with a stage on another device",
                    )
        self.kv_dtype = attending.session.dtypes[next(iter(attending.kv.values()))[0]]
        # The second generation of embedding graphs can merge image rows in. We give it none, and overwrite.
        self._constants: dict[str, Tensor] = {}
        if model.embedding:
            self._constants[model.embedding.inputs.image_features] = np.zeros((0, model.decoder.hidden_size))

    def check(self, supplied: set[str]) -> None:
        """Refuse a pipeline that would fail, or drop images, in either phase."""
        decoder = self._model.decoder
        for is_prompt, flag in ((True, "run_on_prompt"), (False, "run_on_token_gen")):
            known, stages = supplied | set(self._constants), [s for s in self.stages if s.runs_in(is_prompt)]
            for stage in stages:
                if unknown := [name for name in stage.inputs if name not in known]:
                    raise refusal(
                        f"{stage.session.key}.inputs", f"with {flag}, nothing supplies '{unknown[0]}'"
                    )
                known |= set(stage.outputs.values())
            if decoder.outputs.logits not in known:
                raise refusal(
                    "model.decoder.pipeline", f"no stage with {flag} gives '{decoder.outputs.logits}'"
                )
            if self._model.vision and decoder.inputs.inputs_embeds not in known:
                raise refusal(
                    "model.vision", f"no stage gives '{decoder.inputs.inputs_embeds}' to put images into"
                )
        for stage in self.stages:
            positions = stage.session.inputs.get(decoder.inputs.position_ids)
            if positions and len(positions.shape) > 2:
                raise refusal(
                    "model.decoder.inputs.position_ids", "positions on three axes are not supported"
                )
            self._check_sizes(stage)

    def run(self, call: Call, kv: BoundKV) -> Floats:
        """The logits that the call's rows want, as [wanted, vocabulary]."""
        decoder, wanted = self._model.decoder, call.batch.logit_rows
        logits_name, embeds_name = decoder.outputs.logits, decoder.inputs.inputs_embeds
        tensors, media = {**self._constants, **call.feeds}, call.batch.media
        for stage in self.stages:
            if not stage.runs_in(call.is_prompt):
                continue
            if self._is_plain_head(stage, call, tensors):
                if not len(wanted):
                    break
                tensors[stage.inputs[0]] = _take(tensors[stage.inputs[0]], wanted, call)
                wanted = np.arange(len(wanted))
            tensors |= stage.run(call, tensors, kv, self.in_place)
            if media and embeds_name in tensors:
                for offset, embeddings in media:
                    write_rows(tensors[embeds_name], offset, embeddings)
                media = []
        if not len(wanted):
            return np.empty((0, self._model.vocab_size), np.float32)
        if call.is_prompt and not self.gives_all_logits:
            wanted = np.zeros_like(wanted)
        logits = to_host(_take(tensors[logits_name], wanted, call))
        return logits.reshape(len(wanted), -1).astype(np.float32)  # a copy, which leaves the runtime's arena

    def _check_sizes(self, stage: Stage) -> None:
        """The KV cache is bound by raw address, and grammar masks are cut to the logits' width."""
        model, decoder = self._model, self._model.decoder
        logits = [v for v in stage.session.runtime.get_outputs() if v.name == decoder.outputs.logits]
        pasts = [stage.session.inputs[past] for past, _ in stage.kv.values()]
        for values, axis, key, size in [
            (logits, -1, "vocab_size", model.vocab_size),
            (pasts, 1, "decoder.num_key_value_heads", decoder.num_key_value_heads),
            (pasts, 3, "decoder.head_size", decoder.head_size),
        ]:
            for value in values:
                if value.shape and isinstance(value.shape[axis], int) and value.shape[axis] != size:
                    raise refusal(f"model.{key}", f"it is {size}, but '{value.name}' has {value.shape[axis]}")

    def _is_plain_head(self, stage: Stage, call: Call, tensors: dict[str, Tensor]) -> bool:
        """With no cache and no mask, it treats each position alone, so it can be given just those wanted."""
        if stage.kv or list(stage.outputs) != [self._model.decoder.outputs.logits] or len(stage.inputs) != 1:
            return False
        return stage.inputs[0] not in call.feeds and len(tensors[stage.inputs[0]].shape) == 3

    def _as_stage(self, graph: config.Graph, session: Session) -> config.Stage:
        if isinstance(graph, config.Stage):
            return graph
        forwarder = {}
        if isinstance(graph, config.Embedding):
            forwarder[graph.outputs.inputs_embeds] = self._model.decoder.inputs.inputs_embeds
        return config.Stage(
            filename=graph.filename,
            inputs=list(session.inputs),
            outputs=session.outputs,
            output_names_forwarder=forwarder,
        )


def with_decoder_options(graph: config.Graph, decoder: config.Decoder) -> config.Graph:
    """A graph takes the decoder's options unless it has its own, to which it may ask to add them."""
    options = graph.session_options
    if options is None or (isinstance(graph, config.Stage) and graph.inherit_session_options):
        options = (decoder.session_options or {}) | (options or {})
    return graph.model_copy(
        update={"session_options": options, "run_options": graph.run_options or decoder.run_options}
    )


def stored_bytes(folder: Path, settings: GenaiConfig) -> int:
    """Of the decoder's graphs, and of their weights where those are named as usual."""
    names = {graph.filename for graph in _graphs(settings.model).values()}
    files = [folder / f"{name}{suffix}" for name in names for suffix in ("", ".data", "_data")]
    return sum(file.stat().st_size for file in files if file.is_file())


def _graphs(model: config.Model) -> dict[str, config.Graph]:
    """By their place in the config. A single graph is a pipeline of one."""
    decoder = model.decoder
    graphs: dict[str, config.Graph] = {"model.embedding": model.embedding} if model.embedding else {}
    for name, stage in decoder.pipeline.items():
        graphs[f"model.decoder.pipeline.{name}"] = stage
    if not decoder.pipeline:
        graphs["model.decoder"] = decoder
    return {key: with_decoder_options(graph, decoder) for key, graph in graphs.items()}


def _take(tensor: Tensor, tokens: Indices, call: Call) -> Tensor:
    """In the shape of the call's phase: [1, tokens, width] for a prompt, or else [tokens, 1, width]."""
    return take_rows(tensor, tokens[None] if call.is_prompt else tokens[:, None])
