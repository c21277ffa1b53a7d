"""JSON schemas, written by a runner of pure noise and judged by jsonschema and Pydantic."""

import datetime
import enum
import json
import random
import re
import uuid
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from scripted import ROOMY, VOCAB_SIZE, Bench, ScriptedRunner, logits_after, prompt_of

from sightserve.engines.contract import Constraint, Sampling, Stopping
from sightserve.engines.decoding.grammar import Grammar
from sightserve.engines.errors import RequestError

WRITTEN_BY_LIBRARIES = json.loads((Path(__file__).parent / "library_schemas.json").read_text())
KEYS = ["a", "b", "total", "a/b", "~", "é", 'q"', "two words", "\n", "type", "$ref"]
PATTERNS = [r"^[A-Z]{2}\d{1,3}$", "^x", r"\.png$", r"^(red|green)( \w+)?$", "ab", r"^[^a-y]{2}$"]
FORMATS = "date time date-time duration email hostname ipv4 ipv6 uuid uri binary unheard-of".split()


@pytest.fixture(scope="module")
def write(vocabulary):
    """Answers at temperature 2, from a model that is fond of closing things and of awkward digits."""
    fondness = np.zeros(VOCAB_SIZE, np.float32)
    for characters, bonus in (('"', 21), ("]}", 17), (",{[@.:", 15), ("029", 5), ("\\", 12)):
        fondness[[vocabulary.encode_within_answer(character)[0] for character in characters]] = bonus

    def write(schema, count=8, stop=(), **options):
        limits = replace(ROOMY, context_length=300)
        bench = Bench(vocabulary, ScriptedRunner(limits, lambda *state: logits_after(*state) + fondness))
        request = bench.add(
            prompt_of(5),
            constraint=Constraint("json", json.dumps(schema), **options),
            sampling=Sampling(temperature=2, seed=0),
            stopping=Stopping(strings=stop),
            num_choices=count,
        )
        bench.drain()
        answers = [bench.answers[request, choice] for choice in range(count)]
        assert not any(answer.error for answer in answers), answers[0].error
        return [answer.text for answer in answers if answer.finished.reason == "stop"]

    return write


@pytest.fixture(scope="module")
def allows(vocabulary):
    def allows(schema, text, **options):
        constraint = Constraint("json", json.dumps(schema), **options)
        return Grammar.compile(constraint, "", vocabulary).accepts(text)

    return allows


def validate(schema, text):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    kind(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER).validate(json.loads(text))


def random_schema(rng, depth):
    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.5}

    def child():
        return random_schema(rng, depth - 1)

    def an_object(**fixed):
        properties = fixed | {key: child() for key in rng.sample(KEYS, rng.randint(0, 3))}
        required = [key for key in properties if key in fixed or rng.random() < 0.7]
        others = rng.choice([False, False, {"type": "integer"}, True])
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": others,
        }

    low = rng.choice([-20, -1, 0, 0.5, 1, 99.99])
    high = low + rng.choice([4, 10.25, 1e6])
    lower, upper = rng.choice(["minimum", "exclusiveMinimum"]), rng.choice(["maximum", "exclusiveMaximum"])
    leaves = [
        lambda: {
            "type": rng.choice(["boolean", "null", "string", ["string", "null"], ["number", "boolean"]])
        },
        lambda: {"type": "string", **some(minLength=2, maxLength=5)},
        lambda: {"type": "string", "pattern": rng.choice(PATTERNS), **some(maxLength=9)},
        lambda: {"type": "string", "format": rng.choice(FORMATS)},
        lambda: {"type": "number", **some(**{lower: low, upper: high})},
        lambda: {"type": "integer", **some(**{lower: low, upper: high}, multipleOf=rng.randint(2, 3))},
        lambda: {"enum": rng.sample([1, 2.5, "x", "猫", "\x01", None, True, [1], {"k": "v"}], 3)},
    ]
    branches = [
        an_object,
        an_object,
        lambda: {"type": "array", "items": child(), **some(minItems=1, maxItems=3)},
        lambda: {"type": "array", "prefixItems": [child(), child()], "items": False, **some(minItems=2)},
        lambda: {"anyOf": [child(), child()]},
        lambda: {"anyOf": [{"$ref": rng.choice(["#", "#/$defs/shared"])}, {"type": "null"}]},
        lambda: {"oneOf": [an_object(kind={"const": tag}) for tag in ("cat", "dog")]},
        lambda: {"allOf": [{"type": "string", "maxLength": 8}, {"pattern": rng.choice(PATTERNS)}]},
        lambda: {"type": "object", "propertyNames": {"enum": KEYS[:3]}, "additionalProperties": child()},
    ]
    return rng.choice(branches if depth and rng.random() < 0.8 else leaves)()


