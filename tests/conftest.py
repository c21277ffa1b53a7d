"""Models for the tests."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from chat_formats import llama3_tokenizer, save_text_model
from puppet import Puppet
from serving import Server, sightserve

from sightserve.engines.families import family_of
from sightserve.engines.model_files import locate

SHARED = Path(__file__).resolve().parents[2] / "shared"

# A run started in the background ignores Ctrl-C, and so would the commands that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """The other tests are about the CPU's paths, and their servers would each claim most of a GPU."""
    if "gpu" not in config.option.markexpr or "not gpu" in config.option.markexpr:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, and -m gpu")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "phi3v").is_dir():
        pytest.skip("needs the reference material in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def smolvlm(data_dir):
    return locate("HuggingFaceTB/SmolVLM-256M-Instruct", data_dir)


@pytest.fixture(scope="session")
def smollm(data_dir):
    return locate("HuggingFaceTB/SmolLM2-135M-Instruct", data_dir)


@pytest.fixture(scope="session")
def vocabulary(smolvlm):
    return family_of(smolvlm).vocabulary(49280)


@pytest.fixture(scope="session")
def llama3(pytestconfig, tmp_path_factory):
    """Llama 3's settings, without weights."""
    return save_text_model(
        tmp_path_factory.mktemp("llama3"), llama3_tokenizer(pytestconfig.cache.mkdir("llama3"))
    )


@pytest.fixture(scope="session")
def llama3_vocabulary(llama3):
    return family_of(llama3).vocabulary(128256)


@pytest.fixture(scope="session")
def phi_checkpoints(shared, tmp_path_factory):
    """Seeded Phi-3-Vision checkpoints, by variant."""
    folders = {variant: tmp_path_factory.mktemp("phi") for variant in ("3", "3.5")}
    for variant, folder in folders.items():
        script = shared / "phi3v" / "make_checkpoint.py"
        subprocess.run([sys.executable, script, folder, "--variant", variant], check=True)
    return folders


@pytest.fixture(scope="session")
def foreign_folders(shared, pytestconfig):
    """ONNX folders from onnxruntime-genai's builder, each with that runtime's own answers."""
    folder = pytestconfig.cache.mkdir("foreign-onnx")
    subprocess.run([sys.executable, shared / "onnx" / "make_foreign_models.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def serve(data_dir):
    return lambda *arguments: Server(*arguments, "--data-dir", data_dir)


@pytest.fixture(scope="session")
def server(serve):
    """With default settings."""
    with serve() as server:
        yield server


@pytest.fixture(scope="session")
def puppet(smolvlm, vocabulary):
    with Puppet(smolvlm, vocabulary) as puppet:
        yield puppet


@pytest.fixture(scope="session")
def small_export(tmp_path_factory, smollm):
    """A tiny seeded Llama, and its fp32 export."""
    from tiny_models import save_tiny_model

    root = tmp_path_factory.mktemp("small")
    save_tiny_model("llama", smollm, root / "checkpoint")
    assert sightserve("export", root / "checkpoint", root / "onnx", "--precision", "fp32").returncode == 0
    return root
