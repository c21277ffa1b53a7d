"""Starts that go wrong: what is said, what is left behind, and what a model's files may reach."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numba
import onnx
import psutil
import pytest
import torch
from mock_hub import MEMBER, MockHub, files_of
from serving import COMMAND, wait_until

from sightserve.engines import cgroups, devices, loading, memory, processor, whole_folders
from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import TOOL_TEMPLATE, weight_files
from sightserve.engines.onnx import runner, sessions
from sightserve.engines.onnx.runner import OnnxRunner
from sightserve.engines.options import EngineOptions
from sightserve.engines.preparation import choosing
from sightserve.engines.preparation.child import run_in_child
from sightserve.engines.torch.int8.kernel_cache import with_checked_cache

EXPORT = Path(__file__).parent / "stored/export-format-1"
WEIGHTS = "transformer.onnx.data"
JARGON = re.compile(r"Traceback|Error|Errno|Warning|Root=|Request ID|snapshot|/api/|onnxruntime::")


class User:
    """Runs the command with a hub, a home and a data folder of the test's own."""

    def __init__(self, hub, folder):
        self.folder, self.data = folder, folder / "data"
        self.environment = hub.environment(folder / "hf")
        self.environment |= {"SIGHTSERVE_DATA_DIR": str(self.data), "SIGHTSERVE_PORT": "0"}

    @contextmanager
    def running(self, *arguments, **environment):
        with subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stderr=subprocess.PIPE,
            text=True,
            cwd=self.folder,
            env=self.environment | environment,
            start_new_session=True,
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)

    def refusal(self, *arguments, **environment):
        with self.running(*arguments, **environment) as process:
            return refusal_of(process)

    def serves(self, *arguments, **environment):
        with self.running("serve", *arguments, **environment) as process:
            return log_until("Serving", process)

    def leftovers(self):
        return [path for pattern in ("*.incomplete", ".*.partial*") for path in self.folder.rglob(pattern)]


def log_until(words, process):
    log = ""
    while words not in log:
        line = process.stderr.readline()
        assert line, log
        log += line
    return log


def refusal_of(process):
    log = ""
    for line in process.stderr:
        log += line
        assert "Serving" not in line, log
    assert process.wait() == 1 and not JARGON.search(log) and log.count("sightserve: ") == 1, log
    return log.splitlines()[-1].removeprefix("sightserve: ")


@pytest.fixture
def hub():
    with MockHub() as hub:
        hub.repositories = {
            "acme/tiny": files_of(EXPORT),
            "acme/gated": files_of(EXPORT),
            "acme/nested": files_of(EXPORT, "cpu/int4/"),
            "acme/pickled": {"config.json": b"{}", "pytorch_model.bin": b"", "modeling.py": b""},
        }
        yield hub


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXPORT, tmp_path / "model")


@pytest.mark.parametrize(
    ("model", "environment", "sentence"),
    [
        ("acme/typo", {}, "neither a folder here nor a model on Hugging Face: check the spelling"),
        ("acme/nested/gpu", {}, "has no folder gpu: try acme/nested/cpu/int4."),
        ("acme/pickled", {}, "holds neither safetensors weights nor an ONNX model"),
        ("acme/gated", {}, "/acme/gated, then set HF_TOKEN"),
        ("acme/gated", {"HF_TOKEN": "hf_stranger"}, "your token has no access to it: ask for that at"),
        ("acme/tiny", {"HF_HUB_OFFLINE": "1"}, "while HF_HUB_OFFLINE is set"),
        ("acme/tiny/../..", {}, "is not a preset, a folder or a Hugging Face id"),
    ],
)
def test_a_model_that_cannot_be_had(user, model, environment, sentence):
    assert sentence in user.refusal("export", model, "out", **environment)


def test_a_url_is_never_fetched(user, hub):
    assert "not loaded from URLs" in user.refusal("serve", f"{hub.url}/acme/tiny") and not hub.requests


def test_a_hub_that_is_away_matters_only_without_a_copy(user, hub):
    hub.outage = 503
    assert "(status 503): try again later" in user.refusal("export", "acme/gated", "out")
    hub.outage = "hanging up"
    assert "check the network" in user.refusal("serve", "acme/gated")
    hub.outage = None
    assert "earlier" not in user.serves("acme/gated", HF_TOKEN=MEMBER)
    shutil.rmtree(user.data / "downloads")
    hub.outage = "silent"
    log = user.serves("acme/gated", HF_HUB_ETAG_TIMEOUT="1")
    assert "Using the copy downloaded earlier" in log and not JARGON.search(log)