@pytest.mark.parametrize("seed", range(10))
def test_an_answer_that_stops_fits_its_schema(write, seed):
    rng, num_checked = random.Random(seed), 0
    for _ in range(12):
        fields = {key: random_schema(rng, 2) for key in rng.sample(KEYS, 2)}
        shared = {"type": "array", "items": random_schema(rng, 1), "maxItems": 2}
        schema = {"type": "object", "properties": fields, "required": [*fields], "$defs": {"shared": shared}}
        stop = rng.choice([(), (), ("]",), ("null", "9")])
        for text in write(schema, 5, stop, is_closed=rng.random() < 0.5):
            validate(schema, text)
            num_checked += 1
    assert num_checked >= 20


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    colour: Colour


class Fork(pydantic.BaseModel):
    kind: Literal["fork", "split"] = "fork"
    left: Annotated["Leaf | Fork", pydantic.Field(discriminator="kind")]
    right: "Fork | None" = pydantic.Field(None, description="Beside a reference")


@pytest.mark.parametrize(
    "kind",
    [
        Fork,
        Annotated[Leaf | Fork, pydantic.Field(discriminator="kind")],
        datetime.date,
        datetime.datetime,
        datetime.time,
        uuid.UUID,
        pydantic.UUID4,
        pydantic.SecretStr,
        bytes,
        tuple[int, Colour],
        dict[datetime.date, bool],
        dict[uuid.UUID, bool],
        dict[Literal["a"], bool],
        dict[Annotated[str, pydantic.Field(min_length=2, max_length=3)], bool],
        dict[Colour, pydantic.PositiveFloat],
        dict[Annotated[str, pydantic.Field(pattern="^k")], bool],
        Annotated[float, pydantic.Field(gt=0, lt=1)],
        Annotated[float, pydantic.Field(ge=-1e300, le=1e300)],
        Annotated[int, pydantic.Field(ge=0, le=2**63 - 1)],
    ],
    ids=str,
)
def test_pydantic_reads_what_its_schemas_give(write, kind):
    adapter = pydantic.TypeAdapter(kind)
    texts = write(adapter.json_schema(), 12, is_closed=True)
    assert texts
    for text in texts:
        adapter.validate_json(text)


@pytest.mark.parametrize("name", WRITTEN_BY_LIBRARIES)
def test_schemas_from_zod_and_older_pydantic(write, allows, name):
    schema, example = WRITTEN_BY_LIBRARIES[name]["schema"], WRITTEN_BY_LIBRARIES[name]["example"]
    assert allows(schema, json.dumps(example, ensure_ascii=False))
    if not re.search(r"nullable|\\p\{", json.dumps(schema)):  # neither is known to the validator
        for text in write(schema):
            validate(schema, text)


@pytest.mark.parametrize(
    ("name", "limits"),
    [
        ("plain", {}),
        ("places", {"decimal_places": 2}),
        ("digits", {"max_digits": 4}),
        ("both", {"max_digits": 5, "decimal_places": 2}),
        ("fraction", {"max_digits": 2, "decimal_places": 2}),
    ],
)
def test_a_decimals_text_keeps_to_its_limits(write, name, limits):
    number, text = WRITTEN_BY_LIBRARIES[f"pydantic 2.13 decimal {name}"]["schema"]["anyOf"]
    answers = write(text, 30)
    assert number == {"type": "number"} and len(answers) > 20
    for answer in answers:
        pydantic.TypeAdapter(Annotated[Decimal, pydantic.Field(**limits)]).validate_json(answer)


