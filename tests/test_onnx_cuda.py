"""The ONNX engine's CUDA path. Most of it also runs on the CPU provider, whose memory stands for a GPU's."""

import json
import random
import shutil
from functools import cache, partial

import numpy as np
import onnx
import pytest
import torch
import transformers
from serving import TINY, noise, sightserve, token_bytes
from test_phi3v import with_inline_images

from sightserve.engines.errors import StartupError
from sightserve.engines.families import family_of
from sightserve.engines.onnx import cuda, runner, sessions, tensors
from sightserve.engines.onnx.export.folder import write_folder
from sightserve.engines.onnx.runner import OnnxRunner
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation import choosing
from sightserve.engines.preparation.conversations import first_row, tokenise_turn
from sightserve.engines.preparation.paths import Gpu, candidates
from sightserve.engines.preparation.samples import as_media
from sightserve.engines.preparation.verdicts import Verdict
from sightserve.engines.runner import Row

HIDDEN, VOCABULARY, CONTEXT, SLOTS = 64, 260, 128, 4
TOKEN_BYTES = 2 * 2 * 32 * 2  # keys and values, layers, a head, fp16
ON_CUDA, ON_CPU = {"provider_options": [{"cuda": {}}]}, {"provider_options": []}
needs_provider = pytest.mark.skipif(not cuda.has_cuda(), reason="needs a GPU, and sightserve[gpu]")
on_gpu = partial(pytest.param, marks=[pytest.mark.gpu, needs_provider])


@pytest.fixture(scope="module")
def model():
    """A tiny Idefics3 whose residual stream ends far beyond the range of fp16."""
    config = transformers.AutoConfig.from_pretrained(TINY)
    sizes = {"hidden_size": HIDDEN, "head_dim": 32, "intermediate_size": 96, "num_hidden_layers": 2}
    config.text_config.update(sizes | {"rms_norm_eps": 0.01, "attention_bias": True})
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm.w" in name or "norm1.w" in name), std=0.12)
    model.model.text_model.layers[-1].mlp.down_proj.weight *= 60000
    return model


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "chat_template.jinja", "preprocessor_config.json"):
        shutil.copyfile(TINY / name, folder / name)
    return folder


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    """For a GPU, by precision."""

    @cache
    def export(precision):
        write_folder(checkpoint, folder := tmp_path_factory.mktemp(precision), precision, "fp16")
        return folder

    return export


@pytest.fixture(scope="module")
def fp16(exported):
    return exported("fp16")


@pytest.fixture
def gpu(request, monkeypatch):
    """A real one, or else the CPU provider wherever CUDA is named, with its memory treated as a device's."""
    if getattr(request, "param", None) == "real":
        return tensors.Device("cuda")
    stand_in, providers = tensors.Device("cpu"), sessions._providers

    def with_stand_in(listed, device, key):
        names = [device] if device else [name for entry in listed for name in entry]
        return [(sessions.CPU, {"stands_in": "1"})] if "cuda" in names else providers(listed, device, key)

    monkeypatch.setattr(sessions, "_providers", with_stand_in)
    monkeypatch.setattr(sessions, "_device_of", lambda _, options: stand_in if options else None)
    monkeypatch.setattr(runner, "has_cuda", lambda: True)
    monkeypatch.setattr(cuda, "free_bytes", lambda _: 1 << 20)
    return stand_in


either_gpu = pytest.mark.parametrize("gpu", ["stand-in", on_gpu("real")], indirect=True)


def open_runner(folder, device="auto", **options):
    return OnnxRunner(folder, EngineOptions(device=device, **{"max_sequences": SLOTS} | options))


def picture_row(folder, encode):
    family = family_of(folder)
    prompt = tokenise_turn(family, family.vocabulary(VOCABULARY), [as_media(noise(16, 16)), "What is this?"])
    row = first_row(0, prompt, encode)
    return Row(0, 0, row.token_ids, len(row.token_ids), row.media)


def transformers_logits(model, folder):
    def encode(tiles):
        pixels = torch.from_numpy(np.concatenate([tile.pixel_values() for tile in tiles]))
        return list(model.model.connector(model.model.vision_model(pixels).last_hidden_state).numpy())

    row = picture_row(folder, encode)
    embeddings = model.get_input_embeddings()(torch.tensor(row.token_ids))
    for offset, rows in row.media:
        embeddings[offset : offset + len(rows)] = torch.from_numpy(rows)
    return model(inputs_embeds=embeddings[None]).logits[0].numpy()


