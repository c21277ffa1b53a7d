"""`/metrics` and the log, against what the replies say."""

import json

import pytest
from serving import TINY, Server, image, noise, wait_until

HISTOGRAMS = ["time_to_first_token", "inter_token_latency", "request_queue_time", "e2e_request_latency"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    options = ["--data-dir", tmp_path_factory.mktemp("data"), "--log-format", "json", "--max-sequences", 2]
    with Server(TINY, *options) as server:
        yield server


def test_the_counts_agree_with_usage(tiny):
    before, picture = tiny.metrics(), [image(noise(16, 16))]
    replies = [tiny.ask(picture, max_tokens=40, logit_bias={97: 100}) for _ in range(2)]
    replies.append(forced := tiny.ask("Hi", {"guided_regex": "[ab]only this"}, max_tokens=40))
    now = tiny.metrics()
    added = {name: now[name] - before.get(name, 0) for name in now}
    usages = [reply.usage for reply in replies]
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert added["prompt_tokens_total"] == sum(usage.prompt_tokens for usage in usages)
    assert added["generation_tokens_total"] == sum(usage.completion_tokens for usage in usages)
    assert added["cached_tokens_total"] == added["prefix_cache_hits_total"] == cached > 0
    assert added["mm_cache_queries_total"] == 2 * added["mm_cache_hits_total"] > 0
    assert 8 <= added["forced_tokens_total"] < forced.usage.completion_tokens
    assert added["drafted_tokens_total"] >= added["accepted_draft_tokens_total"] > 0
    assert added["request_success_total"] == added["e2e_request_latency_seconds_count"] == 3
    first, between, queued, whole = (added[f"{name}_seconds_sum"] for name in HISTOGRAMS)
    assert 0 < queued < first < whole and first + between == pytest.approx(whole, rel=0.2)


def test_the_gauges_follow_the_load(tiny):
    def gauges():
        metrics = tiny.metrics()
        return [
            metrics[name] for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        ]

    with tiny.ask("Hi", {"ignore_eos": True}, n=128, max_tokens=100, stream=True):
        _, waiting, usage = wait_until(lambda: (now := gauges())[0] == 2 and now)
        assert 0 < waiting <= 126 and 0 < usage < 1
    wait_until(lambda: gauges() == [0, 0, 0])
    assert (
        f'sightserve:num_requests_running{{model_name="{tiny.model}"}} 0.0' in tiny.http.get("/metrics").text
    )


def test_each_request_has_one_line_under_its_id(tiny):
    def logged(request_id):
        wait_until(lambda: request_id in tiny.log)
        (line,) = [line for line in map(json.loads, tiny.log.splitlines()) if line.get("id") == request_id]
        return line

    reply = tiny.ask("Hi")
    expected = {"route": "/v1/chat/completions", "status": 200, "prompt_tokens": reply.usage.prompt_tokens}
    assert logged(reply._request_id).items() >= (expected | {"completion_tokens": 8}).items()
    refused = logged(tiny.http.get("/v1/models/another").headers["x-request-id"])
    assert (refused["status"], refused["error"]) == (404, "model_not_found")
    with tiny.ask("Hi", {"ignore_eos": True}, n=128, max_tokens=100, stream=True) as stream:
        request_id = stream.response.headers["x-request-id"]
    assert logged(request_id)["error"] == "cancelled"
