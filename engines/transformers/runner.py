"""Runs a transformers model for the scheduler."""

import torch
from torch import Tensor

from sightserve.engines.arrays import HOST, Array
from sightserve.engines.runner import Row, Traits, split_logits
from sightserve.engines.tiles import Bundle, Floats, Tile
from sightserve.engines.transformers.processing import refusal_of_media
from sightserve.engines.transformers.stepping import State, Stepper


class TransformersRunner:
    def __init__(self, stepper: Stepper, traits: Traits, can_batch: bool) -> None:
        self.traits = traits
        self._stepper, self._can_batch = stepper, can_batch
        self._states: dict[int, State] = {}
        self._done: dict[int, tuple[Row, Tensor]] = {}  # in a step that failed, and will be tried row by row

    def encode(self, tiles: list[Tile]) -> list[Floats]:
        raise NotImplementedError("Media reach this runner in bundles.")

    @torch.inference_mode()
    def run(self, rows: list[Row]) -> dict[int, Array]:
        batch = []
        for row in rows:
            if row.slot in self._done and self._done[row.slot][0] == row:
                continue
            if row.bundle:
                self._done[row.slot] = row, self._open(row.slot, row.bundle)[: row.num_logits]
            elif self._stepper.attends_to_media(state := self._state_before(row)) or not self._can_batch:
                self._done[row.slot] = row, self._stepper.alone(state, row)
            else:
                batch.append(row)
        results = {}
        if batch:
            logits = self._stepper.together([self._states[row.slot] for row in batch], batch)
            results = split_logits(self._for_sampling(logits), batch)
        return results | {
            row.slot: self._for_sampling(self._done.pop(row.slot)[1])
            for row in rows
            if row.slot not in results
        }

    @torch.inference_mode()
    def keep(self, slot: int, source: int, length: int) -> None:
        self._done.pop(slot, None)
        if not length:
            self._states.pop(slot, None)
        elif slot != source or 2 * length < len(self._states[slot].ids):  # then the rest is worth freeing
            self._states[slot] = self._stepper.copy(self._states[source], length)

    def _open(self, slot: int, bundle: Bundle) -> Tensor:
        try:
            self._states[slot], logits = self._stepper.open(bundle.inputs())
        except ValueError as error:  # the encoder gave other rows than the processor made room for
            raise refusal_of_media(error) from error
        return logits

    def _state_before(self, row: Row) -> State:
        if not row.start:
            self._states[row.slot] = self._stepper.empty()
        state = self._states[row.slot]
        if len(state.ids) > row.start:
            if not self._stepper.can_cut:
                raise RuntimeError("A step failed, and this model's state cannot be taken back.")
            self._stepper.cut(state, row.start)
        return state

    def _for_sampling(self, logits: Tensor) -> Array:
        return logits.float().numpy() if self.traits.arrays is HOST else logits.float()