def test_dates_are_those_of_the_calendar(vocabulary):
    dates = Grammar.compile(Constraint("json", '{"format": "date"}'), "", vocabulary)
    for year in (0, 1, 1900, 2000, 2023, 2024):
        for month, day in np.ndindex(14, 33):
            text = f"{year:04}-{month:02}-{day:02}"
            assert dates.accepts(f'"{text}"') == jsonschema.FormatChecker().conforms(text, "date"), text


@pytest.mark.parametrize("seed", range(4))
def test_a_range_allows_just_the_numbers_in_it(vocabulary, seed):
    rng = random.Random(seed)
    fractions = ["", ".0", ".00", ".01", ".10", ".2", ".25", ".9", ".90", ".99", ".999"]
    texts = [f"{whole}{rest}" for whole in (-100, -99, -1, "-0", 0, 1, 9, 99, 100) for rest in fractions]
    for _ in range(15):
        low, high = sorted(rng.sample([-99.99, -1, -0.25, 0, 0.01, 0.25, 1, 99.99, 100], 2))
        bounds = {
            rng.choice(["minimum", "exclusiveMinimum"]): low,
            rng.choice(["maximum", "exclusiveMaximum"]): high,
        }
        schema = {"type": "number", **dict(rng.sample(list(bounds.items()), rng.randint(1, 2)))}
        grammar = Grammar.compile(Constraint("json", json.dumps(schema)), "", vocabulary)
        for text in texts:
            # Zero and the bounds themselves lose some of their spellings with trailing zeros.
            if float(text) not in (low, high) and not re.fullmatch(r"-0|-?0\.0+", text):
                assert grammar.accepts(text) == jsonschema.Draft202012Validator(schema).is_valid(
                    float(text)
                ), (schema, text)


FIELD_K = {"type": "object", "properties": {"k": {"const": 1}}}


@pytest.mark.parametrize(
    ("schema", "options", "good", "bad"),
    [
        (FIELD_K, {}, '{"k": 1, "j": 2}', r'{"k": 1, "\u006b": 2}'),
        (FIELD_K, {"is_closed": True}, '{"k": 1}', '{"k": 1, "j": 2}'),
        (FIELD_K, {"whitespace": r"\s?"}, '{\n"k":1}', '{\u00a0"k":1}'),
        (FIELD_K, {"whitespace": ""}, '{"k":1}', '{"k": 1}'),
        (
            {"allOf": [FIELD_K, {"properties": {"j": {}}}]},
            {"is_closed": True},
            '{"k": 1, "j": 2}',
            '{"k": 2}',
        ),
        ({"type": "number", "exclusiveMaximum": 1}, {}, "0.999999", "0.99999999999999999"),
        ({"type": "number", "exclusiveMinimum": 0.1}, {}, "0.100001", "0.10000000000000000001"),
        ({"type": "integer", "maximum": 2**60 + 200}, {}, str(2**59), str(2**60 + 201)),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-15}, {}, "0.0000000000000001", "0"),
        ({"allOf": [{"type": "number"}, {"exclusiveMaximum": 100}]}, {}, "99.9", "100"),
        ({"type": "number", "exclusiveMaximum": 0.3, "multipleOf": 0.01}, {}, "0.29", "0.3"),
        ({"type": "integer", "exclusiveMaximum": -(2**53)}, {}, str(-(2**54)), str(-(2**53))),
        ({"pattern": r"^a\vb$"}, {}, r'"a\u000bb"', '"ab"'),
        ({"properties": {"k": {"pattern": r"^[^\x00]$"}}}, {}, '{"k": "a"}', r'{"k": "a", "\u006b": 2}'),
        (
            {"properties": {"a": {}, "b": {}}, "required": ["a"], "minProperties": 2},
            {"is_closed": True},
            '{"a": 1, "b": 1}',
            '{"a": 1}',
        ),
        (
            {"properties": {"k": {"oneOf": [{"type": "null"}, {"type": "string"}]}}},
            {"is_closed": True},
            "{}",
            '{"j": 1}',
        ),
        (
            {"oneOf": [{"type": "string", "nullable": True}, {"type": "number", "nullable": True}]},
            {},
            "null",
            "[]",
        ),
        ({"properties": {}, "nullable": True}, {"is_object": True}, "{}", "null"),
        ({"type": "string", "oneOf": [{"const": "a", "nullable": True}, {"const": "b"}]}, {}, '"a"', "null"),
        ({"properties": {"k": {"maxLength": 1.0}}}, {}, '{"k": "a"}', "1"),
        ({"format": "time"}, {}, '"23:59:59Z"', '"12:00:60Z"'),
        ({"type": "array", "uniqueItems": False}, {}, "[1, 1]", "1"),
        (
            {
                "$ref": "#tiny",
                "$defs": {"a": {"$anchor": "tiny", "const": 1}, "unused": {"not": {"const": 1}}},
            },
            {},
            "1",
            "2",
        ),
        ({"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", "const": 1}}}, {}, "1", "2"),
    ],
)
def test_edges(allows, schema, options, good, bad):
    assert allows(schema, good, **options) and not allows(schema, bad, **options)


