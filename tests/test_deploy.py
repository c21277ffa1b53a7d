"""The Dockerfile and deploy/, held against the real server. No container is run."""

import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml
from packaging.requirements import Requirement
from serving import TINY, free_port, wait_until

from sightserve.server.serving import LAST_WORDS_SECONDS
from sightserve.server.settings import ENVIRONMENT_PREFIX, Settings, gather_settings, presets

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
DASHBOARD = DEPLOY / "monitoring/grafana/dashboards/sightserve.json"
SCALING = DEPLOY / "kubernetes/pool/scaling.yaml"
LOCK = runpy.run_path(DEPLOY / "lock.py")
KEY = "the-key"
QUESTION = {"model": TINY.name, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
STOPPING_SECONDS = Settings().drain_seconds + LAST_WORDS_SECONDS


def program(name):
    return shutil.which(name) or pytest.skip(f"needs {name}")


def documents(path):
    return list(yaml.safe_load_all(path.read_text()))


def exec_form(instruction):
    return json.loads(re.search(rf"^{instruction} .*?(\[.*)", DOCKERFILE, re.MULTILINE)[1])


@contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


class Container:
    """The image's own command and settings, on loopback and with this environment's packages."""

    def __init__(self, folder, **settings):
        self.port = free_port()
        self.environment = os.environ | dict(re.findall(rf"({ENVIRONMENT_PREFIX}\w+)=(\S+)", DOCKERFILE))
        self.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        ours = {"host": "127.0.0.1", "port": self.port, "data_dir": folder, "api_key": KEY, "model": TINY}
        self.environment |= {ENVIRONMENT_PREFIX + name.upper(): str(value) for name, value in ours.items()}
        self.environment |= settings
        headers = {"authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", headers=headers, timeout=60)

    def check_health(self):
        program("wget")
        return subprocess.run(exec_form("HEALTHCHECK"), env=self.environment).returncode

    @contextmanager
    def running(self):
        command = exec_form("ENTRYPOINT") + exec_form("CMD")
        command = command if shutil.which(command[0]) else command[command.index("--") + 1 :]
        with running(command, env=self.environment) as process, self.http:
            wait_until(lambda: process.poll() is not None or self.check_health() == 0)
            yield process


def queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    shown = [target["expr"] for panel in panels for target in panel["targets"]]
    return shown + [trigger["metadata"]["query"] for trigger in documents(SCALING)[1]["spec"]["triggers"]]


@pytest.mark.parametrize(("name", "extras"), LOCK["LOCKS"].items())
def test_the_locks_agree_with_pyproject(name, extras):
    lock = (DEPLOY / f"locks/{name}.txt").read_text()
    heading = "".join(re.findall(r"^#.*\n", lock, re.MULTILINE))
    assert heading == LOCK["heading"](extras), "run deploy/lock.py"
    lines = lock.removeprefix(heading).splitlines()
    pins = dict(re.fullmatch(r"(\S+)==(\S+)(?: --hash=sha256:\w{64})+", line).groups() for line in lines)
    for wanted in map(Requirement, LOCK["requirements"](extras)):
        assert pins[wanted.name] in wanted.specifier
    assert sum(name.startswith("onnxruntime") for name in pins) == 1
    assert any(name.startswith("nvidia") for name in pins) == ("triton" in pins) == ("gpu" in extras)


def test_the_images_command_with_the_pools_settings(tmp_path):
    patch = documents(DEPLOY / "kubernetes/pool/kustomization.yaml")[0]["patches"][0]["patch"]
    (server,) = yaml.safe_load(patch)["spec"]["template"]["spec"]["containers"]
    container = Container(tmp_path, **{entry["name"]: entry["value"] for entry in server["env"]})
    assert container.check_health() == 1
    with container.running() as process:
        http = container.http
        assert http.post("/v1/chat/completions", json=QUESTION).status_code == 200
        upload = http.post("/v1/files", files={"file": b"x"}, data={"purpose": "user_data"})
        assert upload.json()["error"]["code"] == "storage_quota_exceeded"

        shown = set(re.findall(r"^sightserve:\w+", http.get("/metrics").text, re.MULTILINE))
        assert set(re.findall(r"sightserve:\w+", " ".join(queries()))) <= shown
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0


def test_a_service_of_our_name_does_not_set_the_port(monkeypatch):
    monkeypatch.setenv("SIGHTSERVE_PORT", "tcp://192.0.2.1:80")
    assert gather_settings({}).port == 8000


def test_open_requests_get_time_to_finish():
    compose = documents(DEPLOY / "compose.yaml")[0]["services"]
    assert all(int(compose[name]["stop_grace_period"][:-1]) > STOPPING_SECONDS for name in ("cpu", "gpu"))
    pod = documents(DEPLOY / "kubernetes/base/server.yaml")[0]["spec"]["template"]["spec"]
    _, pause = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pause) + STOPPING_SECONDS


