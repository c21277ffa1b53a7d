"""Threads are sized to what the process may use, not to the machine."""

import os
import subprocess
import sys

import psutil
import pytest
from serving import TINY, Server

from sightserve.engines import cgroups, cores

VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
V1, V2 = "3:cpuset:/\n2:cpu,cpuacct:/docker/own", "0::/pod/own"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads each."""

    def set_up(group, files, affinity=range(16), **environment):
        siblings = {f"cpu{n}/topology/thread_siblings_list": f"{n % 8},{n % 8 + 8}" for n in range(16)}
        for name, value in (files | siblings | {"own": group}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinity))
        monkeypatch.setattr(os, "environ", environment)

    monkeypatch.setattr(cgroups, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cores, "PROCESSORS", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    return set_up


@pytest.mark.parametrize(
    ("group", "files", "affinity", "usable", "threads"),
    [
        (V2, {"pod/own/cpu.max": "max 100000"}, range(16), 16, None),
        (V2, {"pod/own/cpu.max": "600000 100000", "pod/cpu.max": "125000 50000"}, range(16), 3, 3),
        (V2, {"cpu.max": "10000 100000"}, range(16), 1, 1),
        (V2, {"cpu.max": "1200000 100000"}, range(16), 12, None),
        (V2, {"cpu.max": "600000 100000"}, [0, 1, 8, 9], 4, 2),
        (V1, {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, range(16), 2, 2),
        (V1, {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, range(16), 16, None),
    ],
)
def test_quota_and_affinity_bound_the_threads(machine, group, files, affinity, usable, threads):
    machine(group, files, affinity)
    assert (cores.usable_cores(), cores.thread_limit()) == (usable, threads)


@pytest.mark.parametrize(
    ("chosen", "environment", "expected"),
    [
        (None, {}, ["2", "2", "2"]),
        (None, {"OMP_NUM_THREADS": "5,1"}, ["5,1", "5", "5"]),
        (None, {"MKL_NUM_THREADS": "1"}, ["2", "1", "2"]),
        (3, {"OMP_NUM_THREADS": "5", "MKL_NUM_THREADS": "5"}, ["3", "3", "3"]),
    ],
)
def test_the_option_wins_over_variables_and_they_over_the_quota(machine, chosen, environment, expected):
    machine(V2, {"cpu.max": "200000 100000"}, **environment)
    cores.limit_threads(chosen)
    assert [os.environ[name] for name in VARIABLES] == expected


def test_the_option_reaches_onnx_runtime():
    def num_threads(chosen):
        with Server(TINY, "--threads", chosen) as server:
            return server.engine.num_threads()

    assert num_threads(9) - num_threads(1) >= 3 * 8  # each stage has a pool


@pytest.mark.exhaustive
def test_torch_and_numba_obey():
    program = (
        "from sightserve.engines.cores import limit_threads; limit_threads(1); import numba, torch;"
        "print(numba.get_num_threads(), torch.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "1"]
