"""The runners' contract: any mix of rows, slots and copied prefixes gives what each sequence gives alone."""

import random

import numpy as np
import pytest
from tiny_models import int8_runner

from sightserve.engines.families import family_of
from sightserve.engines.onnx.runner import OnnxRunner
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import Row
from sightserve.engines.torch.cpu_kernels import CpuKernels
from sightserve.engines.torch.runner import TorchRunner

OPTIONS = EngineOptions(precision="fp32", device="cpu", max_sequences=6, context_length=256)
SPARE_SLOT = 5


@pytest.fixture(params=["torch", "torch int8", "torch untuned", "our export", "foreign"])
def runner(request, small_export, monkeypatch, tmp_path):
    if request.param == "torch int8":
        return int8_runner(small_export / "checkpoint", tmp_path, max_sequences=6, context_length=256)
    if request.param == "our export":
        return OnnxRunner(small_export / "onnx", OPTIONS)
    if request.param == "foreign":
        return OnnxRunner(request.getfixturevalue("foreign_folders") / "pipeline-phased", OPTIONS)
    if request.param == "torch untuned":
        monkeypatch.setattr(CpuKernels, "supports", lambda _: False)
    return TorchRunner(family_of(small_export / "checkpoint"), OPTIONS)


def test_ragged_steps(runner):
    rng, held = random.Random(0), [[] for _ in range(SPARE_SLOT)]
    tolerance = 0 if runner.traits.fingerprint == "torch-int8" else 2e-3
    for step in range(30):
        for slot in rng.sample(range(SPARE_SLOT), rng.choice([0, 1, 2])):
            source = rng.randrange(SPARE_SLOT)
            held[slot] = held[source][: rng.randint(0, len(held[source]))]
            runner.keep(slot, source, len(held[slot]))
        rows = []
        for slot in rng.sample(range(SPARE_SLOT), rng.randint(1, SPARE_SLOT)):
            new = rng.choices(range(100, 9000), k=rng.choice([1, 1, 1, 2, 9]) if step > 3 else 1)
            rows.append(Row(slot, len(held[slot]), new, rng.randint(0, len(new))))
            held[slot] = held[slot] + new
        together = runner.run(rows)
        for row in rows:
            kept = len(held[row.slot]) - rng.randrange(len(row.token_ids)) * bool(
                runner.traits.cheap_tokens
            )  # the rest were wrong drafts
            assert len(together[row.slot]) == row.num_logits
            if row.num_logits:
                runner.keep(SPARE_SLOT, SPARE_SLOT, 0)
                alone = runner.run([Row(SPARE_SLOT, 0, held[row.slot], row.num_logits)])[SPARE_SLOT]
                np.testing.assert_allclose(together[row.slot], alone, rtol=0, atol=tolerance)
            del held[row.slot][kept:]
