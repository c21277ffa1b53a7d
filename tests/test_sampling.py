"""The sampler against transformers' logits processors, and the rules for stopping."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scripted import VOCAB_SIZE, Bench, ScriptedRunner, logits_after, prompt_of
from simulated_gpu import SimulatedDevice

from sightserve.engines.arrays import HOST
from sightserve.engines.contract import Sampling, Stopping
from sightserve.engines.decoding.detokeniser import Detokeniser
from sightserve.engines.decoding.draws import UNUSABLE, pick_tokens
from sightserve.engines.decoding.sampler import Sampler
from sightserve.engines.errors import EngineError
from sightserve.engines.torch.cuda.arrays import DeviceArrays
from sightserve.engines.torch.cuda.device import Device

LOGITS = np.array([2.0, 1.5, 1.0, 0.4, 0.0, -0.5, -1.0, -3.0], np.float32)
EOS = 49279


@pytest.fixture(params=["host", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def arrays(request, tmp_path):
    if request.param == "host":
        return HOST
    return DeviceArrays(Device(tmp_path) if request.param == "cuda" else SimulatedDevice())


def sample(sampler, logits, position, arrays, **rules):
    return pick_tokens([sampler.draw(arrays.put(logits), position, **rules)], arrays)[0]


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
        ({"top_p": 0.8}, [transformers.TopPLogitsWarper(0.8)]),
        ({"top_p": 0.0}, [transformers.TopPLogitsWarper(0.0)]),
        ({"min_p": 0.15}, [transformers.MinPLogitsWarper(0.15)]),
        ({"repetition_penalty": 2.0}, [transformers.RepetitionPenaltyLogitsProcessor(2.0)]),
        (
            {"temperature": 1.5, "top_k": 5, "top_p": 0.7},
            [
                transformers.TemperatureLogitsWarper(1.5),
                transformers.TopKLogitsWarper(5),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_samples_follow_transformers_distribution(settings, processors, arrays):
    scores = transformers.LogitsProcessorList(processors)(torch.tensor([[0, 5]]), torch.tensor(LOGITS[None]))
    expected = scores.softmax(-1)[0].numpy()
    samplers = [Sampler(Sampling(seed=1, **settings), n, [0, b"an image", 5], 8) for n in range(200)]
    logits, counts = arrays.put(LOGITS), Counter()
    for position in range(30):
        counts.update(pick_tokens([sampler.draw(logits, position) for sampler in samplers], arrays))
    assert set(np.flatnonzero(expected > 0.002)) <= set(counts) <= set(np.flatnonzero(expected))
    assert [counts[token] / 6000 for token in range(8)] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 0.7}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 1, 0, 2, 1]),
        ({"logit_bias": {7: 100, 0: -100}}, [7] * 5),
    ],
)
def test_penalties_and_bias(settings, expected, arrays):
    sampler, tokens = Sampler(Sampling(temperature=0, **settings), 0, [0, 0], 8), []
    for position in range(5):
        tokens.append(sample(sampler, LOGITS, position, arrays))
        sampler.observe(tokens[-1])
    assert tokens == expected


def test_the_mask_outranks_bias_and_ids_without_a_token_never_come(arrays):
    sampler = Sampler(Sampling(temperature=0, logit_bias={0: 100, 7: 100}), 0, [], 7)
    assert sample(sampler, LOGITS, 0, arrays, allowed=np.arange(8) > 1) == 2


def test_what_is_avoided_comes_only_where_nothing_else_may(arrays):
    sampler = Sampler(Sampling(logit_bias={0: 100}), 0, [], 8)
    assert sample(sampler, LOGITS, 0, arrays, allowed=np.isin(range(8), [0, 7]), avoid=[0]) == 7
    assert sample(sampler, LOGITS, 0, arrays, allowed=np.isin(range(8), [0, 7]), avoid=[0, 7]) == 0


def test_a_draw_in_any_company_and_on_any_device_is_the_one_made_alone_on_the_host(arrays):
    rng, cases = random.Random(0), []
    for number in range(150):
        settings = Sampling(
            temperature=rng.choice([0, 0.7, 1, 1.6]),
            top_p=rng.choice([1, 1, 0.9, 0.3]),
            top_k=rng.choice([0, 0, 1, 40, 10**9]),
            min_p=rng.choice([0, 0, 0.05]),
            frequency_penalty=rng.choice([0, 1.5]),
            repetition_penalty=rng.choice([1, 1.3]),
            logit_bias=rng.choice([{}, {7: 9.0, 1002: 50.0}]),
            seed=number,
        )
        logits = logits_after(number)[:1003] * (np.nan if number % 50 == 0 else 1)
        sampler = Sampler(settings, 0, [int(logits.argmax())], 1000)
        sampler.observe(int(logits.argsort()[-2]))
        cases.append((sampler, logits, rng.choice([None, logits_after(-number)[:1003] > 2])))
    alone = [sample(sampler, logits, 3, HOST, allowed=allowed) for sampler, logits, allowed in cases]
    draws = [sampler.draw(arrays.put(logits), 3, allowed) for sampler, logits, allowed in cases]
    assert pick_tokens(draws, arrays) == alone
    assert [number for number, token_id in enumerate(alone) if token_id == UNUSABLE] == [0, 50, 100]


def test_logits_that_are_not_numbers_fail_their_own_request_only(vocabulary):
    runner = ScriptedRunner(script=lambda held, _: logits_after(held) * (np.nan if held[0] == 5 else 1))
    bench = Bench(vocabulary, runner)
    spoilt, sound = (bench.add(prompt_of(token), stopping=Stopping(3)) for token in (5, 6))
    bench.drain()
    assert isinstance(bench.answers[spoilt, 0].error, EngineError) and bench.answers[sound, 0].finished


def test_a_seed_fixes_each_choice_whoever_else_is_served(vocabulary):
    def texts(seed, company):
        bench = Bench(vocabulary)
        for token in range(company):
            bench.add(prompt_of(token), stopping=Stopping(9))
        request = bench.add(prompt_of(50), sampling=Sampling(seed=seed), stopping=Stopping(9), num_choices=2)
        bench.drain()
        return [bench.answers[request, choice].text for choice in range(2)]

    assert texts(1, company=0) == texts(1, company=5)
    assert len({*texts(1, 0), *texts(2, 0), *texts(None, 0), *texts(None, 0)}) == 8


@pytest.mark.parametrize(
    ("stopping", "text", "reason", "count"),
    [
        (Stopping(), "aa", "stop", 3),
        (Stopping(max_tokens=1), "a", "length", 1),
        (Stopping(min_tokens=4), "aaaa", "stop", 5),
        (Stopping(max_tokens=5, ignore_eos=True), "aa", "length", 5),
        (Stopping(ignore_eos=True), "aa", "length", 399),
        (Stopping(token_ids=frozenset({81})), "", "stop", 1),
        (Stopping(strings=("aa",), keep_string=True), "aa", "stop", 2),
        (Stopping(strings=("aab",)), "aa", "stop", 3),
    ],
)
def test_stopping(vocabulary, stopping, text, reason, count):
    def two_letters_then_eos(context, _):
        logits = np.zeros(VOCAB_SIZE, np.float32)
        logits[[81, EOS]] = 2, 1 if len(context) < 3 else 3
        return logits

    bench = Bench(vocabulary, ScriptedRunner(script=two_letters_then_eos))
    answer = bench.answer(prompt_of(5), sampling=Sampling(temperature=0), stopping=stopping)
    assert (answer.text, answer.finished.reason, answer.finished.completion_tokens) == (text, reason, count)


@pytest.mark.parametrize("seed", range(20))
def test_streamed_text_does_not_depend_on_how_tokens_split_it(seed):
    rng = random.Random(seed)
    for _ in range(100):
        whole = "".join(rng.choices("ab é猫🙂", k=20))
        stops = tuple("".join(rng.choices("ab é猫🙂", k=rng.randint(2, 3))) for _ in range(rng.randint(0, 3)))
        expected = whole.removeprefix(" ")
        for end in range(len(expected) + 1):
            if hits := [stop for stop in stops if expected[:end].endswith(stop)]:
                expected = expected[: end - max(map(len, hits))]
                break
        detokeniser, data, streamed = Detokeniser(stops, drop_space=True), whole.encode(), ""
        while data and not detokeniser.has_stopped:
            size = rng.randint(1, 7)
            streamed, data = streamed + detokeniser.push(data[:size]), data[size:]
        assert streamed + detokeniser.flush() == expected