def test_an_earlier_releases_download_serves_offline(user):
    shutil.copytree(EXPORT, user.data / "downloads/acme/tiny")
    user.serves("acme/tiny", HF_HUB_OFFLINE="1")


def test_a_template_for_tools_is_fetched_but_a_copy_without_it_is_whole(user, hub):
    def located():
        script = "import sys, pathlib, sightserve.engines.model_files as m; "
        script += "print(end=str(m.locate('acme/nested/cpu/int4', pathlib.Path(sys.argv[1]))))"
        command = [sys.executable, "-c", script, user.data]
        return Path(subprocess.check_output(command, env=user.environment, text=True))

    hub.repositories["acme/nested"][f"cpu/int4/{TOOL_TEMPLATE}"] = b"For tools"
    assert (located() / TOOL_TEMPLATE).read_text() == "For tools"
    shutil.rmtree(user.data)
    (link,) = user.folder.rglob(TOOL_TEMPLATE)
    link.unlink()
    user.environment["HF_HUB_OFFLINE"] = "1"
    assert files_of(located()) == files_of(EXPORT)


def test_a_full_disk(user, tmp_path):
    (disk := tmp_path / "hf").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        sentence = user.refusal("export", "acme/tiny", "out")
        assert "no space left" in sentence and "set HF_HOME" in sentence and not user.leftovers()
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_interrupted_downloads_are_not_served_and_leave_nothing(user, hub):
    hub.stalls_in = f"cpu/int4/{WEIGHTS}"
    model = "acme/nested/cpu/int4"
    for sent, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        hub.has_stalled.clear()
        with user.running("export", model, "out") as process:
            assert hub.has_stalled.wait(60)
            os.killpg(process.pid, sent)
            assert process.wait(60) == status and "Traceback" not in process.stderr.read()
    assert user.leftovers() and "HF_HUB_OFFLINE" in user.refusal("serve", model, HF_HUB_OFFLINE="1")
    hub.stalls_in = None
    with user.running("serve", model) as first, user.running("serve", model) as second:
        log_until("Serving", first), log_until("Serving", second)
    (copy,) = (user.data / "downloads").iterdir()
    assert files_of(copy) == files_of(EXPORT) and not user.leftovers()


def test_an_update_that_is_cut_off_leaves_the_old_model_whole(user, hub):
    assert "already an ONNX model" in user.refusal("export", "acme/tiny", "out")
    shutil.rmtree(user.data)
    hub.repositories["acme/tiny"] |= {"config.json": b"newer", WEIGHTS: b"newer weights"}
    hub.cuts = WEIGHTS
    log = user.serves("acme/tiny")
    assert (
        "Using the copy downloaded earlier" in log and "check the network" in log and not JARGON.search(log)
    )
    (copy,) = (user.data / "downloads").iterdir()
    assert files_of(copy) == files_of(EXPORT) and not user.leftovers()


def test_exports_that_are_interrupted_or_race_for_one_folder(user, small_export):
    arguments = ("export", small_export / "checkpoint", "out", "--precision", "fp32")
    with user.running(*arguments) as process:
        log_until("Exporting", process)
        wait_until(psutil.Process(process.pid).children)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and not list(user.folder.iterdir())
    with user.running(*arguments) as killed:
        log_until("Exporting", killed)
        os.killpg(killed.pid, signal.SIGSTOP)
        (user.folder / ".out.partial/half").touch()
        with user.running(*arguments) as first, user.running(*arguments) as second:
            log_until("Waiting", first), log_until("Waiting", second)
            os.killpg(killed.pid, signal.SIGKILL)
            winner, loser = sorted([first, second], key=lambda process: process.wait(600))
            assert winner.returncode == 0 and "already exists" in refusal_of(loser)
    assert os.listdir(user.folder) == ["out"]  # noqa: PTH208
    assert files_of(user.folder / "out") == files_of(small_export / "onnx")