@either_gpu
@pytest.mark.parametrize(("precision", "mean_error"), [("fp16", 0.005), ("int8", 0.03), ("int4", 0.35)])
def test_exports_for_a_gpu_match_transformers(model, exported, gpu, precision, mean_error):
    folder, peaks = exported(precision), []
    with model.model.text_model.norm.register_forward_pre_hook(lambda _, x: peaks.append(x[0].abs().max())):
        expected = transformers_logits(model, folder)
    assert peaks[0] > 100_000
    served = open_runner(folder)
    found = served.run([picture_row(folder, served.encode)])[0]
    assert (served.traits.fingerprint, found.dtype) == (f"onnx-{precision}", np.float32)
    assert served._pipeline.kv_dtype == np.float16 and set(served._pipeline.kv_homes.values()) == {gpu}
    assert np.abs(found - expected).mean() < mean_error < np.abs(expected).mean() / 2


def test_exports_for_a_gpu_use_only_operators_that_cuda_has_in_fp16(exported):
    plain = "Add Cast Concat Gather Gemm LayerNormalization MatMul Mul RMSNormalization Reshape Shape Sigmoid"
    fused = "FastGelu GroupQueryAttention MatMulNBits MultiHeadAttention Split Transpose"
    paths = [path for precision in ("fp16", "int4") for path in exported(precision).glob("*.onnx")]
    nodes = [node for path in paths for node in nodes_of(path)]
    assert {node.op_type for node in nodes} <= {*plain.split(), *fused.split()}
    assert {a.i for node in nodes for a in node.attribute if a.name == "bits"} == {4, 8}


def nodes_of(path):
    return onnx.load(path, load_external_data=False).graph.node


def test_a_stored_export_for_a_gpu(gpu):
    """Never regenerate it. The logits are what transformers gave on its checkpoint."""
    served = open_runner(TINY.with_name("export-format-1-fp16"))
    found = served.run([picture_row(TINY, served.encode)])[0]
    assert set(served._pipeline.kv_homes.values()) == {gpu}
    assert found[-1, :4] == pytest.approx([0.726, 1.951, -0.308, -0.146], abs=0.01)