@pytest.mark.exhaustive
@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_compose(profile):
    command = [program("docker-compose"), "--profile", profile, "--profile", "monitoring", "config"]
    output = subprocess.check_output(command, cwd=DEPLOY, env={"SIGHTSERVE_API_KEY": KEY})
    services = yaml.safe_load(output)["services"]
    assert services.keys() == {profile, "prometheus", "grafana"}
    assert services[profile]["command"][1] in presets()
    assert f" AS {services[profile]['build']['target']}\n" in DOCKERFILE
    for service in services.values():
        assert [port["host_ip"] for port in service["ports"]] == ["127.0.0.1"]
        assert all(Path(mount["source"]).exists() for mount in service["volumes"] if mount["type"] == "bind")


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize("overlay", ["single", "pool"])
def test_kustomize(tmp_path, overlay, has_gpu):
    folder = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "copy") / overlay
    if has_gpu:
        file = folder / "kustomization.yaml"
        file.write_text(file.read_text().replace("# components", "components"))
    output = subprocess.check_output([program("kubectl"), "kustomize", folder])
    made = {item["kind"]: item for item in yaml.safe_load_all(output)}
    template = made["Deployment"]["spec"]["template"]
    (server,) = template["spec"]["containers"]
    assert server["image"].endswith("/sightserve:cuda" if has_gpu else "/sightserve:cpu")
    assert server["args"][1] in presets()
    assert made["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    if overlay == "single":
        assert [set(volume) for volume in template["spec"]["volumes"] if volume["name"] == "data"] == [
            {"name", "persistentVolumeClaim"}
        ]
    else:
        scaling, monitor = made["ScaledObject"]["spec"], made["PodMonitor"]
        assert scaling["scaleTargetRef"]["name"] == made["Deployment"]["metadata"]["name"]
        assert monitor["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
        job = '{{job="{namespace}/{name}"}}'.format(**monitor["metadata"])  # as the operator names it
        assert all(job in trigger["metadata"]["query"] for trigger in scaling["triggers"])


@pytest.mark.exhaustive
def test_prometheus_answers_every_query(tmp_path):
    container, address = Container(tmp_path), f"127.0.0.1:{free_port()}"
    (tmp_path / "api_key").write_text(KEY)
    config = (DEPLOY / "monitoring/prometheus.yaml").read_text().replace("/run/secrets", str(tmp_path))
    (tmp_path / "config").write_text(config.replace("sightserve:8000", f"127.0.0.1:{container.port}"))
    command = [program("prometheus"), "--config.file=config", f"--web.listen-address={address}"]

    def has_series(query):
        for name, value in {"$model": ".*", "$__rate_interval": "1m", "/sightserve-pool": ""}.items():
            query = query.replace(name, value)
        reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        assert reply.status_code != 400, reply.text
        return reply.is_success and bool(reply.json()["data"]["result"])

    def all_answer():
        container.http.post("/v1/chat/completions", json=QUESTION)
        container.http.post("/v1/chat/completions", json=QUESTION | {"model": "another"})
        with suppress(httpx.ConnectError):
            return all(map(has_series, queries()))

    with running(command, cwd=tmp_path), container.running():
        wait_until(all_answer)
