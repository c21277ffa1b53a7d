"""Constraints, forcing and healing, on a scripted runner that has no wish to comply."""

import json
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLParserLimits
from scripted import ROOMY, VOCAB_SIZE, Bench, ScriptedRunner, context_of, logits_after, prompt_of

from sightserve.engines.contract import Constraint, Sampling, Stopping
from sightserve.engines.decoding import grammar
from sightserve.engines.errors import RequestError
from sightserve.engines.families import family_of
from sightserve.engines.prompt import Text

SCHEMA = {
    "type": "object",
    "properties": {
        "merchant_name": {"type": "string", "maxLength": 8},
        "currency": {"enum": ["EUR", "USD"]},
        "quantities": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 99},
            "maxItems": 3,
        },
    },
    "required": ["merchant_name", "currency", "quantities"],
    "additionalProperties": False,
}
AS_JSON = Constraint("json", json.dumps(SCHEMA))


@pytest.fixture
def prompt(vocabulary):
    return prompt_of((1,), *vocabulary.encode([Text("Read it.<end_of_utterance>\nAssistant:")]))


@pytest.mark.parametrize("opens_with_space", [False, True])
@pytest.mark.parametrize(
    ("constraint", "is_right"),
    [
        (
            AS_JSON,
            lambda text: (
                text[0] == "{" and jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
            ),
        ),
        (Constraint("regex", r" \d{3}/[é猫]"), lambda text: re.fullmatch(r" [0-9]{3}/[é猫]", text)),
        (
            Constraint("choice", json.dumps(["yes", "no", '🙂 "x"', ""])),
            {"yes", "no", '🙂 "x"', ""}.__contains__,
        ),
        (
            Constraint("choice", json.dumps([f"\x7f{n}" for n in range(3000)])),
            lambda text: int(text[1:]) < 3000,
        ),
        (Constraint("grammar", 'root ::= "(" [a-c] ")"'), {"(a)", "(b)", "(c)"}.__contains__),
        (Constraint("grammar", 'start: "x" /[0-1]/'), {"x0", "x1"}.__contains__),
        (
            Constraint("json", '{"const": "a <image> <end_of_utterance>"}'),
            '"a <image> <end_of_utterance>"'.__eq__,
        ),
    ],
)
def test_answers_fit_their_constraint(vocabulary, prompt, constraint, is_right, opens_with_space):
    bench = Bench(vocabulary, opens_with_space=opens_with_space)
    request = bench.add(
        prompt, constraint=constraint, sampling=Sampling(temperature=2, seed=0), num_choices=12
    )
    bench.drain()
    for choice in range(12):
        answer = bench.answers[request, choice]
        assert answer.finished.reason == "stop" and is_right(answer.text), answer


def test_a_sentencepiece_answer_loses_its_space_once(shared):
    vocabulary = family_of(shared / "phi3v/hub-files/Phi-3.5-vision-instruct").vocabulary(32064)
    runner = ScriptedRunner(script=lambda *state: logits_after(*state)[:32064])
    bench = Bench(vocabulary, runner, opens_with_space=vocabulary.adds_space)
    answer = bench.answer(prompt_of(1, 32001), constraint=Constraint("regex", " a b🙂\nc"), top_logprobs=0)
    assert answer.text == " a b🙂\nc"
    assert b"".join(entry.chosen.token for entry in answer.logprobs) == answer.text.encode()


@pytest.mark.parametrize(
    "traits", [{}, {"gives_all_logits": False}, {"short_rope_limit": 14}, {"short_rope_limit": 24}]
)
@pytest.mark.parametrize("top_logprobs", [None, 2])
@pytest.mark.parametrize("seed", range(4))
def test_forcing_changes_nothing_but_the_number_of_steps(
    vocabulary, prompt, monkeypatch, seed, top_logprobs, traits
):
    fields = {
        "constraint": AS_JSON,
        "sampling": Sampling(seed=seed, frequency_penalty=1),
        "top_logprobs": top_logprobs,
    }
    forced, plain = (Bench(vocabulary, ScriptedRunner(**traits)) for _ in range(2))
    answer = forced.answer(prompt, **fields)
    monkeypatch.setattr(grammar.Grammar, "take_forced", lambda self, limit: [])
    assert plain.answer(prompt, **fields) == answer
    if not traits:
        assert len(forced.runner.steps) <= len(plain.runner.steps) - 10


def test_forced_tokens_report_the_models_own_logprobs(vocabulary):
    bench, prompt = Bench(vocabulary), prompt_of(5, (1,))
    answer = bench.answer(prompt, constraint=Constraint("choice", '["one two three"]'), top_logprobs=1)
    context = context_of(prompt)
    for entry, token in zip(answer.logprobs, vocabulary.encode([Text("one two three")]), strict=True):
        logits = logits_after(context).astype(float)
        assert entry.chosen.value == pytest.approx(logits[token] - np.logaddexp.reduce(logits), abs=1e-4)
        assert entry.best[0].token == vocabulary.bytes_of(int(logits.argmax()))
        context.append(token)
    assert len(bench.runner.steps) == 1