def test_a_kept_folder_is_on_the_disk_before_it_has_its_name_and_clears_what_was_abandoned(
    tmp_path, monkeypatch
):
    flushed = []
    monkeypatch.setattr(os, "fsync", lambda number: flushed.append(Path(f"/proc/self/fd/{number}").resolve()))
    (tmp_path / ".abandoned.partial").mkdir()

    def fill(partial):
        (partial / "file").touch()
        whole_folders.kept_folder(tmp_path / "other", lambda folder: (folder / "file").touch())

    whole_folders.kept_folder(tmp_path / "new", fill)
    assert {tmp_path / ".new.partial/file", tmp_path / ".new.partial"} <= set(flushed)
    assert sorted(tmp_path.iterdir()) == [tmp_path / "new", tmp_path / "other"]


def test_cached_kernels_that_are_damaged_or_another_versions_are_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))  # which Numba reads again whenever it compiles
    numba.config.reload_config()

    def start(version):
        kernel = with_checked_cache(numba.njit(cache=True)(lambda: version))
        return kernel(), bool(kernel.stats.cache_hits)

    assert [start(1), start(2), start(1)] == [(1, False), (2, False), (1, True)]
    shutil.copyfile(*sorted(tmp_path.rglob("*.nbc")))
    assert start(2) == (2, False)
    for pattern in ("*.nbc", "*.nbi"):
        for path in tmp_path.rglob(pattern):
            os.truncate(path, 10)
        assert [start(1), start(1)] == [(1, False), (1, True)]


