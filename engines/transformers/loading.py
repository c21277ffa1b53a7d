"""Gets a checkpoint ready on the general path."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_layers import GradientCheckpointingLayer

from sightserve.engines import processor
from sightserve.engines.arrays import HOST, Arrays
from sightserve.engines.devices import find_gpu
from sightserve.engines.errors import StartupError
from sightserve.engines.kv_memory import MIB
from sightserve.engines.memory import require_room
from sightserve.engines.model_files import num_layer_weights
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation.paths import Gpu
from sightserve.engines.runner import Traits
from sightserve.engines.torch.networks import DTYPES, cheap_tokens
from sightserve.engines.transformers import packing
from sightserve.engines.transformers.checkpoint import load_network
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.transformers.intake import ProcessorIntake
from sightserve.engines.transformers.limits import limits_for, media_costs
from sightserve.engines.transformers.proof import Proof, prove
from sightserve.engines.transformers.runner import TransformersRunner

log = logging.getLogger(__name__)


def load_general(
    folder: Path, options: EngineOptions, pulse: Callable[[], None]
) -> tuple[ProcessorIntake, TransformersRunner]:
    transformers.logging.set_verbosity_error()  # its warnings are for programmers, and may quote a prompt
    transformers.logging.disable_progress_bar()
    family = GeneralFamily(folder)
    if options.precision not in ("auto", *DTYPES):
        raise StartupError(f"The general path runs fp32, bf16 and fp16, but not {options.precision}.")
    gpu = find_gpu(options)
    precision = _usual_precision(family, gpu) if options.precision == "auto" else options.precision
    if not gpu:
        require_room(num_layer_weights(folder) * DTYPES[precision].itemsize, precision)
    arrays = _gpu_arrays(options) if gpu else HOST
    intake = ProcessorIntake(family, options.encoder_cache_mb * MIB)
    load = partial(load_network, folder, DTYPES[precision], torch.device("cuda" if gpu else "cpu"))
    proof = _proven(load, intake)
    stepper, can_batch, family.costs = proof.stepper, proof.can_batch, media_costs(proof)
    for module in stepper.model.modules():
        if isinstance(module, GradientCheckpointingLayer):  # the base of every tower's and decoder's layers
            module.register_forward_hook(lambda *_: pulse())
    traits = Traits(
        f"transformers-{precision}",
        stepper.vocab_size,
        stepper.text_config.hidden_size,
        limits_for(stepper, options),
        can_reuse_prefix=stepper.can_cut,
        encodes_by_tile=False,
        cheap_tokens=cheap_tokens(precision) if can_batch else 0,
        arrays=arrays,
        uses_gpu=bool(gpu),
    )
    log.info(
        "Using the general path, with transformers' %s: answers %s, and prompts are %s",
        type(stepper.model).__name__,
        "share steps" if can_batch else "take turns",
        "cached" if stepper.can_cut else "not cached",
    )
    return intake, TransformersRunner(stepper, traits, can_batch)


def _proven(load: Callable[[], Any], intake: ProcessorIntake) -> Proof:
    if packing.can_pack(model := load()):
        try:
            packing.pack(model)
            return prove(model, intake)
        except (AttributeError, RuntimeError, TypeError) as error:
            log.debug("The model does not run with packed weights: %r", error)
        del model
        model = load()
    return prove(model, intake)


def _usual_precision(family: GeneralFamily, gpu: Gpu | None) -> str:
    """The checkpoint's own type where that is fast, since it then needs no check."""
    stored = family.config.get("dtype") or family.config.get("torch_dtype")
    if stored == "bfloat16" and (gpu.has_bf16 if gpu else processor.has_bf16()):
        return "bf16"
    return "fp16" if gpu and stored == "float16" else "fp32"


def _gpu_arrays(options: EngineOptions) -> Arrays:
    from sightserve.engines.torch.cuda.arrays import DeviceArrays
    from sightserve.engines.torch.cuda.device import Device

    return DeviceArrays(Device(options.kernels_dir))
