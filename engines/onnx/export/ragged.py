"""The transformer with fused attention, over flat tokens of any mix of rows."""

from typing import Any

import torch
from torch import Tensor, nn

from sightserve.engines.onnx.export.kernels import Convert, OnnxKernels
from sightserve.engines.torch.decoder import Transformer
from sightserve.engines.torch.decoder_spec import DecoderSpec


class RaggedTransformer(nn.Module):
    def __init__(self, transformer: Transformer, spec: DecoderSpec, kernels: OnnxKernels) -> None:
        super().__init__()
        self.transformer = transformer
        self.enter = Convert(kernels.dtype, kernels.stream_scale)
        tables = spec.rope_tables(spec.context_length + 1)  # 1 for a dummy
        self.cos, self.sin = (nn.Buffer(kernels.place(table)) for table in tables)
        self.width = spec.num_heads * spec.head_size
        self.attributes: dict[str, Any] = {
            "num_heads": spec.num_heads,
            "kv_num_heads": spec.num_kv_heads,
            "do_rotary": 1,
        }
        if spec.window:
            self.attributes["local_window_size"] = spec.window

    def forward(
        self,
        inputs_embeds: Tensor,  # [1, tokens, hidden] or [tokens, 1, hidden]
        position_ids: Tensor,  # [slots, longest]: rows of the rope tables
        pad_index: Tensor,  # [slots, longest]
        unpad_index: Tensor,  # [tokens]
        query_seqlens: Tensor,  # [slots]
        seqlens_k: Tensor,  # [slots]
        total_sequence_length: Tensor,
        *pasts: Tensor,  # each [slots, kv_heads, capacity, head]
    ) -> list[Tensor]:
        presents: list[Tensor] = []

        def attend(layer: int, qkv: Tensor) -> Tensor:
            keys, values = pasts[2 * layer : 2 * layer + 2]
            padded = nn.functional.embedding(pad_index, qkv)  # [slots, longest, packed width]
            inputs = [padded, None, None, keys, values, seqlens_k, total_sequence_length, self.cos, self.sin]
            mixed, *updated = torch.onnx.ops.symbolic_multi_out(
                "com.microsoft::GroupQueryAttention",
                [*inputs, position_ids, *[None] * 6, query_seqlens],
                self.attributes,
                dtypes=[qkv.dtype] * 3,
                shapes=[[*pad_index.shape, self.width], keys.shape, values.shape],
                version=1,
            )
            presents.extend(updated)
            return nn.functional.embedding(unpad_index, mixed.reshape(-1, self.width))  # [tokens, width]

        hidden = self.transformer(self.enter(inputs_embeds.reshape(-1, inputs_embeds.shape[-1])), attend)
        return [hidden.reshape(inputs_embeds.shape), *presents]
