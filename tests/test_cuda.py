"""The torch engine's CUDA path. Without a GPU, its kernels are interpreted, and compiled but not run."""

import asyncio
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scripted import Bench, prompt_of
from seeded_phi import save_seeded_phi
from serving import TINY, image, logprobs, noise, text
from simulated_gpu import SimulatedDevice

from sightserve.engines.contract import Constraint, Sampling, Stopping
from sightserve.engines.errors import StartupError
from sightserve.engines.families import family_of
from sightserve.engines.kv_memory import DeviceMemory, plan_limits
from sightserve.engines.onnx.cuda import ArraysBesideGpus
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation.conversations import first_row
from sightserve.engines.process import EngineProcess
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.engines.runner import Row
from sightserve.engines.supervisor import start_engine
from sightserve.engines.torch.cuda import programs
from sightserve.engines.torch.cuda import runner as cuda_runner
from sightserve.engines.torch.cuda.device import Device
from sightserve.engines.torch.cuda.proof import prove_attention
from sightserve.engines.torch.cuda.runner import CudaRunner
from sightserve.engines.torch.decoder_spec import DecoderSpec
from sightserve.engines.torch.kernels import Kernels
from sightserve.engines.torch.runner import TorchRunner

SMALL = {"has_vision": False, "hidden_size": 144, "intermediate_size": 200, "num_hidden_layers": 2}
SHAPES = {
    "three heads to a KV head": {"num_attention_heads": 6, "num_key_value_heads": 2},
    "a window, and heads that turn in part": {
        "num_attention_heads": 3,
        "sliding_window": 70,
        "partial_rotary_factor": 0.75,
    },
}
OPTIONS = EngineOptions(precision="fp32", max_sequences=4, context_length=256, step_tokens=256)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folders = {shape: tmp_path_factory.mktemp("phi") for shape in SHAPES}
    for shape, folder in folders.items():
        save_seeded_phi(folder, **SMALL, **SHAPES[shape])
    return folders


@pytest.fixture
def family(checkpoints):
    return family_of(checkpoints["three heads to a KV head"])


@pytest.fixture(params=["simulated", GPU])
def device(request, tmp_path_factory, monkeypatch):
    if request.param == "cuda":
        return Device(tmp_path_factory.getbasetemp() / "kernels")
    monkeypatch.setattr(cuda_runner, "RECORDED_TOKENS", (1, 4, 8))  # the interpreter is slow on each token
    monkeypatch.setattr(CudaRunner, "_rehearse", lambda *_: None)
    monkeypatch.setattr(cuda_runner, "prove_attention", lambda *_: None)
    return SimulatedDevice()


@pytest.mark.parametrize("shape", SHAPES)
def test_ragged_steps_over_shared_pages_agree_with_transformers(checkpoints, shape, device):
    model = transformers.Phi3ForCausalLM.from_pretrained(checkpoints[shape], dtype=torch.float32)
    runner = CudaRunner(family_of(checkpoints[shape]), OPTIONS, device)
    rng, held = random.Random(1), [torch.zeros(0, SMALL["hidden_size"])] * 4  # each slot's embeddings

    def step(lengths, has_picture=False):
        rows = []
        for slot, length in lengths.items():
            ids = rng.choices(range(32000), k=length)
            embeddings = model.get_input_embeddings()(torch.tensor(ids)).detach()
            media = [(1, embeddings[1:3].normal_().numpy())] if has_picture else []
            rows.append(Row(slot, len(held[slot]), ids, rng.randint(length == 1, min(length, 3)), media))
            held[slot] = torch.cat([held[slot], embeddings])
        results = runner.run(rows)
        for row in rows:
            expected = model(inputs_embeds=held[row.slot][None]).logits[0, row.end - row.num_logits :]
            np.testing.assert_allclose(results[row.slot].cpu(), expected.detach(), rtol=0, atol=1e-3)

    def keep(slot, source, length):
        runner.keep(slot, source, length)
        held[slot] = held[source][:length]

    step({2: 134, 0: 5}, has_picture=True)
    step({2: 1})
    for _ in range(6):
        slot, source = rng.randrange(4), rng.choice([2, 2, rng.randrange(4)])
        keep(slot, source, max(len(held[source]) - rng.choice([0, 3, 20]), 0))
        step({slot: rng.choice([1, 1, 2, 7]) for slot in rng.sample(range(4), rng.randint(2, 4))})