def test_weights_that_cannot_fit_are_refused_before_loading(user, folder):
    too_much = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) + 2
    os.truncate(folder / WEIGHTS, too_much)  # sparse
    assert "can be had here: use a smaller model or more memory" in user.refusal("serve", folder)

    (folder / "genai_config.json").unlink()
    matrix = {"dtype": "BF16", "shape": [too_much // 2, 1], "data_offsets": [0, too_much]}
    header = json.dumps({"model.layers.0.mlp.up_proj.weight": matrix}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(folder / "model.safetensors", 8 + len(header) + too_much)
    assert "GB of memory in int8" in user.refusal("serve", folder, "--engine", "onnx")
    assert "in fp32" in user.refusal("export", folder, "out", "--precision", "fp32")


@pytest.mark.parametrize(
    ("group", "files"),
    [
        ("0::/pod/own", {"pod/memory.max": 10**9, "pod/own/memory.max": "max", "other/memory.max": 1}),
        ("4:memory:/seen/from/the/host", {"memory/memory.limit_in_bytes": 10**9}),
    ],
)
def test_the_limit_is_the_cgroups_and_the_swap(tmp_path, monkeypatch, group, files):
    for name, value in (files | {"own": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(cgroups, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=5 * 10**8))
    memory.require_room(1.5e9, "bf16")
    with pytest.raises(StartupError, match=r"1\.6 GB of memory in bf16, and only 1\.5 GB"):
        memory.require_room(1.6e9, "bf16")


def test_a_kv_cache_that_cannot_be_mapped(user):
    assert "Memory ran out while loading" in user.refusal("serve", EXPORT, "--max-sequences", 10**12)


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("fail", "kind"),
    [
        (lambda *_: bytearray(1 << 60), "Memory"),
        (lambda *_: torch.empty(1 << 58), "Memory"),
        (raising(RuntimeError("Exception during initialization: std::bad_alloc")), "Memory"),
        (raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")), "The GPU's memory"),
    ],
)
def test_each_librarys_way_of_running_out(monkeypatch, fail, kind):
    monkeypatch.setattr(sessions.ort, "InferenceSession", lambda *_, **__: fail())
    with pytest.raises(StartupError, match=f"^{kind} ran out while loading the model: free some"):
        loading.load_model(EngineOptions(model=str(EXPORT)))


def test_a_preparation_that_is_killed_does_not_move_up_a_precision(user, small_export):
    with user.running("serve", small_export / "checkpoint", "--engine", "onnx", "--device", "cpu") as process:
        log_until("Exporting in int8", process)
        (engine,) = psutil.Process(process.pid).children()
        (child,) = wait_until(lambda: [c for c in engine.children() if "preparation" in c.cmdline()[-1]])
        wait_until(lambda: child.cpu_times().user > 0.1)  # it has taken up its job
        child.kill()
        assert "most likely for lack of memory" in refusal_of(process) and not user.leftovers()


def test_nor_does_one_that_runs_out(small_export, tmp_path, monkeypatch):
    monkeypatch.setattr(choosing, "run_in_child", lambda *_: run_in_child("kv_memory:np.ones", 1 << 58))
    with pytest.raises(StartupError, match="Memory ran out while preparing"):
        choosing.prepare(small_export / "checkpoint", EngineOptions(data_dir=tmp_path), gpu=None)


@pytest.mark.skipif(processor.may_have_gpu(), reason="needs a machine without a GPU")
def test_cuda_that_is_missing(user, small_export, monkeypatch, caplog):
    assert "or use --device cpu" in user.refusal("serve", EXPORT, "--device", "cuda")
    for engine, library in [("auto", "torch"), ("onnx", "ONNX Runtime")]:
        with pytest.raises(StartupError, match=f"{library} finds no CUDA device"):
            loading.load_model(
                EngineOptions(model=str(small_export / "checkpoint"), engine=engine, device="cuda")
            )
    monkeypatch.setattr(processor, "may_have_gpu", lambda: True)
    assert not devices.find_gpu(EngineOptions()) and "Running on the CPU" in caplog.text


@pytest.mark.skipif(processor.may_have_gpu(), reason="needs a machine without a GPU")
def test_cuda_that_is_listed_but_does_not_start(monkeypatch):
    monkeypatch.setattr(runner, "has_cuda", lambda: True)
    monkeypatch.setattr(sessions.ort, "get_available_providers", lambda: [sessions.CUDA, sessions.CPU])
    with pytest.raises(StartupError, match="could not start CUDA"), pytest.warns(UserWarning):
        OnnxRunner(EXPORT, EngineOptions(device="cuda"))


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_stays_inside_the_folder(folder, capfd, way):
    outside = (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    if way == "link":
        (folder / WEIGHTS).symlink_to(outside)
    else:
        graph = onnx.load(folder / "transformer.onnx", load_external_data=False)
        for entry in (entry for tensor in graph.graph.initializer for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = str(outside) if way == "absolute" else f"../{WEIGHTS}"
        (folder / "transformer.onnx").write_bytes(graph.SerializeToString())
    with pytest.raises(StartupError, match="keeps weights outside its folder"):
        OnnxRunner(folder, EngineOptions())
    assert "onnxruntime" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"filename": "../model/vision.onnx"},
        {"session_options": {"custom_ops_library": "ops.so"}},
        {"session_options": {"enable_profiling": "profile"}},
        {"session_options": {"session.collect_node_memory_stats_to_file": "../stats"}},
        {"session_options": {"session.debug_layout_transformation": "1"}},
        {"session_options": {"config_entries": {"session.node_partition_config_file": "../nodes"}}},
        {"session_options": {"provider_options": [{"cpu": {"trt_extra_plugin_lib_paths": "ops.so"}}]}},
        {"run_options": {"dump_dir": ".."}},
    ],
)
def test_a_config_names_no_other_files(folder, monkeypatch, settings):
    monkeypatch.chdir(folder.parent)
    config = json.loads((folder / "genai_config.json").read_text())
    config["model"]["vision"] |= settings
    (folder / "genai_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"'model\.vision\..*(must stay inside|name or write files)"):
        OnnxRunner(folder, EngineOptions())


def test_a_checkpoint_is_safetensors_inside_its_folder(folder):
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(StartupError, match="safetensors files only"):
        weight_files(folder)
    (outside := folder.parent / "other.safetensors").touch()
    for name in ("../other.safetensors", str(outside), 7):
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": name}}))
        with pytest.raises(StartupError, match="only files inside"):
            weight_files(folder)


def test_a_download_takes_no_code_and_reports_nothing(user, hub):
    hub.repositories["acme/tiny"] |= {"modeling.py": b"", "pytorch_model.bin": b"", "ops.so": b""}
    user.refusal("export", "acme/tiny", "out", HF_HUB_DISABLE_TELEMETRY="0", DO_NOT_TRACK="0")
    assert {path.split("/")[-1] for path, _ in hub.requests if "/resolve/" in path} == set(files_of(EXPORT))
    assert all("/acme/tiny" in path and "torch" not in agent for path, agent in hub.requests)


def test_onnx_runtime_is_imported_only_with_its_telemetry_off():
    """The import is stopped, so that nothing is sent even if this fails."""
    script = """
import os, sys
def stop_at_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ["ORT_DISABLE_TELEMETRY"], flush=True)
        os._exit(0)
sys.addaudithook(stop_at_import)
from sightserve.engines import loading, options
loading.open_runner(None, None, options.EngineOptions(engine="onnx"))
"""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"
