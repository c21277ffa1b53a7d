"""What gets installed, and what is said when a part is missing."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sightserve.engines import extras
from sightserve.engines.errors import StartupError
from sightserve.engines.onnx import runner
from sightserve.engines.options import EngineOptions

ROOT = Path(__file__).parents[1]
OUR_EXTRAS = r"sightserve\[cpu\] or sightserve\[gpu\]"
REMOVAL = "pip uninstall onnxruntime onnxruntime-gpu"

# A package is a file in .venv that holds its version. No index has the CPU build of torch unless it is named.
PIP = """#!/bin/bash
cd "$(dirname "$0")/.."
case "$*" in
  show*) cat "$2" ;;
  uninstall*) rm "${@:3}" ;;
  *+cpu*--find-links*) echo "Version: 2.13.0+cpu" >torch ;;
  *+cpu*) exit 1 ;;
  *) [ -e torch ] || echo "Version: 2.13.0" >torch
     [[ $* != *gpu[],]* ]] || echo "Version: 1" >onnxruntime-gpu
     [[ $* != *cpu[],]* && $* != *,dev[],]* ]] || echo "Version: 1" >onnxruntime ;;
esac
"""


def test_a_wheel_of_what_the_dockerfile_copies_holds_every_file(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for names in re.findall(r"^COPY ([^-].*) \S+$", (ROOT / "Dockerfile").read_text(), re.MULTILINE):
        assert {f"!{name}" for name in names.split()} <= set((ROOT / ".dockerignore").read_text().split())
        subprocess.run(["cp", "--archive", "--parents", *names.split(), source], cwd=ROOT, check=True)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)

    def files(root):
        paths = (path for name in ("configs", "engines", "server") for path in (root / name).rglob("[!.]*.*"))
        return {path.relative_to(root) for path in paths if path.parent.name != "__pycache__"}

    assert files(site / "sightserve") == files(ROOT)
    assert (site / "bin/sightserve").exists()


def test_run_takes_cuda_only_where_there_is_a_driver(tmp_path):
    venv = tmp_path / ".venv"
    (venv / "bin").mkdir(parents=True)
    for name in ("run", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)

    def run(command, has_driver):
        driver = f"#!/bin/sh\nexit {int(not has_driver)}"
        programs = {"pip": PIP, "nvidia-smi": driver, "sightserve": "#!/bin/sh", "pytest": "#!/bin/sh"}
        for name, text in programs.items():
            (venv / "bin" / name).write_text(text)
            (venv / "bin" / name).chmod(0o755)
        subprocess.run([tmp_path / "run", command], env={"PATH": f"{venv}/bin:{os.defpath}"}, check=True)
        return (venv / "torch").read_text().split()[1], *(path.name for path in venv.glob("onnxruntime*"))

    assert run("serve", has_driver=False) == ("2.13.0+cpu", "onnxruntime")
    assert run("serve", has_driver=True) == ("2.13.0", "onnxruntime-gpu")
    assert run("test", has_driver=False) == ("2.13.0", "onnxruntime-gpu")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(*wheels, has_files=True):
        (tmp_path / "onnxruntime").mkdir()
        if has_files:
            (tmp_path / "onnxruntime/__init__.py").touch()
        for wheel in wheels:
            (tmp_path / f"{wheel}-1.32.0.dist-info").mkdir()
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        monkeypatch.delitem(sys.modules, "onnxruntime")

    return install


@pytest.mark.parametrize(
    ("wheels", "remedy"), [([], "Install"), (["onnxruntime_gpu"], f"{REMOVAL}.*install")]
)
def test_a_missing_runtime_names_the_extras(install, wheels, remedy):
    install(*wheels, has_files=False)
    with pytest.raises(StartupError, match=f"{remedy} {OUR_EXTRAS}"):
        extras.require_onnx_runtime()


@pytest.mark.parametrize(
    ("wheels", "words"),
    [
        (["onnxruntime"], rf"its CPU wheel.*{REMOVAL}.*sightserve\[gpu\]"),
        (["onnxruntime", "onnxruntime_gpu"], rf"overwrite each other.*{REMOVAL}.*sightserve\[gpu\]"),
        (["onnxruntime_gpu"], "device: check the NVIDIA driver, or"),
    ],
)
def test_cuda_that_is_missing_is_blamed_on_the_right_part(install, monkeypatch, caplog, wheels, words):
    install(*wheels)
    monkeypatch.setattr(runner, "has_cuda", lambda: False)
    extras.require_onnx_runtime()
    assert (REMOVAL in caplog.text) == (len(wheels) == 2)
    with pytest.raises(StartupError, match=words):
        runner.runs_on_cuda(EngineOptions(device="cuda"))