def test_answers_are_those_of_the_cpu_path(family, device):
    schema = json.dumps(
        {"type": "object", "properties": {"is_paid": {"type": "boolean"}}, "required": ["is_paid"]}
    )
    requests = [
        {"sampling": Sampling(temperature=0), "top_logprobs": 2},
        {"sampling": Sampling(seed=1, top_p=0.6, repetition_penalty=1.2), "num_choices": 2},
        {"sampling": Sampling(seed=2), "constraint": Constraint("json", schema), "wants_odds": True},
    ]

    def answers(runner):
        bench = Bench(family.vocabulary(runner.traits.vocab_size), runner)
        for fields in requests:
            bench.add(prompt_of(1, 500, 600), stopping=Stopping(5), **fields)
        bench.drain()
        return [bench.answers[key] for key in sorted(bench.answers)]

    found, expected = answers(CudaRunner(family, OPTIONS, device)), answers(TorchRunner(family, OPTIONS))
    assert len(found) == 4 and all(answer.text and answer.finished for answer in found)
    assert [answer.text for answer in found] == [answer.text for answer in expected]
    values = [[entry.chosen.value for entry in own[0].logprobs] for own in (found, expected)]
    assert len(values[0]) == 5 and values[0] == pytest.approx(values[1], abs=1e-3)


@pytest.mark.parametrize("precision", ["fp16", pytest.param("bf16", marks=pytest.mark.gpu)])
def test_sixteen_bits_stay_near_fp32(family, device, precision):
    if (precision, device.place.type) == ("bf16", "cpu"):
        pytest.skip("Triton's interpreter has no bfloat16")
    steps = [Row(0, 0, list(range(500, 520)), 2)], [Row(0, 20, [7], 1)]
    low = CudaRunner(family, OPTIONS.model_copy(update={"precision": precision}), device)
    exact = TorchRunner(family, OPTIONS)
    for rows in steps:
        np.testing.assert_allclose(low.run(rows)[0].cpu(), exact.run(rows)[0], rtol=0, atol=0.15)


def test_tiles_are_encoded_together_as_they_are_alone_on_the_cpu(phi_checkpoints, device, monkeypatch):
    family = family_of(phi_checkpoints["3.5"])
    tower = replace(family.tower(), num_layers=1)
    monkeypatch.setattr(family, "tower", lambda: tower)
    spans = family.lay_out(
        Image.effect_mandelbrot((300, 200), (-2, -1, 1, 1), 30).convert("RGB"), "low", True
    )
    tiles = [tile for span in spans for tile in span.tiles]
    assert {tile.pixels.dtype.name for tile in tiles} == {"uint8", "float32"}
    alone = TorchRunner(family, OPTIONS)
    for tile, embeddings in zip(tiles, CudaRunner(family, OPTIONS, device).encode(tiles), strict=True):
        np.testing.assert_allclose(embeddings, alone.encode([tile])[0], rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        pytest.param("simulated", "fp32", 0.002, marks=pytest.mark.exhaustive),
        pytest.param("simulated", "fp16", 0.05, marks=pytest.mark.exhaustive),
        pytest.param("cuda", "bf16", 0.4, marks=pytest.mark.gpu),
    ],
    indirect=["device"],
)
def test_phis_reference_outputs_for_a_picture(shared, phi_checkpoints, device, precision, tolerance):
    """On the reference's own tokens, since in 16 bits a close call may go the other way."""
    root, family = shared / "phi3v", family_of(phi_checkpoints["3.5"])
    case = next(c for c in json.loads((root / "golden.json").read_text())["cases"] if c["name"] == "portrait")
    before, after = case["prompt"].split("<|image_1|>")
    picture = Media(Modality.IMAGE, (root / case["images"][0]["file"]).read_bytes())
    prompt = family.tokenise(Prompt.join([Text(before), picture, Text(after)]), family.vocabulary(32064))
    runner = CudaRunner(family, EngineOptions(precision=precision, kv_cache_mb=8), device)
    row = first_row(0, prompt, runner.encode)
    for token_id, best in zip(case["greedy_ids"], case["top_logprobs"], strict=True):
        found = runner.run([row])[0][0].log_softmax(0)[[entry["id"] for entry in best]].tolist()
        assert found == pytest.approx([entry["logprob"] for entry in best], abs=tolerance)
        row = Row(0, row.end, [token_id], 1)


@pytest.mark.gpu
def test_a_picture_over_http_by_default_and_in_fp32(serve, tmp_path):
    save_seeded_phi(
        tmp_path, hidden_size=384, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    )
    question = [image(noise(400, 300), "low"), text("What is this?")]

    def ask(*options):
        with serve(tmp_path, *options) as server:
            return server.ask(question, logprobs=True, top_logprobs=1)

    expected = logprobs(ask("--device", "cpu", "--precision", "fp32"))
    assert logprobs(ask("--device", "cuda", "--precision", "fp32")) == pytest.approx(expected, abs=0.002)
    default = ask()
    if torch.cuda.is_bf16_supported(False):
        assert default.system_fingerprint == "torch-bf16"
    assert logprobs(default)[0] == pytest.approx(expected[0], abs=0.2)