def in_two_halves(source, folder, **options):
    """A copy with a stage for each of the two layers. `options` has session options by stage."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "genai_config.json").read_text())
    (stages,) = config["model"]["decoder"]["pipeline"]
    middle = [n for n in nodes_of(folder / "transformer.onnx") if n.op_type == "RMSNormalization"][2].input[0]
    whole, halves = stages["transformer"], {}
    for name, other, taken, given in [
        ("first", ".1.", [], middle),
        ("second", ".0.", [middle], "hidden_states"),
    ]:
        inputs = [*taken, *(value for value in whole["inputs"] if other not in value)]
        outputs = [given, *(value for value in whole["outputs"][1:] if other not in value)]
        onnx.utils.extract_model(folder / whole["filename"], folder / f"{name}.onnx", inputs, outputs, False)
        halves[name] = {"filename": f"{name}.onnx", "inputs": inputs, "outputs": outputs}
    stages = {"embedding": stages["embedding"], **halves, "head": stages["head"]}
    config["model"]["decoder"]["pipeline"] = [stages]
    graphs = stages | {name: config["model"][name] for name in ("vision", "decoder")}
    for name, settings in options.items():
        graphs[name]["session_options"] = settings
    (folder / "genai_config.json").write_text(json.dumps(config))
    return folder


def play(served):
    """The logits of steps that mix chunks, single tokens, pictures and copied prefixes, up to full slots."""
    rng, lengths, logits = random.Random(0), [0] * SLOTS, []
    (_, picture), *_ = picture_row(TINY, served.encode).media
    for _ in range(40):
        slot, source = rng.randrange(SLOTS), rng.randrange(SLOTS)
        lengths[slot] = max(lengths[source] - rng.randrange(4), 0)
        served.keep(slot, source, lengths[slot])
        rows = []
        for slot in rng.sample(range(SLOTS), rng.randint(1, SLOTS)):
            if count := min(rng.choice([1, 1, 1, 2, 20]), CONTEXT - lengths[slot]):
                media = [(3, picture), (12, picture[::-1])] if count == 20 else []
                ids = rng.choices(range(256), k=count)
                rows.append(Row(slot, lengths[slot], ids, rng.randint(0, min(count, 3)), media))
                lengths[slot] += count
        logits += [found for _, found in sorted(served.run(rows).items())]
    assert CONTEXT in lengths
    return np.concatenate(logits)


@either_gpu
@pytest.mark.parametrize(
    ("options", "on_device"),
    [
        ({}, "vision embedding first second head"),
        ({"decoder": ON_CPU, "vision": ON_CUDA}, "vision"),
        ({"embedding": ON_CPU, "second": ON_CPU}, "vision first head"),
        ({"decoder": ON_CPU, "embedding": ON_CUDA, "second": ON_CUDA}, "embedding second"),
    ],
)
def test_stages_anywhere_give_what_the_host_gives(fp16, gpu, tmp_path, options, on_device):
    served = open_runner(in_two_halves(fp16, tmp_path, **options))
    placed = [
        part.session for part in [served._vision, *served._pipeline.stages] if part.session.device == gpu
    ]
    assert [session.key.rpartition(".")[2] for session in placed] == on_device.split()
    on_host = open_runner(tmp_path, "cpu")
    assert not any(stage.session.device for stage in on_host._pipeline.stages)
    np.testing.assert_allclose(play(served), play(on_host), rtol=0, atol=0.05 if gpu.kind == "cuda" else 0)


@either_gpu
def test_only_the_wanted_logits_leave_the_device(fp16, gpu, monkeypatch):
    served, fetched, fetch = open_runner(fp16), [], tensors.DeviceTensor.numpy
    monkeypatch.setattr(tensors.DeviceTensor, "numpy", lambda self: fetched.append(self.shape) or fetch(self))
    served.run([Row(0, 0, [5] * 9, 2, [(1, np.ones((4, HIDDEN), np.float32))]), Row(2, 0, [6] * 4, 0)])
    served.keep(1, 0, 7)
    served.run([Row(1, 7, [7], 0)])
    assert fetched == [(1, 2, VOCABULARY)]


def test_a_slots_last_token_beside_a_long_chunk(fp16):
    served, last = open_runner(fp16, "cpu"), Row(0, CONTEXT - 1, [6], 1)
    served.run([Row(0, 0, [5] * last.start, 0)])
    np.testing.assert_array_equal(served.run([last, Row(1, 0, [7] * 20, 1)])[0], served.run([last])[0])


def test_a_single_foreign_graph_on_a_device(foreign_folders, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "free_bytes", lambda _: 1 << 26)
    found = []
    for device in ("cuda", "cpu"):
        served = open_runner(foreign_folders / "int4", device, context_length=32)
        first = served.run([Row(0, 0, [5, 6, 7, 8], 2)])
        served.keep(2, 0, 3)
        second = served.run([Row(0, 4, [9], 0), Row(2, 3, [9], 1)])
        found.append(np.concatenate([first[0], second[2]]))
    np.testing.assert_array_equal(*found)


def test_the_cache_is_sized_from_what_is_free_on_the_device(fp16, gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda, "free_bytes", lambda _: 10 * CONTEXT * TOKEN_BYTES)
    half_on_host = in_two_halves(fp16, tmp_path, first=ON_CPU)
    whole, half = (open_runner(f, max_sequences=None).traits.limits.num_slots for f in (fp16, half_on_host))
    assert 5 < whole < 10 and half in (2 * whole, 2 * whole + 1)


def test_stages_that_share_a_cache_must_share_a_device(fp16, gpu, tmp_path):
    config = json.loads((shutil.copytree(fp16, tmp_path / "copy") / "genai_config.json").read_text())
    (stages,) = config["model"]["decoder"]["pipeline"]
    stages["again"] = stages["transformer"] | {"session_options": ON_CPU}
    (tmp_path / "copy/genai_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"again\.session_options\.provider_options.*another device"):
        open_runner(tmp_path / "copy")


@either_gpu
def test_an_export_for_the_cpu_stays_there(gpu):
    assert set(open_runner(TINY)._pipeline.kv_homes.values()) == {None}


def test_heavy_operators_that_were_left_to_the_cpu_are_noticed():
    def check(name):
        graph = sessions.Graph(filename=f"{name}.onnx", session_options=cuda.SESSION_ENTRIES)
        cuda.refuse_fallback(sessions.Session(TINY, graph, name, "cpu").runtime, graph.filename)

    check("embedding")
    with pytest.raises(StartupError, match=r"CUDA cannot run .* of transformer\.onnx"):
        check("transformer")


@pytest.mark.gpu
@needs_provider
def test_an_export_for_the_cpu_is_refused_on_cuda():
    with pytest.raises(StartupError, match="CUDA cannot run the GroupQueryAttention"):
        open_runner(TINY, "cuda")


@pytest.mark.parametrize(
    ("engine", "precision", "has_bf16", "paths"),
    [
        ("auto", "auto", True, "torch-bf16 cuda, torch-fp32 cuda"),
        ("auto", "auto", False, "torch-fp16 cuda, torch-fp32 cuda"),
        ("auto", "fp16", True, "torch-fp16 cuda"),
        ("auto", "int8", True, "onnx-int8 cuda"),
        ("auto", "int4", True, "onnx-int4 cuda"),
        ("onnx", "auto", False, "onnx-fp16 cuda, onnx-fp32 cpu"),
        ("onnx", "fp32", False, "onnx-fp32 cpu"),
    ],
)
def test_candidates_on_a_gpu(engine, precision, has_bf16, paths):
    found = candidates(EngineOptions(engine=engine, precision=precision), Gpu(has_bf16))
    assert [f"{path} {path.device}" for path in found] == paths.split(", ")


def test_exports_are_kept_apart_and_fp32_never_runs_on_cuda(checkpoint, tmp_path, monkeypatch, caplog):
    def child(function, _, folder, *arguments):
        if "gate" in function:
            return Verdict(divergence=1, agreement=0, positions=1)
        return (folder / "made").write_text(" ".join(arguments))

    def prepare(gpu, **options):
        options = EngineOptions(engine="onnx", data_dir=tmp_path, **options)
        folder, chosen = choosing.prepare(checkpoint, options, gpu)
        return (folder / "made").read_text(), chosen.device

    monkeypatch.setattr(choosing, "run_in_child", child)
    assert prepare(None, precision="int4") == ("int4 fp32", "cpu")
    assert prepare(Gpu(False), precision="int4") == ("int4 fp16", "cuda")
    assert prepare(Gpu(False)) == ("fp32 fp32", "cpu") and "Running on the CPU" in caplog.text
    for precision in ("auto", "fp32"):
        with pytest.raises(StartupError, match="no attention in fp32 on CUDA"):
            prepare(Gpu(False), device="cuda", precision=precision)
    result = sightserve("export", checkpoint, tmp_path / "out", "--device", "cuda", "--precision", "fp32")
    assert result.returncode == 1 and "no attention in fp32 on CUDA" in result.stderr
    choosing.export(checkpoint, tmp_path / "out", EngineOptions(device="cuda"))
    assert (tmp_path / "out/made").read_text() == "fp16 fp16"


@pytest.mark.gpu
@needs_provider
def test_phi_in_int4_gives_on_cuda_what_it_gives_on_the_cpu(phi_checkpoints, tmp_path):
    write_folder(phi_checkpoints["3.5"], tmp_path, "int4", "fp16")
    ids, found = list(range(1000, 1300)), []
    for device in ("cuda", "cpu"):
        served = open_runner(tmp_path, device, context_length=512)
        steps = [
            served.run([Row(0, 0, ids, 2), Row(2, 0, ids[:40], 2, long_rope=True)]),
            served.run([Row(0, 300, [7], 1), Row(2, 40, [8], 1, long_rope=True)]),
        ]
        found.append(np.concatenate([step[slot] for step in steps for slot in (0, 2)]))
    np.testing.assert_allclose(*found, rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("variant", "device"),
    [on_gpu("3", "cuda"), on_gpu("3.5", "cuda"), pytest.param("3.5", "cpu", marks=pytest.mark.exhaustive)],
)
def test_the_phi_goldens_in_fp16(shared, phi_checkpoints, serve, variant, device):
    root = shared / "phi3v"
    cases = [
        case for case in json.loads((root / "golden.json").read_text())["cases"] if case["variant"] == variant
    ]
    options = ["--engine", "onnx", "--precision", "fp16", "--device", device, "--max-sequences", SLOTS]
    with serve(phi_checkpoints[variant], *options, "--context-length", 6144) as server:
        for case in cases:
            reply = server.ask(with_inline_images(case["messages"], root), logprobs=True, top_logprobs=20)
            assert (reply.system_fingerprint, reply.usage.prompt_tokens) == (
                "onnx-fp16",
                case["prompt_tokens"],
            )
            entries = reply.choices[0].logprobs.content
            for step, entry, token in zip(case["top_logprobs"], entries, token_bytes(reply), strict=True):
                found = {bytes(other.bytes): other.logprob for other in reversed(entry.top_logprobs)}
                for expected in step:
                    assert found[bytes(expected["bytes"])] == pytest.approx(expected["logprob"], abs=0.05)
                if token != bytes(step[0]["bytes"]):
                    break  # a near tie, after which the answers part
