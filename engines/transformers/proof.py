"""At start-up, our steps must give what the model's own processor and `generate` give."""

import io
import logging
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.errors import StartupError
from sightserve.engines.prompt import BREAK, Media, Modality, Prompt, Text
from sightserve.engines.runner import Row
from sightserve.engines.tiles import Bundle, ids_of
from sightserve.engines.transformers.checkpoint import naming_missing_packages
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.transformers.intake import ProcessorIntake
from sightserve.engines.transformers.stepping import State, Stepper

NUM_TOKENS = 3
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.2}  # of the logits' spread

log = logging.getLogger(__name__)


class Case(NamedTuple):
    bundle: Bundle | None
    state: State  # after all its tokens
    rows: list[Row]  # the text after any bundle, and then one token a row
    expected: Tensor  # [rows, vocabulary]


class Proof(NamedTuple):
    stepper: Stepper
    cases: dict[Modality | None, Case]
    can_batch: bool


@torch.inference_mode()
@naming_missing_packages()
def prove(model: Any, intake: ProcessorIntake) -> Proof:
    stepper = Stepper(model)
    cases = {modality: _case(intake, stepper, modality) for modality in (None, *intake.family.modalities)}
    return Proof(stepper, cases, _can_batch(stepper, list(cases.values())))


def _case(intake: ProcessorIntake, stepper: Stepper, modality: Modality | None) -> Case:
    family, prompt = intake.family, _prompt(intake.family, modality)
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
    rows = [Row(0, start, ids[start:length], 1)]
    rows += [Row(0, position, [ids[position]], 1) for position in range(length, len(ids) - 1)]
    case = Case(ours.bundle, state, rows, torch.cat(answer.logits))
    if not _is_close(stepper, torch.cat([stepper.alone(state, row) for row in rows]), case.expected):
        raise _unlike_generate("its logits differ when a prompt is read in two parts")
    return case


def _can_batch(stepper: Stepper, cases: list[Case]) -> bool:
    """Whether sequences that share a call still get their own logits."""
    kinds = set(getattr(stepper.text_config, "layer_types", None) or [])
    if not stepper.can_cut or kinds - {"full_attention", "sliding_attention"}:
        return False  # what these do otherwise, a short prompt would not show
    cases = [case for case in cases if not stepper.attends_to_media(case.state)] * 2
    states = [stepper.copy(case.state, case.rows[0].start) for case in cases]
    try:
        steps = [stepper.together(states, list(rows)) for rows in zip(*(c.rows for c in cases), strict=False)]
    except Exception as error:  # each model has its own ways to refuse
        log.debug("The model takes no ragged batch: %r", error)
        return False
    found = torch.stack(steps, 1)  # [cases, rows, vocabulary]
    return all(_is_close(stepper, own, c.expected[: len(own)]) for own, c in zip(found, cases, strict=True))


def _is_close(stepper: Stepper, found: Tensor, expected: Tensor) -> bool:
    error = (found.float() - expected).std(-1) / expected.std(-1)
    return bool(error.max() <= TOLERANCES[stepper.model.dtype])


def _unlike_generate(reason: str) -> StartupError:
    return StartupError(f"This model would not answer here as it does in transformers: {reason}.")


def _prompt(family: GeneralFamily, modality: Modality | None) -> Prompt:
    makers: dict[Modality, Callable[[], bytes]] = {Modality.IMAGE: _picture, Modality.AUDIO: _sound}
    media = [Media(modality, makers[modality]())] if modality else []
    prompt = ChatTemplate(family.chat_format()).write(
        [("user", [*media, "Say what this is, in a few words."])]
    )
    # transformers knows nothing of breaks.
    return Prompt.join(
        [p if isinstance(p, Media) else Text(p.text.replace(BREAK, ""), p.typed) for p in prompt.pieces()]
    )


def _picture() -> bytes:
    """Wide, since processors that cut a picture up then make few tiles of it."""
    Image.linear_gradient("L").resize((256, 64)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _sound() -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((8000 * np.sin(np.arange(16000) / 6)).astype("<i2").tobytes())
    return file.getvalue()
