"""What tokens and media cost in the KV cache, as measured in the proof, and the limits that follow."""

import math
from typing import Any

import torch

from sightserve.engines.kv_memory import DeviceMemory, plan_limits
from sightserve.engines.options import EngineOptions
from sightserve.engines.prompt import Modality
from sightserve.engines.runner import Limits
from sightserve.engines.transformers.caches import num_bytes
from sightserve.engines.transformers.family import Cost
from sightserve.engines.transformers.proof import Proof
from sightserve.engines.transformers.stepping import Stepper

# Of a GPU's free memory, before `plan_limits` takes its own share of that. Caches that each grow by
# themselves leave gaps, and a bundle is read in one go.
USABLE_SHARE = 0.6


def limits_for(stepper: Stepper, options: EngineOptions) -> Limits:
    config, memory = stepper.text_config, None
    if stepper.model.device.type == "cuda":
        memory = DeviceMemory(int(USABLE_SHARE * torch.cuda.mem_get_info()[0]), is_paged=True)
    return plan_limits(options, _token_bytes(stepper), _context_length(config), config.hidden_size, memory)


def media_costs(proof: Proof) -> dict[Modality, Cost]:
    costs = {}
    for case in proof.cases:
        if case.modality and case.bundle:
            held = math.ceil(num_bytes(case.state.cache) / _token_bytes(proof.stepper))
            costs[case.modality] = Cost(case.bundle.num_media_tokens, max(held - len(case.state.ids), 0))
    return costs


def _token_bytes(stepper: Stepper) -> int:
    return max(num_bytes(stepper.sample.cache) // len(stepper.sample.ids), 1)


def _context_length(config: Any) -> int:
    """Past its original length, LongRoPE would change a sequence's earlier keys and its neighbours'."""
    rope = getattr(config, "rope_parameters", None) or {}
    is_long = rope.get("rope_type") == "longrope"
    return int(rope["original_max_position_embeddings"] if is_long else config.max_position_embeddings)