@pytest.mark.parametrize(
    ("stopping", "context_length", "text", "reason"),
    [
        (Stopping(max_tokens=2), 400, "one two", "length"),
        (Stopping(max_tokens=4), 400, "one two three four", "stop"),
        (Stopping(strings=("o thr",)), 400, "one tw", "length"),
        (Stopping(ignore_eos=True, min_tokens=9), 400, "one two three four", "stop"),
        (Stopping(), 7, "one two three", "length"),
    ],
)
def test_forced_tokens_count_toward_every_limit(vocabulary, stopping, context_length, text, reason):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, context_length=context_length)))
    answer = bench.answer(
        prompt_of((1,)), constraint=Constraint("choice", '["one two three four"]'), stopping=stopping
    )
    assert (answer.text, answer.finished.reason) == (text, reason)


def test_a_long_forced_run_stalls_no_stream_and_is_not_computed_past_the_limit(vocabulary):
    bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, step_tokens=16)))
    bench.add(
        prompt_of((1,)),
        constraint=Constraint("regex", "[0-9]( word){300}"),
        stopping=Stopping(100),
        top_logprobs=0,
    )
    stream = bench.add(prompt_of(5), stopping=Stopping(50, ignore_eos=True), top_logprobs=0)
    for step in range(1, 5):
        bench.step()
        assert len(bench.answers[stream, 0].logprobs) == step
    bench.drain()
    assert max(map(len, bench.runner.slots)) <= 104


def test_json_ends_even_if_the_model_wants_only_whitespace(vocabulary, prompt):
    logits = np.array([9 * vocabulary.bytes_of(token).isspace() for token in range(VOCAB_SIZE)], np.float32)
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    bench = Bench(vocabulary, ScriptedRunner(script=lambda *_: logits))
    answer = bench.answer(prompt, constraint=Constraint("json", json.dumps(schema)))
    assert answer.finished.reason == "stop" and len(json.loads(answer.text)) == 2


@pytest.mark.parametrize(("kind", "token"), [("string", b' "'), ("boolean", b" true"), ("integer", b" ")])
def test_a_space_stands_alone_only_where_it_does_in_ordinary_text(vocabulary, kind, token):
    logits = np.zeros(VOCAB_SIZE, np.float32)
    for bonus, word in enumerate([" true", ' "', " "], 1):
        logits[vocabulary.encode_within_answer(word)] = bonus
    schema = {"type": "object", "properties": {"a": {"type": kind}}, "required": ["a"]}
    answer = Bench(vocabulary, ScriptedRunner(script=lambda *_: logits)).answer(
        prompt_of(5),
        constraint=Constraint("json", json.dumps(schema)),
        sampling=Sampling(temperature=0),
        stopping=Stopping(4),
        top_logprobs=0,
    )
    assert answer.logprobs[3].chosen.token == token


def test_an_answer_may_end_in_a_space(vocabulary):
    logits = np.zeros(VOCAB_SIZE, np.float32)
    logits[vocabulary.punctuation.space] = 30
    bench = Bench(vocabulary, ScriptedRunner(script=lambda *_: logits))
    assert bench.answer(prompt_of(5), constraint=Constraint("regex", "1[ 2]")).text == "1 "


def test_healing_lets_a_token_span_prompt_and_answer(vocabulary):
    bench = Bench(vocabulary)
    prompt = prompt_of((1,), *vocabulary.encode([Text("The answer is ")]))
    answer = bench.answer(
        prompt,
        constraint=Constraint("choice", '["yes", "no"]'),
        top_logprobs=0,
        sampling=Sampling(logit_bias={216: -100}),
    )
    assert answer.text in ("yes", "no")
    assert b"".join(entry.chosen.token for entry in answer.logprobs) == f" {answer.text}".encode()
    assert bench.runner.steps[0][0].token_ids[4:] == vocabulary.encode([Text("The answer is")])


def test_healing_stops_at_images_and_control_tokens_and_spares_plain_chat(vocabulary):
    loose_end = vocabulary.encode([Text("The answer is ")])
    for last in [(1,), 49279]:
        tokens = prompt_of(*loose_end, last).tokens
        assert grammar.heal(tokens, vocabulary) == (tokens, "")
    tokens = prompt_of(*loose_end, (1,), loose_end[-1]).tokens
    assert grammar.heal(tokens, vocabulary) == (tokens[:-1], " ")
    bench = Bench(vocabulary)
    bench.answer(prompt_of(*loose_end), stopping=Stopping(1))
    assert bench.runner.steps[0][0].token_ids == loose_end


def test_a_matcher_that_fails_midway_is_an_error_for_its_request_alone(vocabulary, prompt, monkeypatch):
    monkeypatch.setattr(grammar, "LIMITS", LLParserLimits(max_items_in_row=12))
    bench = Bench(vocabulary)
    too_wide = 'start: /[0-9]/ "," (' + " | ".join(f'"{n}" "."' for n in range(50)) + ")"
    bad = bench.add(prompt, constraint=Constraint("grammar", too_wide))
    good = bench.add(prompt, constraint=AS_JSON)
    bench.drain()
    assert isinstance(bench.answers[bad, 0].error, RequestError) and not bench.answers[bad, 0].finished
    assert bench.answers[good, 0].finished.reason == "stop"
