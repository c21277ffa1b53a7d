"""Measures what flows into each linear layer, so that quantising can spend its levels where they count."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from sightserve.engines.families import family_of
from sightserve.engines.families.base import Family
from sightserve.engines.preparation import samples
from sightserve.engines.preparation.conversations import first_row, tokenise_turn
from sightserve.engines.prompt import Text
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels, Linear, Role
from sightserve.engines.torch.reference import Reference
from sightserve.engines.torch.smoothing import InputProfile, save_profiles

PICTURES_IN_PROMPT = 2  # the tower sees all, but the decoder should see as much text as image


class _MeasuringLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__(weight, bias, activation)
        self.seen: list[InputProfile] = []

    def multiply(self, x: Tensor) -> Tensor:
        self.seen.append(InputProfile.of(x.flatten(0, -2)[1:]))  # the first position is unlike any other
        return super().multiply(x)


class _MeasuringKernels(Kernels):
    def __init__(self) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self.seen: list[list[InputProfile]] = []  # not the layers, whose weights must be free to go

    def bare_linear(self, role: Role, weight: Tensor, bias: Tensor | None, activation: str | None) -> Linear:
        layer = _MeasuringLinear(weight.float(), None if bias is None else bias.float(), activation)
        self.seen.append(layer.seen)
        return layer


def profile_inputs(family: Family) -> list[InputProfile]:
    """For each linear layer in the order of building: the tower, the transformer, the head."""
    kernels = _MeasuringKernels()
    reference = Reference(family, kernels)
    vocabulary = family.vocabulary(DecoderSpec.of(family.decoder_config()).vocab_size)
    pictures = [samples.as_media(picture) for picture in samples.pictures()] if family.modalities else []
    for picture in pictures[PICTURES_IN_PROMPT:]:
        reference.encode(tokenise_turn(family, vocabulary, [picture]).spans[-1].tiles)
    prompt = tokenise_turn(family, vocabulary, [*pictures[:PICTURES_IN_PROMPT], samples.QUESTION])
    row, answer = first_row(0, prompt, reference.encode), vocabulary.encode([Text(samples.ANSWER)])
    reference.run([replace(row, token_ids=row.token_ids + answer, num_logits=len(answer))])
    return [InputProfile.pooled(seen) for seen in kernels.seen]


def write_profiles(checkpoint: Path, folder: Path) -> None:
    save_profiles(profile_inputs(family_of(checkpoint)), folder)