def test_kernels_that_are_wrong_are_found_at_start_up(family, device, monkeypatch):
    spec, kernels = DecoderSpec.of(family.decoder_config()), Kernels(torch.float16, device.place)
    prove_attention(spec, kernels, device)
    monkeypatch.setattr(
        programs, "merge_splits", defaultdict(lambda: lambda *tensors, **_: tensors[2].zero_())
    )
    with pytest.raises(StartupError, match="wrong results on this GPU"):
        prove_attention(spec, kernels, device)


def test_a_lost_device_ends_the_loop_instead_of_failing_every_request(family, device, monkeypatch):
    def lost(*_):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    runner = CudaRunner(family, OPTIONS, device)
    bench = Bench(family.vocabulary(runner.traits.vocab_size), runner)
    monkeypatch.setattr(runner, "run", lost)
    assert bench.answer(prompt_of(1)).error
    monkeypatch.setattr(device, "wait", lost)
    with pytest.raises(torch.AcceleratorError):
        bench.answer(prompt_of(1))


def test_the_onnx_engine_asks_its_gpus_after_a_failure(monkeypatch):
    class Driver:
        def __getattr__(self, function):
            return lambda *_: 700 * (function == "cuCtxSynchronize")  # an illegal address

    monkeypatch.setattr(ctypes, "CDLL", lambda _: Driver())
    ArraysBesideGpus(set()).check()
    with pytest.raises(StartupError, match="cuCtxSynchronize failed"):
        ArraysBesideGpus({0}).check()


def test_an_engine_that_has_lost_its_gpu_does_not_come_back_on_the_cpu(monkeypatch, tmp_path, caplog):
    start, with_gpu = EngineProcess.start, iter([True, False])

    async def starting(options):
        process = await start(options)
        process.ready = process.ready._replace(uses_gpu=next(with_gpu))
        return process

    async def lose_it():
        async with start_engine(EngineOptions(model=str(TINY), data_dir=tmp_path)) as engine:
            os.kill(engine._process.pid, signal.SIGKILL)
            while "came back" not in caplog.text and not engine.totals["engine_restarts"]:
                await asyncio.sleep(0.02)
            return engine.load

    monkeypatch.setattr(EngineProcess, "start", starting)
    assert asyncio.run(lose_it()) is None and "on a GPU" in caplog.text


@pytest.mark.parametrize(
    ("capability", "precision", "shared_kb"),
    [
        (90, "bf16", 227),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                (90, "fp32", 227),
                (86, "bf16", 99),
                (86, "fp32", 99),
                (75, "fp16", 64),
                (75, "fp32", 64),
            ]
        ),
    ],
)
def test_kernels_compile_for_phi_before_the_first_request_and_no_step_waits(
    tmp_path, capability, precision, shared_kb
):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, Path(__file__).with_name("compiled_gpu.py"), str(capability), precision]
    report = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    assert {"store_kv", "attend", "merge_splits", "gated_silu"} == set(report["at_start"])
    assert not report["later"] and report["shared_bytes"] <= shared_kb << 10
    assert report["replays"] == 3


@pytest.mark.parametrize(
    ("free_gb", "is_paged", "options", "expected"),
    [
        (70, True, {}, (128, 131072, 162474)),
        (12, True, {}, (108, 27852, 27852)),
        (70, True, {"max_sequences": 2, "context_length": 4096}, (2, 4096, 8192)),
        (70, True, {"kv_cache_mb": 1536}, (16, 4096, 4096)),
        (70, False, {}, (26, 6144, 26 * 6144)),
        (70, False, {"kv_cache_mb": 20000}, (8, 6144, 8 * 6144)),
        (3, True, {"max_sequences": 128}, (27, 6963, 6963)),
    ],
)
def test_the_pool_is_sized_from_free_memory(free_gb, is_paged, options, expected):
    memory = DeviceMemory(free_gb << 30, is_paged)
    limits = plan_limits(EngineOptions(**options), 384 << 10, 131072, 3072, memory)
    assert (limits.num_slots, limits.context_length, limits.kv_tokens) == expected


def test_a_full_gpu_is_named():
    with pytest.raises(StartupError, match="the GPU has room for only 226 tokens"):
        plan_limits(EngineOptions(), 384 << 10, 131072, 3072, DeviceMemory(100 << 20, True))
