"""Remakes `locks/` from pyproject.toml, with the newest versions that it allows. Needs uv."""

import os
import subprocess
import tomllib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
# Each lock's extras. The Dockerfile names one after its target and EXTRAS.
LOCKS = {"cpu": ["cpu"], "cpu-ray": ["cpu", "ray"], "cuda": ["gpu"], "cuda-ray": ["gpu", "ray"]}
IN_EVERY_IMAGE = ["media"]
PYTHON, PLATFORM = "3.11", "x86_64-manylinux_2_36"  # the base image's
TORCH_WHEELS = os.environ.get("TORCH_WHEELS", "https://download.pytorch.org/whl/cpu/torch/")


def requirements(extras: list[str]) -> list[str]:
    """With the build's own, so that an image fetches nothing unpinned."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    optional = [line for extra in extras + IN_EVERY_IMAGE for line in project["optional-dependencies"][extra]]
    return sorted([*settings["build-system"]["requires"], *project["dependencies"], *optional])


def heading(extras: list[str]) -> str:
    """It repeats what was asked for, so that a test can tell when the lock is stale."""
    lines = [f"Made by deploy/lock.py for Python {PYTHON} on {PLATFORM}, from:"]
    return "".join(f"# {line}\n" for line in lines + [f"  {line}" for line in requirements(extras)])


def resolve(extras: list[str]) -> list[dict[str, Any]]:
    """As a pylock, which lists only the wheels that fit. Pip's format would list every platform's."""
    command = ["uv", "pip", "compile", "-", "--quiet", "--no-config", "--format", "pylock.toml"]
    command += ["--python-version", PYTHON, "--python-platform", PLATFORM, "--only-binary", ":all:"]
    if "cpu" in extras:
        command += ["--find-links", TORCH_WHEELS]
    output = subprocess.check_output(command, input="\n".join(requirements(extras)), text=True)
    packages: list[dict[str, Any]] = tomllib.loads(output)["packages"]
    if "cpu" in extras and any(package["name"].startswith("nvidia") for package in packages):
        raise SystemExit(f"{TORCH_WHEELS} has no CPU build of the newest torch that pyproject.toml allows.")
    return packages


def pin(package: dict[str, Any]) -> str:
    hashes = sorted(f"--hash=sha256:{wheel['hashes']['sha256']}" for wheel in package["wheels"])
    return f"{package['name']}=={package['version']} {' '.join(hashes)}\n"


if __name__ == "__main__":
    for name, extras in LOCKS.items():
        (ROOT / f"deploy/locks/{name}.txt").write_text(heading(extras) + "".join(map(pin, resolve(extras))))
