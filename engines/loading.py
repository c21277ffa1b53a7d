"""Choosing an engine, and getting a model ready on it."""

import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from sightserve.engines.allocator import release_free_pages, reuse_large_buffers
from sightserve.engines.contract import Sampling
from sightserve.engines.decoding.draws import pick_tokens
from sightserve.engines.decoding.sampler import Sampler
from sightserve.engines.devices import find_gpu
from sightserve.engines.errors import StartupError
from sightserve.engines.extras import require_onnx_runtime
from sightserve.engines.families import family_of, has_native_family
from sightserve.engines.families.base import Family
from sightserve.engines.memory import noticing_shortage
from sightserve.engines.model_files import is_onnx_folder, locate
from sightserve.engines.options import EngineOptions
from sightserve.engines.picture_intake import PictureIntake
from sightserve.engines.preparation.choosing import prepare
from sightserve.engines.runner import Row, Runner
from sightserve.engines.tiles import Span

log = logging.getLogger(__name__)


@noticing_shortage(
    "loading the model",
    "free some, use a smaller model, or lower --precision, --kv-cache-mb or --max-sequences",
)
def load_model(
    options: EngineOptions, pulse: Callable[[], None] = lambda: None
) -> tuple[PictureIntake, Runner]:
    """A runner whose steps have no bound calls `pulse` as they go on, to show that it has not hung."""
    started = time.monotonic()
    folder = locate(options.model, options.data_dir)
    prepared = None
    if is_onnx_folder(folder):
        if options.engine not in ("auto", "onnx"):
            raise StartupError(f"{folder} holds an ONNX model, which --engine {options.engine} cannot run.")
    elif options.engine == "transformers" or (options.engine == "auto" and not has_native_family(folder)):
        options = options.model_copy(update={"engine": "transformers"})
    else:
        prepared, options = prepare(folder, options, find_gpu(options))
    try:
        pictures, runner = _open(folder, prepared, options, pulse)
        release_free_pages()
        reuse_large_buffers()
        _warm_up(pictures.family, runner)
    except StartupError:
        raise
    except Exception as error:  # some settings show as wrong only when the weights meet them
        raise StartupError(f"The model in {folder} does not run as its config describes: {error}") from error
    traits, seconds = runner.traits, time.monotonic() - started
    log.info(
        "Loaded in %.1f s: %s, %d tokens of context",
        seconds,
        traits.fingerprint,
        traits.limits.context_length,
    )
    return pictures, runner


def _open(
    folder: Path, prepared: Path | None, options: EngineOptions, pulse: Callable[[], None]
) -> tuple[PictureIntake, Runner]:
    if options.engine == "transformers":
        from sightserve.engines.transformers.loading import load_general

        return load_general(folder, options, pulse)
    runner = open_runner(folder, prepared, options)
    return PictureIntake(family_of(folder), runner.traits.encodes_by_tile), runner


def open_runner(folder: Path, prepared: Path | None, options: EngineOptions) -> Runner:
    """Each runner is imported only when chosen, so that serving ONNX never loads torch."""
    if (options.engine, options.device) == ("torch", "cuda"):
        from sightserve.engines.torch.cuda.device import Device
        from sightserve.engines.torch.cuda.runner import CudaRunner

        return CudaRunner(family_of(folder), options, Device(options.kernels_dir))
    if options.engine == "torch":
        from sightserve.engines.torch.runner import TorchRunner

        return TorchRunner(family_of(folder), options, prepared)
    require_onnx_runtime()
    from sightserve.engines.onnx.runner import OnnxRunner

    return OnnxRunner(prepared or folder, options)


def _warm_up(family: Family, runner: Runner) -> None:
    """Kernels are built and buffers faulted in on first use, which no request should pay for."""
    traits = runner.traits
    # An encoder of whole images takes as long on a blank one as on a full request.
    if family.modalities and traits.encodes_by_tile:
        layout = family.lay_out(Image.new("RGB", (64, 64)), "low", by_tile=True)
        runner.encode(next(item for item in layout if isinstance(item, Span)).tiles)
    length = min(32, traits.limits.context_length - 1, traits.limits.step_tokens)
    runner.run([Row(slot=0, start=0, token_ids=[0] * length, num_logits=1)])
    (logits,) = runner.run([Row(slot=0, start=length, token_ids=[0], num_logits=1)])[0]
    ways = Sampling(temperature=0), Sampling(0.5, top_p=0.5, top_k=2, repetition_penalty=2, logit_bias={0: 1})
    allowed = np.ones(len(logits), np.bool_)
    pick_tokens([Sampler(way, 0, [0], len(logits)).draw(logits, 0, allowed) for way in ways], traits.arrays)
    runner.keep(0, 0, 0)
