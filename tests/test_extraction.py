"""What makes extraction trustworthy: descriptions that reach the model, and a confidence for each field."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from PIL import ImageFilter
from receipts import draw_receipt, receipt_file
from scripted import ROOMY, Bench, ScriptedRunner, context_of, logits_after, prompt_of, stuttering
from serving import content, image, text
from test_tools import BOTH, CLOCK, THREE_CALLS, WEATHER

from sightserve.engines.contract import Constraint, Odds, Sampling, Stopping
from sightserve.engines.families import family_of
from sightserve.server.generation.confidence import confidence_in
from sightserve.server.generation.descriptions import fields_of, key_meanings, note_on

CONFIDENCE = {"field_confidence": True}


def an_object(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def as_json(schema):
    return Constraint("json", json.dumps(schema))


def test_each_description_is_listed_once_in_its_place():
    person = an_object(name={"description": "Full name"}, boss={"$ref": "#/$defs/Person"})
    schema = an_object(
        buyer={"anyOf": [{"$ref": "#/$defs/Person"}, {"type": "null"}], "description": "Who paid"},
        lines={
            "items": an_object(name={"type": "string"}, unit={"enum": ["kg", "l"], "description": "A\n unit"})
        },
    )
    fields = fields_of(as_json(schema | {"description": "A bill.", "$defs": {"Person": person}}))
    note = note_on(fields)
    assert all(note.count(words) == 1 for words in ("A bill.", "Who paid", "Full name", "A\n unit"))
    assert "\n- Who paid (buyer)\n  - Full name (name)\n  - boss\n- lines\n" in note and '"kg" or "l"' in note
    assert key_meanings(fields) == {"buyer": "Who paid", "unit": "A unit"}  # `name` means two things
    assert note_on(fields_of(as_json(an_object(description={"type": "string"})))) == ""


ROWS = as_json(
    {
        "type": "array",
        "items": an_object(a={"type": "boolean"}, b={"enum": [1, 2]}),
        "minItems": 3,
        "maxItems": 3,
    }
)
MEANINGS = {"a": 'Is "it" <end_of_utterance>', "b": "Count"}


def context_text(bench, vocabulary):
    return b"".join(map(vocabulary.bytes_of, bench.runner.slots[0][1:])).decode()


def test_the_model_reads_a_keys_meaning_once_and_the_answer_shows_none(vocabulary):
    bench = Bench(vocabulary)
    answer = bench.answer(prompt_of(5), constraint=ROWS, key_meanings=MEANINGS, top_logprobs=0)
    assert [list(row) for row in json.loads(answer.text)] == [["a", "b"]] * 3
    assert b"".join(entry.chosen.token for entry in answer.logprobs) == answer.text.encode()
    assert answer.finished.completion_tokens == len(answer.logprobs)
    seen = answer.text.replace('"a"', '"Is \\"it\\" <end_of_utterance> (a)"', 1).replace(
        '"b"', '"Count (b)"', 1
    )
    assert seen.startswith(context := context_text(bench, vocabulary)) and "Count (b)" in context
    assert vocabulary.control_ids.isdisjoint(bench.runner.slots[0][1:])


def test_a_meaning_follows_a_key_that_the_model_had_to_spell(vocabulary):
    bench, keys = Bench(vocabulary), {"net total 1": "Gross", "net total 2": "Gross"}
    schema = {"anyOf": [an_object(**{key: {"enum": [1, 2]}}) for key in keys]}
    (key,) = json.loads(bench.answer(prompt_of(5), constraint=as_json(schema), key_meanings=keys).text)
    assert context_text(bench, vocabulary).startswith(f'{{"{key} (Gross)":')


def test_meanings_reach_a_sentencepiece_model_unchanged(shared):
    vocabulary = family_of(shared / "phi3v/hub-files/Phi-3.5-vision-instruct").vocabulary(32064)
    bench = Bench(vocabulary, ScriptedRunner(script=lambda *state: logits_after(*state)[:32064]))
    bench.answer(prompt_of(1), constraint=ROWS, key_meanings=MEANINGS)
    assert ', "Count (b)": ' in context_text(bench, vocabulary)


@pytest.mark.parametrize("seed", range(6))
def test_logprobs_and_drafts_do_not_change_an_answer_with_meanings(vocabulary, seed):
    optional = {"properties": {key: {"enum": [1, 2]} for key in "abc"}, "additionalProperties": False}
    rows = as_json({"type": "array", "items": optional | {"type": "object"}, "minItems": 6, "maxItems": 6})
    fields = {
        "constraint": rows,
        "key_meanings": MEANINGS,
        "sampling": Sampling(seed=seed),
        "wants_odds": True,
    }
    plain, drafted, without_logprobs = (
        Bench(vocabulary, ScriptedRunner(script=stuttering, cheap_tokens=cheap)).answer(
            prompt_of(5), top_logprobs=top, **fields
        )
        for cheap, top in ((0, 1), (6, 1), (6, None))
    )
    assert plain == drafted and replace(plain, logprobs=[]) == without_logprobs


def test_meanings_take_nothing_from_the_limits(vocabulary):
    fields = {"constraint": as_json(an_object(a={"const": 1})), "stopping": Stopping(max_tokens=6)}
    for context_length in (8, 400):
        bench = Bench(vocabulary, ScriptedRunner(replace(ROOMY, context_length=context_length)))
        answer = bench.answer(prompt_of(5), key_meanings=MEANINGS, **fields)
        assert (answer.text, answer.finished.reason) == ('{"a": 1}', "stop")


def test_descriptions_steer_fields_whose_names_say_nothing(server):
    picture, truth = receipt_file(5)
    schema = an_object(
        x={"type": "number", "description": "The total amount paid"},
        y={"type": "string", "maxLength": 30, "description": "The date of the purchase"},
        z={"type": "string", "maxLength": 30, "description": "The name of the shop"},
    )
    reply = server.ask(
        [image(picture, "original"), text("Read this receipt.")], {"guided_json": schema}, max_tokens=60
    )
    assert json.loads(content(reply)) == {"x": truth["total"], "y": truth["date"], "z": truth["store"]}


def leaves(value, pointer=""):
    steps = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else []
    below = [
        leaves(item, f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}") for step, item in steps
    ]
    return {key: leaf for found in below for key, leaf in found.items()} if below else {pointer: value}


def random_value(rng, depth):
    words = ["a", "", "a/b~", '\\"],', "猫"]
    if depth and rng.random() < 0.4:
        return {key: random_value(rng, depth - 1) for key in rng.sample(words, rng.randrange(4))}
    if depth and rng.random() < 0.6:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return rng.choice([*words, None, True, 12, -1.5e-9])


@pytest.mark.parametrize("seed", range(30))
def test_each_value_gets_the_odds_of_its_own_bytes(seed):
    rng = random.Random(seed)
    value = [random_value(rng, 3)]
    written = json.dumps(value, ensure_ascii=False, indent=rng.choice([None, 1])).encode()
    odds = [Odds(place, place + 1, -1.0, -1.0) for place in range(len(written))]
    whole = confidence_in(written, odds, is_whole=True)
    assert list(whole) == list(leaves(value))
    for pointer, leaf in leaves(value).items():
        length = len(json.dumps(leaf, ensure_ascii=False).encode()) + (type(leaf) in (int, float))
        assert whole[pointer] == pytest.approx(math.exp(-length))
    for cut in range(len(written)):
        assert confidence_in(written[:cut], odds).items() <= whole.items()


def test_odds_are_shares_of_what_the_grammar_allows(vocabulary):
    prompt, (one, two) = prompt_of(5), vocabulary.encode_within_answer("12")
    answer = Bench(vocabulary).answer(prompt, constraint=as_json({"enum": [[1], [2]]}), wants_odds=True)
    logits = logits_after([*context_of(prompt), *vocabulary.encode_within_answer("[")]).astype(float)
    expected = logits[one if answer.text == "[1]" else two] - np.logaddexp(logits[one], logits[two])
    assert confidence_in(answer.text.encode(), answer.finished.odds) == {
        "/0": pytest.approx(math.exp(expected), 1e-4)
    }


def test_the_values_that_a_field_can_have_share_all_its_probability(vocabulary):
    def fond_of_a_lone_space(context, _):
        logits = logits_after(context) / 9
        logits[vocabulary.encode_within_answer(" true false")] += 20
        logits[vocabulary.punctuation.space] += 22
        return logits

    schema = an_object(paid={"type": "boolean"}, code={"const": 1})
    schema["properties"]["more"] = {
        "const": 2
    }  # optional, so that what follows the code is the model's choice
    bench = Bench(vocabulary, ScriptedRunner(script=fond_of_a_lone_space))
    fields = {"constraint": as_json(schema), "sampling": Sampling(seed=0), "wants_odds": True}
    request = bench.add(prompt_of(5), num_choices=12, **fields)
    bench.drain()
    paid = {}
    for answer in (bench.answers[request, choice] for choice in range(12)):
        confidence = confidence_in(answer.text.encode(), answer.finished.odds)
        paid[json.loads(answer.text)["paid"]] = confidence["/paid"]
        assert confidence["/code"] == pytest.approx(1)
    assert paid[True] + paid[False] == pytest.approx(1, abs=1e-3)


def test_a_blurred_total_is_doubtful_and_a_forced_value_is_certain(server):
    (picture, _), schema = draw_receipt(5), an_object(kind={"const": "receipt"}, total={"type": "number"})
    found = []
    for version in (picture, picture.filter(ImageFilter.GaussianBlur(14))):
        parts = [image(version, "original"), text("Give the total as JSON.")]
        (choice,) = server.ask(parts, {"guided_json": schema} | CONFIDENCE, max_tokens=30).choices
        *_, last = server.ask(parts, {"guided_json": schema} | CONFIDENCE, max_tokens=30, stream=True)
        assert last.choices[0].field_confidence == choice.field_confidence
        assert content(server.ask(parts, {"guided_json": schema}, max_tokens=30)) == choice.message.content
        assert choice.field_confidence["/kind"] == pytest.approx(1)
        found.append(choice.field_confidence["/total"])
    assert found[0] > 0.8 and found[1] < 0.2


@pytest.mark.parametrize(
    ("options", "lines", "pointers"),
    [
        ({"tool_choice": "required"}, [BOTH, THREE_CALLS], ["/0/city", "/1", "/2/city"]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, ["weather", '{"city": "a"}'], ["/city"]),
        ({}, ["chat", "Fine."], []),
    ],
)
def test_confidence_in_calls(puppet, options, lines, pointers):
    puppet.says(*lines)
    reply = puppet.ask("Hi", CONFIDENCE, tools=[WEATHER, CLOCK], max_tokens=99, **options)
    assert list(reply.choices[0].field_confidence) == pointers
