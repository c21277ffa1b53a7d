"""A decoder's sizes and rotary positions, read from a transformers config."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sightserve.engines.errors import StartupError


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    norm_eps: float
    context_length: int
    window: int | None  # a token sees this many positions, its own included
    rope: dict[str, Any]

    @classmethod
    def of(cls, config: dict[str, Any]) -> "DecoderSpec":
        if config.get("hidden_act", "silu") != "silu":
            raise StartupError(f"The decoder activation '{config['hidden_act']}' is not supported.")
        # transformers 4 keeps these at the top level, and 5 beside the other rope settings.
        keys = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
        rope = {key: config[key] for key in keys if config.get(key)}
        rope |= config.get("rope_parameters") or config.get("rope_scaling") or {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        rope["rope_type"] = kind = "longrope" if kind == "su" else kind
        if kind not in ("default", "linear", "llama3", "longrope"):
            raise StartupError(f"The rope type '{kind}' is not supported.")
        try:
            heads, context = config["num_attention_heads"], config["max_position_embeddings"]
            window = config.get("sliding_window") or context
            return cls(
                vocab_size=config["vocab_size"],
                hidden_size=config["hidden_size"],
                num_layers=config["num_hidden_layers"],
                num_heads=heads,
                num_kv_heads=config.get("num_key_value_heads") or heads,
                head_size=config.get("head_dim") or config["hidden_size"] // heads,
                norm_eps=config["rms_norm_eps"],
                context_length=context,
                window=window if window < context else None,
                rope=rope,
            )
        except KeyError as error:
            raise StartupError(f"config.json does not give the decoder's {error}.") from error

    @property
    def short_rope_limit(self) -> int | None:
        return self.rope["original_max_position_embeddings"] if self.rope["rope_type"] == "longrope" else None

    def rope_tables(self, length: int) -> tuple[Tensor, Tensor]:
        """Cosines and sines, each [positions, rotated / 2]. LongRoPE's short factors come first."""
        rope = self.rope
        rotated = int(self.head_size * rope.get("partial_rotary_factor", 1))
        periods = rope.get("rope_theta", 10000.0) ** (torch.arange(0, rotated, 2).float() / rotated)

        def angles(count: int, frequencies: Tensor) -> Tensor:
            return torch.outer(torch.arange(count).float(), frequencies)

        if limit := self.short_rope_limit:
            short, long = (1 / (torch.tensor(rope[f"{size}_factor"]) * periods) for size in ("short", "long"))
            table = torch.cat([angles(limit, short), angles(length, long)])
            stretch = max(rope.get("factor") or self.context_length / limit, 1)
            gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(limit))
            return table.cos() * gain, table.sin() * gain
        frequencies = 1 / periods
        if rope["rope_type"] == "linear":
            frequencies = frequencies / rope["factor"]
        elif rope["rope_type"] == "llama3":
            # Slow waves are stretched by the factor, fast ones left alone, and those between blended.
            turns = rope["original_max_position_embeddings"] * frequencies / math.tau
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            frequencies = torch.lerp(
                frequencies / rope["factor"], frequencies, ((turns - low) / (high - low)).clamp(0, 1)
            )
        table = angles(length, frequencies)
        return table.cos(), table.sin()
