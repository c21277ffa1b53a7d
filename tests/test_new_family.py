"""The manual's example of a native family takes one module and one line, and nothing else."""

import shutil
from pathlib import Path

import pytest
import tiny_vlms
from test_general import CONVERSATIONS, ask, assert_same

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("engine", ["torch", pytest.param("onnx", marks=pytest.mark.exhaustive)])
def test_the_example_answers_as_transformers_does(serve, tmp_path, monkeypatch, engine):
    for folder in "engines", "server", "configs":
        shutil.copytree(ROOT / folder, tmp_path / "sightserve" / folder)
    families = tmp_path / "sightserve/engines/families"
    shutil.copy(ROOT / "docs/examples/llava.py", families)
    with (families / "__init__.py").open("a") as registry:
        registry.write('from sightserve.engines.families.llava import Llava\nFAMILIES["llava"] = Llava\n')
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    reference = tiny_vlms.save_tiny_vlm(tiny_vlms.llava, tmp_path / "model")
    with serve(reference.folder, "--engine", engine, "--precision", "fp32") as server:
        reply = ask(server, CONVERSATIONS[0])
    assert reply.system_fingerprint == f"{engine}-fp32"
    assert_same(reply, reference, CONVERSATIONS[0])
