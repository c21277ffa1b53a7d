"""Run the GPU tests, then time Phi-3.5-Vision at its full size with seeded weights. Needs no network.

    ./run gpu [--no-tests] [--model FOLDER] [OPTIONS OF serve, such as --engine onnx --precision int4]

The seeded checkpoint takes 8.3 GB in the temporary folder, and as much memory while it is made.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from client import Client
from local import Server  # which puts the tests on the path
from seeded_phi import save_seeded_phi
from workloads import WORKLOADS, seeds_for

ROOT = Path(__file__).resolve().parents[1]
# For an H100 in bf16.
TARGETS = {
    "decode": ("tokens_per_s", 250),
    "streams_of_64": ("tokens_per_s", 8000),
    "first_token": ("first_token_s", 0.06),
}
OTHERS = ("sample", "extract", "requery", "crowd")
COUNT = 7


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--model", help="to time in place of the seeded one")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    arguments, options = parser.parse_known_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("This needs a GPU, and torch finds no CUDA device.")

    if not (arguments.no_tests or (ROOT.parent / "shared/phi3v").is_dir()):
        print(
            "Phi's reference outputs are not beside this checkout, so their tests will be skipped.",
            flush=True,
        )
    tests = [sys.executable, "-m", "pytest", "-m", "gpu"]
    status = 0 if arguments.no_tests else subprocess.run(tests, cwd=ROOT).returncode
    with tempfile.TemporaryDirectory() as scratch:
        if not (model := arguments.model):
            (model := Path(scratch) / "phi").mkdir()
            save_seeded_phi(model)
        time_server(model, "--device", arguments.device, "--data-dir", Path(scratch) / "data", *options)
    sys.exit(status)


def time_server(*arguments):
    started = time.monotonic()
    with Server(*arguments, patience=3600) as server:
        facts = {
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
            "torch": torch.__version__,
            "path": server.ask("Hello").system_fingerprint,
            "start_s": round(time.monotonic() - started),
        }
        print(json.dumps(facts), flush=True)
        client = Client(f"{server.url}/v1")
        for name in [*TARGETS, *OTHERS]:
            figures = WORKLOADS[name](client, seeds_for(name, 1, COUNT))
            figures = {key: round(value, 3) for key, value in figures.items() if "fields" not in key}
            target = {"target_" + TARGETS[name][0]: TARGETS[name][1]} if name in TARGETS else {}
            print(json.dumps({"workload": name} | figures | target), flush=True)


if __name__ == "__main__":
    main()
