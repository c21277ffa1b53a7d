"""Many sequences in one call of a transformers model: end to end on the token axis, apart in attention."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from sightserve.engines.transformers.caches import GrowingLayer


class RaggedCache(Cache):
    """The caches of a step's rows. The model hands it keys, but they are stored only in attention."""

    def __init__(self, caches: list[Any], lengths: list[int]) -> None:
        super().__init__(layers=[])
        self._caches, self._lengths = caches, lengths
        self._layer = 0

    def arguments(self, device: torch.device) -> dict[str, Any]:
        # A mask of four axes is passed down as it is, so that the model builds none.
        unused_mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device)
        return {"cache": self, "ragged": self, "attention_mask": unused_mask, "use_cache": True}

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self._layer = layer_idx
        return key_states, value_states

    def get_seq_length(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("The model asks for one length, and each row has its own.")

    def attend(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        """From three of [1, heads, tokens, head] to [1, tokens, heads, head]."""
        mixed, parts = [], (x.split(self._lengths, 2) for x in (queries, keys, values))
        for cache, query, key, value in zip(self._caches, *parts, strict=True):
            layer = cache.layers[self._layer]
            key, value = layer.update(key, value)
            mask = _mask(layer, query.shape[2], key.shape[2], query.device)
            mixed.append(sdpa_attention_forward(module, query, key, value, mask, **options)[0])
        return torch.cat(mixed, 1)


def _mask(layer: GrowingLayer, num_queries: int, num_keys: int, device: torch.device) -> Tensor | None:
    """None where attention does the right thing by itself."""
    if num_queries == 1 or num_queries == num_keys <= (layer.window or num_keys):
        return None
    num_earlier = num_keys - num_queries
    seen = torch.ones(1, 1, num_queries, num_keys, dtype=torch.bool, device=device).tril_(num_earlier)
    return seen.triu_(num_earlier - layer.window + 1) if layer.window else seen


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    ragged: RaggedCache | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if ragged is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return ragged.attend(module, query, key, value, **options), None


AttentionInterface.register("sdpa", _attention)
