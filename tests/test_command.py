"""The command: settings, exports, and the life of its processes."""

import os
import socket

import numpy as np
import psutil
import pytest
from serving import Server, logprobs, sightserve

from sightserve.engines.kv_memory import HostKV, KVShape
from sightserve.server.settings import gather_settings, presets


def test_arguments_beat_the_environment_which_beats_the_config_file(tmp_path, monkeypatch):
    config = tmp_path / "config.toml"
    config.write_bytes(
        '\ufeffmodel = "phi-3.5-vision"\r\nport = 1\r\nmax-sequences = 1\r\nstep_tokens = 1\r\n'.encode()
    )
    for name, value in {"CONFIG": config, "PORT": 2, "MAX_SEQUENCES": 2}.items():
        monkeypatch.setenv(f"SIGHTSERVE_{name}", str(value))
    settings = gather_settings({"port": "3", "model": None})
    assert (settings.port, settings.max_sequences, settings.step_tokens) == (3, 2, 1)
    assert settings.model == "microsoft/Phi-3.5-vision-instruct"


def test_every_preset_is_valid():
    assert len({gather_settings({"model": name}).model for name in presets()}) == len(presets()) >= 4


@pytest.mark.parametrize(
    ("arguments", "clue"),
    [
        (["serve", "nonesuch"], "not a preset"),
        (["serve", "--max-sequences", "0"], "max_sequences"),
        (["serve", "--config", "absent.toml"], "absent.toml"),
        (["serve", "."], "config.json"),
        (["serve", "checkpoint", "--context-length", "513", "--precision", "fp32"], "512"),
        (["serve", "onnx", "--engine", "torch"], "cannot run"),
        (["serve", "onnx", "--precision", "int8"], "holds fp32"),
        (["export", "checkpoint", "onnx"], "already exists"),
        (["export", "checkpoint", "new", "--precision", "bf16"], "--engine torch"),
    ],
)
def test_a_bad_start_ends_in_one_sentence(small_export, arguments, clue):
    result = sightserve(*arguments, cwd=small_export, env=os.environ | {"SIGHTSERVE_PORT": "0"})
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert clue in result.stderr.splitlines()[-1]


def test_a_busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in sightserve("serve", "--port", taken.getsockname()[1]).stderr


def test_serving_an_export_loads_no_torch_and_the_server_no_runtime(small_export):
    def libraries(process):
        return " ".join(entry.path for entry in process.memory_maps())

    with Server(small_export / "onnx") as server:
        assert server.ask("Hi").usage.completion_tokens == 8
        assert "onnxruntime" in libraries(server.engine) and "libtorch" not in libraries(server.engine)
        assert "onnxruntime" not in libraries(psutil.Process(server.process.pid))


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("int8", 0.1), pytest.param("int4", 1.0, marks=pytest.mark.exhaustive)]
)
def test_quantised_exports_stay_near_fp32(small_export, tmp_path, precision, tolerance):
    def read(folder):
        with Server(folder) as server:
            reply = server.ask(
                "Hi", {"guided_choice": ["one two three four " * 4]}, max_tokens=99, logprobs=True
            )
            return reply.system_fingerprint, np.array(logprobs(reply))

    assert (
        sightserve("export", small_export / "checkpoint", tmp_path, "--precision", precision).returncode == 0
    )
    (fingerprint, found), (_, expected) = read(tmp_path), read(small_export / "onnx")
    assert fingerprint == f"onnx-{precision}" and 0 < np.abs(found - expected).mean() < tolerance
    assert str(small_export.parent).encode() not in (tmp_path / "transformer.onnx").read_bytes()


def test_kv_memory_follows_the_tokens_held():
    def resident_mb():
        return psutil.Process().memory_info().rss / 2**20

    before = resident_mb()
    kv = HostKV(KVShape(num_layers=1, num_heads=4, head_size=256, item_size=4), 16, 16_001, np.float32)
    for tensor in kv.tensors:
        tensor[1, :, :8192] = 1  # 64 MB in all
    kv.keep(2, 1, 4096)
    assert resident_mb() - before == pytest.approx(96, abs=8)
    kv.keep(1, 1, 1025)
    assert all((tensor[1, :, :1025] == 1).all() and (tensor[2, :, :4096] == 1).all() for tensor in kv.tensors)
    kv.keep(2, 2, 0)
    assert resident_mb() - before == pytest.approx(8, abs=8)
