"""Two replicas on a real Ray, on loopback."""

import ipaddress
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
import pytest
import yaml
from batching import CHAT, ended, ids, line, once, submit
from loopback_ray import cluster
from PIL import Image
from serving import COMMAND, TINY, Asking, free_port, image, processes_of, sightserve, text, wait_until

HEADER, KEY = "x-sightserve-replica", "unused"
LONG = {"n": 128, "max_tokens": 90, "ignore_eos": True, "temperature": 1}
BULK = [f"{number:1000}" for number in range(20)]  # stop strings, by which to tell which engine was asked
KUBERAY = Path(__file__).parents[1] / "deploy" / "kuberay.yaml"

_shades = itertools.count()


def about_a_new_picture():
    picture = Image.new("RGB", (16, 16), (*divmod(next(_shades), 256), 0))
    return [{"role": "user", "content": [image(picture, "original"), text("Hi")]}]


def post(http, messages, **fields):
    reply = http.post(CHAT, json={"messages": messages, "max_tokens": 2} | fields)
    assert reply.status_code == 200, reply.text
    return reply


def living(processes):
    return [each for each in processes if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def engines_of(process):
    engines = []
    for each in processes_of(process):
        with suppress(psutil.NoSuchProcess):
            engines += [each] if "sightserve.engines.worker" in each.cmdline() else []
    return engines


def has_read_bulk(engine, before):
    return engine.io_counters().read_chars > before + len("".join(BULK))


def assert_only_loopback(process):
    ends = [end for each in processes_of(process) for end in each.net_connections("inet")]
    hosts = {ipaddress.ip_address(at.ip.removeprefix("::ffff:")) for end in ends for at in end[3:5] if at}
    assert sum(end.status == psutil.CONN_LISTEN for end in ends) > 5
    assert all(host.is_loopback for host in hosts), hosts


@pytest.fixture(scope="module")
def running(serve):
    with serve(TINY, "--replicas", 2, "--max-sequences", 4, "--api-key", KEY) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        processes = processes_of(server.process)
        folder = Path(processes[1].environ()["HOME"])
        assert folder.exists()
    assert (server.process.returncode, living(processes), folder.exists()) == (0, [], False)


@pytest.fixture
def pair(running):
    """With both replicas serving and idle."""
    wait_until(lambda: running.metrics()["replicas_up"] == 2)
    wait_until(lambda: running.load() == (0, 0))
    return running


@contextmanager
def one_frozen(server):
    """Gives an engine that stands still, its replica's name, and a conversation that belongs there."""
    engine, messages = engines_of(server.process)[0], [about_a_new_picture(), about_a_new_picture()]
    before = engine.io_counters().read_chars
    for each in messages:
        reply = post(server.http, each, stop=BULK)
        if has_read_bulk(engine, before):
            break
    engine.suspend()
    try:
        yield engine, reply.headers[HEADER], each
    finally:
        with suppress(psutil.NoSuchProcess):
            engine.resume()


def test_ray_stays_on_loopback_and_has_no_reason_to_ask_the_cloud(pair):
    assert_only_loopback(pair.process)
    (reporter,) = [each for each in processes_of(pair.process) if "dashboard.py" in " ".join(each.cmdline())]
    environment = reporter.environ()
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    assert (environment["RAY_USAGE_STATS_ENABLED"], environment["RAY_AUTH_MODE"]) == ("0", "token")
    for engine in engines_of(pair.process):
        assert engine.environ()["HOME"] == str(Path.home())
        assert "RAY_AUTH_TOKEN" not in engine.environ()


def test_pictures_spread_and_a_follow_up_hits_its_cache(pair):
    conversations = [about_a_new_picture() for _ in range(6)]
    firsts = [post(pair.http, messages) for messages in conversations]
    names = [reply.headers[HEADER] for reply in firsts]
    assert sorted(map(names.count, set(names))) == [3, 3]
    hits = pair.metrics()["prefix_cache_hits_total"]
    for messages, first in list(zip(conversations, firsts, strict=True))[::-1]:
        messages[0]["content"].append(text("And?"))  # this model's template takes only one message
        reply = post(pair.http, messages)
        cached = reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
        assert reply.headers[HEADER] == first.headers[HEADER]
        assert cached >= first.json()["usage"]["prompt_tokens"] - 1
        hits += cached
    assert pair.metrics()["prefix_cache_hits_total"] == hits
    wait_until(lambda: re.search(f"{reply.headers['x-request-id']} .*replica={names[0]}", pair.log))


def test_a_prompt_cache_key_keeps_other_pictures_together(pair):
    replies = [post(pair.http, about_a_new_picture(), prompt_cache_key="k") for _ in range(4)]
    assert len({reply.headers[HEADER] for reply in replies}) == 1


def test_a_stream_says_what_a_whole_reply_does(pair):
    messages, fields = about_a_new_picture(), {"max_tokens": 60, "ignore_eos": True, "temperature": 0}
    whole, stream = post(pair.http, messages, **fields), post(pair.http, messages, stream=True, **fields)
    chunks = [json.loads(row[6:]) for row in stream.text.split("\n") if row.startswith("data: {")]
    streamed = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert streamed == whole.json()["choices"][0]["message"]["content"]
    assert stream.headers[HEADER] == whole.headers[HEADER]


def test_keys_and_the_engines_refusals_carry_through(pair):
    assert httpx.post(pair.url + CHAT, json={}).status_code == 401
    with pytest.raises(openai.BadRequestError) as refusal:
        pair.ask("word " * 200)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


def test_a_caller_that_leaves_stops_the_replicas_work(pair):
    def prompt_tokens_begun():
        return pair.metrics()["prefix_cache_queries_total"]

    messages, before = about_a_new_picture(), prompt_tokens_begun()
    with pair.http.stream("POST", CHAT, json={"messages": messages, "stream": True} | LONG):
        wait_until(lambda: pair.load()[0])
    # The same replica, where this would wait behind any choices that were left.
    one = post(pair.http, messages, priority=1).json()["usage"]["prompt_tokens"]
    wait_until(lambda: pair.load() == (0, 0))
    assert prompt_tokens_begun() - before < LONG["n"] * one


def test_a_request_moves_if_its_engine_dies_before_any_output(pair):
    with one_frozen(pair) as (engine, name, messages), ThreadPoolExecutor() as pool:
        asking = pool.submit(post, pair.http, messages)
        wait_until(lambda: pair.load() != (0, 0))
        engine.kill()
        assert asking.result().headers[HEADER] != name
    wait_until(lambda: pair.metrics()["engine_restarts_total"] == 1)


def test_a_batch_uses_both_replicas(pair):
    before = {engine: engine.io_counters().read_chars for engine in engines_of(pair.process)}
    assert len(ended(pair, submit(pair, [line(number, stop=BULK) for number in range(8)]))[1]) == 8
    assert [has_read_bulk(engine, since) for engine, since in before.items()] == [True, True]


def test_a_batch_loses_nothing_when_a_replica_is_killed(pair):
    lines = [line(number, CHAT, messages=about_a_new_picture(), max_tokens=4) for number in range(60)]
    with one_frozen(pair) as (engine, name, _):
        batch = submit(pair, lines, CHAT)
        once(pair, batch, lambda now: now.request_counts.completed >= 2)  # so the frozen one has had a turn
        before, logged = pair.metrics(), len(pair.log)
        engine.parent().kill()
    wait_until(lambda: f"Replica {name} has stopped" in pair.log[logged:])
    assert pair.http.get("/health").status_code == 200
    post(pair.http, about_a_new_picture())
    batch, answers, failures = ended(pair, batch)
    assert (batch.status, ids(answers), failures) == ("completed", ids(lines), [])
    after = pair.metrics()
    assert all(after[counter] >= before[counter] for counter in before if counter.endswith("_total"))


@pytest.mark.exhaustive
def test_a_stream_fails_with_its_replica_and_the_service_returns_after_all_have_died(pair):
    stream = pair.ask(about_a_new_picture(), LONG, stream=True)
    next(chunk for chunk in stream if chunk.choices[0].delta.content)
    for engine in engines_of(pair.process):
        engine.parent().kill()
    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "engine_unavailable"
    wait_until(lambda: pair.http.get("/health").status_code == 503)
    assert pair.http.post(CHAT, json={"messages": about_a_new_picture()}).headers["retry-after"]
    wait_until(lambda: pair.http.get("/health").status_code == 200)
    post(pair.http, about_a_new_picture())


@pytest.mark.exhaustive
def test_a_silent_replica_is_avoided_until_it_answers(pair):
    replica = engines_of(pair.process)[0].parent()
    replica.suspend()
    wait_until(lambda: pair.metrics()["replicas_up"] == 1)
    assert len({post(pair.http, about_a_new_picture()).headers[HEADER] for _ in range(4)}) == 1
    replica.resume()
    wait_until(lambda: pair.metrics()["replicas_up"] == 2)


def test_a_missing_extra_is_named(tmp_path, data_dir):
    (tmp_path / "ray.py").write_text("raise ModuleNotFoundError")
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    result = sightserve("serve", TINY, "--replicas", 2, "--port", 0, env=environment)
    assert result.stderr == "sightserve: --replicas needs Ray Serve: install sightserve[ray].\n"


def test_ray_is_not_imported_unless_asked_for():
    code = "import sys, sightserve.server.serving; sys.exit('ray' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_start_that_fails_or_is_stopped_leaves_nothing(tmp_path, ending):
    model = TINY if ending else tmp_path
    command = [*COMMAND, "serve", model, "--replicas", "2", "--port", "0", "--data-dir", tmp_path / "data"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: engines_of(process))
        processes = processes_of(process)
        if ending:
            process.send_signal(ending)
        log = process.stderr.read()
    assert process.returncode == {None: 1, signal.SIGINT: 130, signal.SIGTERM: 143}.get(ending, -9)
    wait_until(lambda: not living(processes), 60 if ending == signal.SIGKILL else 0)
    assert "Traceback" not in log
    if not ending:
        assert log.splitlines()[-1] == sightserve("serve", model, "--port", 0).stderr.splitlines()[-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
def test_the_server_ends_with_its_ray_and_leaves_nothing(serve, name):
    with serve(TINY, "--replicas", 1) as server:
        processes = processes_of(server.process)
        folder = Path(processes[1].environ()["HOME"])
        next(each for each in processes if each.name() == name).kill()
        assert server.process.wait(30) == 1 and "Ray has stopped" in server.log
        assert not living(processes) and not folder.exists()


@pytest.mark.exhaustive
def test_sigterm_to_the_whole_group_lets_a_stream_finish(serve):
    with serve(TINY, "--replicas", 1, "--max-sequences", 4) as server:
        stream = server.ask(about_a_new_picture(), LONG | {"n": 16}, stream=True)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert sum(bool(chunk.choices[0].finish_reason) for chunk in stream) == 16
        assert server.process.wait(60) == 0


@pytest.mark.exhaustive
def test_on_an_existing_cluster_only_our_application_is_removed(serve, monkeypatch):
    with cluster() as ray:
        for name, value in ray.environment.items():
            monkeypatch.setenv(name, value)
        with serve(TINY, "--replicas", 1, "--threads", 1) as staying:
            (name,) = ray.applications()
            with serve(TINY, "--replicas", 1, "--threads", 1) as leaving:
                assert post(leaving.http, about_a_new_picture()).headers[HEADER]
                assert len(engines_of(ray.process)) == 2
            assert list(ray.applications()) == [name]
            assert post(staying.http, about_a_new_picture()).headers[HEADER]
        monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
        refused = sightserve("serve", TINY, "--replicas", 1, "--port", 0)
        assert refused.stderr.splitlines()[-1].startswith("sightserve: Cannot join Ray")


def kuberay_config(data_dir):
    """The file's own Serve config, for a tiny model on loopback and an autoscaler in a hurry."""
    config = yaml.safe_load(next(yaml.safe_load_all(KUBERAY.read_text()))["spec"]["serveConfigV2"])
    config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    arguments = config["applications"][0]["args"]
    arguments |= {"model": str(TINY), "data_dir": str(data_dir), "threads": 1, "replicas": 2}
    arguments["autoscaling"] |= {"target_ongoing_requests": 1, "upscale_delay_s": 0}
    return config


@pytest.mark.exhaustive
def test_the_kuberay_application_serves_and_scales_up(tmp_path):
    config, names = kuberay_config(tmp_path), set()
    (front,) = config["applications"][0]["deployments"]
    front["ray_actor_options"]["runtime_env"] = {"env_vars": {"SIGHTSERVE_API_KEY": KEY}}
    url = "http://{host}:{port}".format(**config["http_options"])
    with cluster(config) as ray, httpx.Client(base_url=url, timeout=120) as http:
        wait_until(lambda: ray.applications()["sightserve"][0] == "RUNNING", 120)
        assert_only_loopback(ray.process)
        assert http.post(CHAT, json={}).status_code == 401
        http.headers["authorization"] = f"Bearer {KEY}"
        assert post(http, about_a_new_picture(), stream=True).text.endswith("data: [DONE]\n\n")
        assert len(engines_of(ray.process)) == 1

        def ask():
            names.add(post(http, about_a_new_picture(), **LONG | {"n": 8}).headers[HEADER])
            return len(names) == 2

        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(wait_until, [ask] * 6, [180] * 6))
        client = Asking()
        client.client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
        assert len(ended(client, submit(client, map(line, range(20))))[1]) == 20


@pytest.mark.exhaustive
def test_the_kuberay_application_needs_a_key(tmp_path):
    with cluster(kuberay_config(tmp_path)) as ray:
        wait_until(lambda: ray.applications()["sightserve"][0] == "DEPLOY_FAILED", 120)
        assert "Set SIGHTSERVE_API_KEY" in str(ray.applications())
