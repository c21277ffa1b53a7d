"""Moves sequences through a transformers model, as `generate` would, but by any number of tokens."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import BatchFeature

from sightserve.engines.errors import StartupError
from sightserve.engines.runner import FlatBatch, Row
from sightserve.engines.transformers.caches import GrowingLayer, new_cache
from sightserve.engines.transformers.ragged import RaggedCache


@dataclass
class State:
    """What the model has read of one sequence."""

    cache: Any
    shift: Tensor  # [..., 1, 1], from a token's index to its positions: a picture may take fewer than tokens
    ids: list[int] = field(default_factory=list)
    lasting: dict[str, Any] = field(default_factory=dict)  # inputs from its media that later tokens need too


class Stepper:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.text_config = model.config.get_text_config(decoder=True)
        parameters = inspect.signature(model.forward).parameters
        if "position_ids" not in parameters:
            raise StartupError(f"{type(model).__name__} is not supported: it takes no positions.")
        self._picks_logits = "logits_to_keep" in parameters
        self.sample, logits = self.open({"input_ids": torch.zeros(1, 2, dtype=torch.long)})
        self.vocab_size = logits.shape[-1]
        layers = self.sample.cache.layers
        self.can_cut = all(isinstance(layer, GrowingLayer) for layer in layers)
        # Text leaves these empty. They hold the media, for cross-attention.
        self._media_layers = [
            n for n, layer in enumerate(layers) if self.can_cut and not layer.is_initialized
        ]

    def empty(self) -> State:
        return State(new_cache(self.text_config), self.sample.shift)

    def placed(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        return BatchFeature(dict(inputs)).to(self.model.device, dtype=self.model.dtype)

    def open(self, inputs: Mapping[str, Any]) -> tuple[State, Tensor]:
        """Reads a processor's tensors. Also returns the last token's logits, as [1, vocabulary]."""
        model, cache = self.model, new_cache(self.text_config)
        placed = self.placed(inputs)
        ids, prepared = model.generate(**placed, cache=cache, max_new_tokens=1, custom_generate=_as_prepared)
        logits = model(**model.prepare_inputs_for_generation(ids, is_first_iteration=True, **prepared)).logits
        shift = prepared["position_ids"][..., -1:].cpu() + 1 - ids.shape[1]
        # Whatever of the processor's the next step would still be given, but for marks of media positions.
        later = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **prepared)
        lasting = {
            name: value
            for name, value in prepared.items()
            if name in inputs and later.get(name) is not None and not name.endswith("token_type_ids")
        }
        return State(cache, shift, ids[0].tolist(), lasting), logits[0, -1:]

    def copy(self, state: State, length: int) -> State:
        cache = new_cache(self.text_config)
        for index, layer in enumerate(state.cache.layers):
            is_fixed = index in self._media_layers
            cache.layers[index] = layer if is_fixed and layer.is_initialized else layer.copy(length)
        return replace(state, cache=cache, ids=state.ids[:length])

    def cut(self, state: State, length: int) -> None:
        del state.ids[length:]
        for index, layer in enumerate(state.cache.layers):
            if index not in self._media_layers:
                layer.cut(length)

    def attends_to_media(self, state: State) -> bool:
        return any(state.cache.layers[index].is_initialized for index in self._media_layers)

    def alone(self, state: State, row: Row) -> Tensor:
        """[row.num_logits, vocabulary]"""
        state.ids += row.token_ids
        inputs = self.model.prepare_inputs_for_generation(
            torch.tensor([state.ids], device=self.model.device),
            next_sequence_length=len(row.token_ids),
            is_first_iteration=not row.start,
            cache=state.cache,
            use_cache=True,
            position_ids=_positions(state, row).to(self.model.device),
            **state.lasting,
        )
        return self._logits(inputs, torch.arange(len(row.token_ids) - row.num_logits, len(row.token_ids)))

    def together(self, states: list[State], rows: list[Row]) -> Tensor:
        """Each row's logits in turn, from one pass over the weights."""
        batch, device = FlatBatch.of(rows, None), self.model.device
        for state, row in zip(states, rows, strict=True):
            state.ids += row.token_ids
        cache = RaggedCache([state.cache for state in states], [len(row.token_ids) for row in rows])
        inputs = cache.arguments(device) | {
            "input_ids": torch.from_numpy(batch.token_ids)[None].to(device),  # [1, tokens]
            "position_ids": torch.cat(list(map(_positions, states, rows)), -1).to(device),
        }
        return self._logits(inputs, torch.from_numpy(batch.logit_rows))

    def _logits(self, inputs: dict[str, Any], wanted: Tensor) -> Tensor:
        wanted = wanted.to(self.model.device)
        if self._picks_logits:
            inputs["logits_to_keep"] = wanted
        logits: Tensor = self.model(**inputs).logits[0]
        return logits if self._picks_logits else logits[wanted]


def _positions(state: State, row: Row) -> Tensor:
    return state.shift + torch.arange(row.start, row.end)


def _as_prepared(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **prepared: Any,
) -> tuple[Tensor, dict[str, Any]]:
    """Stands in for the loop of `generate`, to get the inputs that it would have started from."""
    return input_ids, prepared