@pytest.mark.parametrize(
    ("keyword", "field"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("not", {"not": {"type": "string"}}),
        ("if", {"if": {"type": "string"}, "then": {"minLength": 1}}),
        ("unevaluatedProperties", {"unevaluatedProperties": False}),
        ("propertyNames", {"propertyNames": {"format": "uri"}}),
        ("propertyNames", {"propertyNames": {"not": {}}}),
        ("minProperties", {"type": "object", "minProperties": 2}),
        ("pattern", {"type": "string", "pattern": "^(?!x)"}),
        ("pattern", {"pattern": "("}),
        ("oneOf", {"oneOf": [{"type": "string"}, {"type": "string", "maxLength": 3}]}),
        ("oneOf", {"oneOf": [FIELD_K, {"type": "object", "properties": {"k": {"const": 2}}}]}),
        ("$ref", {"$ref": "#/$defs/missing"}),
        ("$ref", {"$ref": "other.json"}),
        ("type", {"type": "text"}),
        ("properties", {"properties": ["a"]}),
        ("minLength", {"minLength": "3"}),
        ("maxLength", {"type": "string", "minLength": 5, "maxLength": 2}),
        ("const", {"const": 2**60 + 1}),
        ("minimum", {"minimum": 1e30}),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(allows, keyword, field):
    line = {"type": "object", "properties": {"a/b": field}, "required": ["a/b"]}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": {"$ref": "#/$defs/Line"},
        "minItems": 1,
        "$defs": {"Line": line},
    }
    with pytest.raises(RequestError, match=re.escape(f"'{keyword}' at #/$defs/Line/properties/a~1b ")):
        allows(schema, "")


@pytest.mark.parametrize(
    "written", [{"name": "a", "schema": FIELD_K}, {"total": "number"}, {"$defs": {"a": FIELD_K}}]
)
def test_what_only_looks_like_a_schema_is_refused(allows, written):
    with pytest.raises(RequestError, match="restricts nothing"):
        allows(written, "1")
    assert allows({"title": "Anything"}, "1")


def test_references_cannot_multiply_the_work(allows):
    def many(name):
        return [{"$ref": f"#/$defs/{name}"}] * 200

    tagged = {"type": "object", "properties": {"k": {"anyOf": [{"const": 1}] * 200}}, "required": ["k"]}
    with pytest.raises(RequestError, match="too large"):
        allows({"oneOf": many("a"), "$defs": {"a": {"anyOf": many("b")}, "b": tagged}}, "1")


@pytest.mark.parametrize("seed", range(4))
def test_a_malformed_schema_is_compiled_or_refused(allows, seed):
    rng, outcomes = random.Random(seed), set()
    keywords = "$id $ref $schema allOf anyOf discriminator enum exclusiveMinimum format items maxItems "
    keywords += "minProperties not nullable oneOf pattern properties propertyNames required type"

    def junk(depth):
        if depth and rng.random() < 0.6:
            return {key: junk(depth - 1) for key in rng.sample(keywords.split(), rng.randint(1, 3))}
        if depth and rng.random() < 0.5:
            return [junk(depth - 1), junk(depth - 1)]
        return rng.choice([None, True, False, 2, -1.5, 10**400, "#", "object", "date", "//[", [], {}])

    for _ in range(500):
        try:
            outcomes.add(
                allows({rng.choice(keywords.split()): junk(3)}, "{}", is_closed=seed % 2, is_object=seed == 3)
            )
        except RequestError:
            outcomes.add("refused")
    assert outcomes >= {True, "refused"}
