"""Measures a path against fp32 on this machine.

The path writes greedy answers, a token a step as when serving. The reference then reads them whole, in one
pass over its layers, so that it need never hold more than one layer.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sightserve.engines.chat_template import Parts
from sightserve.engines.families import family_of
from sightserve.engines.loading import open_runner
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation import trials
from sightserve.engines.preparation.conversations import first_row, tokenise_turn
from sightserve.engines.preparation.verdicts import Verdict
from sightserve.engines.runner import Row, Runner
from sightserve.engines.tiles import Floats, TokenisedPrompt
from sightserve.engines.torch.reference import Reference

ANSWER_TOKENS = 80


def check(checkpoint: Path, prepared: Path | None, options: EngineOptions) -> Verdict:
    cases = trials.questions() + (trials.pictures() if family_of(checkpoint).modalities else [])
    # Limits that the operator has set for serving must not narrow the check.
    kept = {"engine", "precision", "device", "data_dir"}
    if options.device == "cuda":
        kept.add("kv_cache_mb")  # which is allocated whole there, and may be all that fits
    options = EngineOptions(**options.model_dump(include=kept))
    return Comparison(checkpoint, open_runner(checkpoint, prepared, options), cases).verdict()


class Comparison:
    """Keeps the runner's answers but not the runner, whose memory the reference may need."""

    def __init__(self, checkpoint: Path, runner: Runner, cases: list[Parts]) -> None:
        self._family, limits = family_of(checkpoint), runner.traits.limits
        vocabulary = self._family.vocabulary(runner.traits.vocab_size)
        prompts = [tokenise_turn(self._family, vocabulary, parts) for parts in cases]
        self._prompts = [prompt for prompt in prompts if len(prompt.tokens) < limits.context_length]
        self._answers: list[Floats] = []  # each as the logits from which its tokens were chosen
        for start in range(0, len(self._prompts), limits.num_slots):
            self._answers += _answer(
                runner, self._prompts[start : start + limits.num_slots], vocabulary.stop_ids
            )

    def verdict(self) -> Verdict:
        reference, rows = Reference(self._family), []
        for slot, (prompt, logits) in enumerate(zip(self._prompts, self._answers, strict=True)):
            row = first_row(slot, prompt, reference.encode)
            token_ids = row.token_ids + logits[:-1].argmax(axis=1).tolist()
            rows.append(replace(row, token_ids=token_ids, num_logits=len(logits)))
        return Verdict.of(list(reference.run(rows).values()), self._answers)


def _answer(runner: Runner, prompts: list[TokenisedPrompt], stop_ids: frozenset[int]) -> list[Floats]:
    answers: list[list[Floats]] = [[] for _ in prompts]
    rows = [first_row(slot, prompt, runner.encode) for slot, prompt in enumerate(prompts)]
    for row in rows:
        runner.keep(row.slot, row.slot, 0)
    while rows:
        logits, going_on = runner.run(rows), []
        for row in rows:
            answers[row.slot].append(last := runner.traits.arrays.get(logits[row.slot][0]))
            token_id, has_room = int(last.argmax()), row.end < runner.traits.limits.context_length
            if has_room and len(answers[row.slot]) < ANSWER_TOKENS and token_id not in stop_ids:
                going_on.append(Row(row.slot, row.end, [token_id], num_logits=1))
        rows = going_on
    return [np.array(answer) for answer in answers]
