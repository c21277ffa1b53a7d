"""At start-up, our steps must give what the model's own processor and `generate` give."""

import logging
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.errors import StartupError
from sightserve.engines.preparation.samples import as_media
from sightserve.engines.prompt import BREAK, Media, Modality, Prompt, Text
from sightserve.engines.runner import Row
from sightserve.engines.tiles import Bundle, ids_of
from sightserve.engines.transformers.checkpoint import naming_missing_packages
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.transformers.intake import ProcessorIntake
from sightserve.engines.transformers.stepping import State, Stepper
from sightserve.engines.wav import as_wav

NUM_TOKENS = 3
QUESTIONS = "Why is the sky blue on a clear day?", "Say what this is, in a few words."
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}  # of the logits' spread

log = logging.getLogger(__name__)


class Case(NamedTuple):
    modality: Modality | None
    bundle: Bundle | None
    state: State
    rows: list[Row]  # the text after any bundle in two parts, and then one token a row
    expected: Tensor  # [NUM_TOKENS, vocabulary]


class Proof(NamedTuple):
    stepper: Stepper
    cases: list[Case]  # whose states have read all their rows
    can_batch: bool


@torch.inference_mode()
@naming_missing_packages()
def prove(model: Any, intake: ProcessorIntake) -> Proof:
    """The cases take turns, which shows any state that the model keeps outside its cache."""
    stepper = Stepper(model)
    cases = [_case(intake, stepper, None, QUESTIONS[0])]
    cases += [_case(intake, stepper, kind, QUESTIONS[1]) for kind in intake.family.modalities or [None]]
    steps = [
        [stepper.alone(case.state, row) for case, row in zip(cases, rows, strict=True)]
        for rows in _turns(cases)
    ]
    if not _are_expected(stepper, steps, cases):
        raise _unlike_generate("its logits differ when prompts are read in parts, and take turns")
    return Proof(stepper, cases, _can_batch(stepper, cases))


def _case(intake: ProcessorIntake, stepper: Stepper, modality: Modality | None, question: str) -> Case:
    family, prompt = intake.family, _prompt(intake.family, modality, question)
    text = "".join(piece.text for piece in intake.with_markers(prompt))
    media = intake.decode(prompt, lambda: True)
    inputs = family.processor(
        text=[text], add_special_tokens=family.is_document(text), return_tensors="pt", **media
    )
    answer = stepper.model.generate(
        **stepper.placed(inputs), max_new_tokens=NUM_TOKENS, output_logits=True, return_dict_in_generate=True
    )
    ids, length = answer.sequences[0].tolist(), inputs["input_ids"].shape[1]

    ours = intake.tokenise(prompt, family.vocabulary(stepper.vocab_size), "", lambda: True)
    state = stepper.open(ours.bundle.inputs())[0] if ours.bundle else stepper.empty()
    start = len(state.ids)
    if state.ids + ids_of(ours.tokens[start:]) != ids[:length]:
        raise _unlike_generate("its processor makes other tokens of a prompt")
    bounds = pairwise([start, (start + length) // 2, *range(length, len(ids))])
    rows = [Row(0, first, ids[first:end], num_logits=int(end >= length)) for first, end in bounds]
    return Case(modality, ours.bundle, state, rows, torch.cat(answer.logits))


def _can_batch(stepper: Stepper, cases: list[Case]) -> bool:
    """Whether sequences that share a call still get their own logits."""
    kinds = set(getattr(stepper.text_config, "layer_types", None) or [])
    if not stepper.can_cut or kinds - {"full_attention", "sliding_attention"}:
        return False  # what these do otherwise, a short prompt would not show
    cases = [case for case in cases if not stepper.attends_to_media(case.state)] * 2
    states = [stepper.copy(case.state, case.rows[0].start) for case in cases]
    try:
        steps = [stepper.together(states, rows).chunk(len(cases)) for rows in _turns(cases)]
    except Exception as error:  # each model has its own ways to refuse
        log.debug("The model takes no ragged batch: %r", error)
        return False
    return _are_expected(stepper, steps, cases)


def _turns(cases: list[Case]) -> list[list[Row]]:
    return [list(rows) for rows in zip(*(case.rows for case in cases), strict=True)]


def _are_expected(stepper: Stepper, steps: Sequence[Sequence[Tensor]], cases: list[Case]) -> bool:
    found = torch.cat([logits for own in zip(*steps, strict=True) for logits in own]).float()
    expected = torch.cat([case.expected for case in cases])
    return bool(((found - expected).std(-1) / expected.std(-1)).max() <= TOLERANCES[stepper.model.dtype])


def _unlike_generate(reason: str) -> StartupError:
    return StartupError(f"This model would not answer here as it does in transformers: {reason}.")


def _prompt(family: GeneralFamily, modality: Modality | None, question: str) -> Prompt:
    media = [{Modality.IMAGE: _picture, Modality.AUDIO: _sound}[modality]()] if modality else []
    prompt = ChatTemplate(family.chat_format()).write([("user", [*media, question])])
    # transformers knows nothing of breaks.
    return Prompt.join(
        [p if isinstance(p, Media) else Text(p.text.replace(BREAK, ""), p.typed) for p in prompt.pieces()]
    )


def _picture() -> Media:
    """Wide, since processors that cut a picture up then make few tiles of it."""
    return as_media(Image.linear_gradient("L").resize((256, 64)))


def _sound() -> Media:
    tone = 8000 * np.sin(np.arange(16000) / 6)
    return Media(Modality.AUDIO, as_wav(tone.astype("<i2").tobytes(), 16000))
