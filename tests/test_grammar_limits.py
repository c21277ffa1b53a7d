"""What a constraint may cost. Each test counts work or reads a refusal; none looks at a clock."""

import itertools
import json
from contextlib import closing
from types import SimpleNamespace

import pytest
from referencing import Resource
from scripted import Bench, prompt_of

from sightserve.engines.contract import Constraint, Stopping
from sightserve.engines.decoding import grammar, trial
from sightserve.engines.decoding.grammar import Grammar
from sightserve.engines.errors import RequestError
from sightserve.engines.sandbox import Sandbox
from sightserve.engines.schemas.flat import FlatSchema
from sightserve.engines.schemas.limits import Work
from sightserve.engines.schemas.narrowing import narrow
from sightserve.server.generation.constraints import constraint_of
from sightserve.server.generation.descriptions import fields_of
from sightserve.server.generation.options import Options
from sightserve.server.tools.picking import Picking
from sightserve.server.tools.toolbox import Function, Selection, toolbox_of

TEXT, LONG = {"type": "string"}, "x" * 5000
KINDS = [TEXT, {"type": "number", "minimum": 0}, {"format": "date"}, {"anyOf": [TEXT, {"type": "null"}]}]


def as_json(schema):
    return Constraint("json", json.dumps(schema))


def as_grammar(source):
    return Constraint("grammar", source)


def an_object(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def fields(count):
    return {f"field_{n}": KINDS[n % 4] | {"description": "What the field is for."} for n in range(count)}


def chain(length, link, last):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): last}}


def picking_among(schemas):
    functions = {f"tools[{n}]": Function(name=f"t{n}", parameters=one) for n, one in enumerate(schemas)}
    return Picking(toolbox_of(functions, Selection("auto"), True)).constraint()


@pytest.fixture
def compiled(vocabulary):
    return lambda constraint, scope="": Grammar.compile(constraint, "", vocabulary, scope)


@pytest.fixture
def processes(monkeypatch):
    """New ones, whose output this test captures."""
    with closing(Sandbox(1, trial.MAX_MEMORY_BYTES)) as processes:
        monkeypatch.setattr(trial, "_sandbox", processes)
        yield processes


@pytest.mark.parametrize(
    ("constraint", "answer"),
    [
        (as_json({"type": "object", "properties": fields(1000)}), '{"field_996": "a"}'),
        (as_json({"enum": [f"label {n}" for n in range(10_000)]}), '"label 9999"'),
        (Constraint("choice", json.dumps([f"label {n}" for n in range(10_000)])), "label 9999"),
        (picking_among([an_object(**fields(10))] * 128), "t127"),
        (as_json({"type": "array", "items": {"maxLength": 2**31}, "maxItems": 10**9}), '["a"]'),
        (Constraint("json", '{"items": ' * 99 + "{}" + "}" * 99), "[[]]"),
    ],
    ids=["optional fields", "enum", "choices", "tools", "vast bounds", "deepest"],
)
def test_large_honest_constraints_are_honoured(compiled, constraint, answer):
    assert compiled(constraint).accepts(answer)


@pytest.mark.parametrize("depth", [101, 50_000])
def test_depth_is_refused_alike_in_server_and_engine(compiled, depth):
    deep = Constraint("json", '{"a":' * (depth - 1) + "{}" + "}" * (depth - 1))
    for reader in (fields_of, compiled):
        with pytest.raises(RequestError, match="nested more than 100 levels"):
            reader(deep)


@pytest.mark.parametrize(
    "options", [{"regex": "a" * 500_001}, {"guided_json": {}, "guided_whitespace_pattern": " " * 500_001}]
)
def test_what_is_too_long_never_leaves_the_server(options):
    with pytest.raises(RequestError, match="longer than 500,000"):
        constraint_of(Options(**options))


def test_tools_share_one_length_and_one_budget(compiled):
    with pytest.raises(RequestError, match="2,000,000 characters in all"):
        picking_among([{"description": "a" * 20_000}] * 128)
    names = {"$ref": "#/$defs/names"}
    wordy = {
        "properties": {str(n): {"type": "object", "propertyNames": names} for n in range(100)},
        "$defs": {"names": {"enum": [LONG]}},
    }
    assert compiled(picking_among([wordy])).accepts("t0")
    with pytest.raises(RequestError, match="references make it too large"):
        compiled(picking_among([wordy] * 10))


def test_our_work_grows_in_line_with_the_schema():
    def work_for(count):
        narrow(FlatSchema(json.dumps(an_object(**fields(count))), work := Work()), True, True)
        return work.spent

    assert 9 < work_for(1000) / work_for(100) < 11


def test_a_schema_is_searched_for_names_once(monkeypatch):
    searched, anchors = [], Resource.anchors
    monkeypatch.setattr(Resource, "anchors", lambda self: searched.append(self) or anchors(self))
    FlatSchema(json.dumps({"anyOf": [{"$ref": "#a"}] * 50, "$defs": {"a": {"$anchor": "a"}}}))
    assert len(searched) == 52


def test_long_addresses_count_as_work():
    with pytest.raises(RequestError, match="too large"):
        fields_of(as_json({"$id": "urn:" + "b/" * 5000, "anyOf": [{"$id": "c"}] * 1000}))


@pytest.mark.parametrize(
    "constraint",
    [
        as_json(
            chain(40, lambda rest: an_object(**dict.fromkeys("ab", {"type": "object"} | rest)), an_object())
        ),
        Constraint("regex", "(?i)" + r"\p{Any}" * 50_000),
        as_grammar("\n" * 400_000 + 'root ::= "a"'),
        as_grammar("start: A0\n" + "".join(f"A{n}: A{n + 1} A{n + 1}\n" for n in range(40)) + "A40: /[ab]/"),
    ],
    ids=["memory", "time in Rust", "time in Python", "llguidance's own limit"],
)
def test_a_costly_constraint_is_refused_quietly_and_the_next_is_served(
    compiled, processes, capfd, constraint
):
    with pytest.raises(RequestError, match="takes too much work"):
        compiled(constraint)
    assert compiled(Constraint("regex", "a+"), scope=constraint.source).accepts("aa")
    assert capfd.readouterr() == ("", "")


def test_a_dead_process_fails_no_constraint(compiled, processes):
    assert compiled(Constraint("regex", "alive")).accepts("alive")
    (idle,) = processes._idle
    idle.kill()
    idle.wait()
    assert compiled(Constraint("regex", "dead")).accepts("dead")


def test_a_constraint_is_tried_once_in_each_scope(compiled, monkeypatch):
    asked, ask = [], trial._sandbox.submit
    monkeypatch.setattr(trial._sandbox, "submit", lambda *order: asked.append(order) or ask(*order))
    for scope in "aaba":
        assert compiled(Constraint("regex", "once"), scope).accepts("once")
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("constraint", "ending"),
    [
        (Constraint("json", '{"a": }'), "it is not JSON at line 1, column 7."),
        (Constraint("json", '{"const": ' + "9" * 5000 + "}"), "a value in it is malformed."),
        (as_json({"$id": "http://[", "items": {"$id": "a"}}), "a value in it is malformed."),
        (as_grammar("root ::= " + "(" * 5000), "it is nested too deeply."),
        (as_grammar('root ::= "a\\'), "it is neither Lark nor GBNF."),
        (as_grammar("root ::= missing"), "(Rule 'missing' not found)"),
        (
            as_grammar('start: p::0x0\np::_: p::set_bit(1) %if bit_clear(1) | "a"'),
            "the compiler cannot read it.",
        ),
    ],
)
def test_a_refusal_says_nothing_of_python_or_rust(compiled, constraint, ending):
    with pytest.raises(RequestError) as refused:
        compiled(constraint)
    assert str(refused.value).endswith(ending)


@pytest.mark.parametrize(
    "constraint",
    [
        as_json({"type": "array", "items": {"const": LONG}, "minItems": 100}),
        as_json({"type": "array", "allOf": [{"items": {"const": LONG}}, {"minItems": 100}]}),
        as_json({"type": "array", "items": {"type": "string", "pattern": "^x{5000}$"}, "minItems": 100}),
        as_json(chain(7, lambda rest: an_object(a=rest, b=rest), {"const": LONG})),
        Constraint("regex", "((x{1000}){1000}){1000}"),
        as_grammar(f'start: X{{100}}\nX: "{LONG}"'),
        as_grammar('start: X~100\nX: Y{50}\nY: ("x" "x"){40}'),
        as_grammar(f'start: a\na: "{LONG}" a'),
        as_grammar(f'start: a{{100}}\na: %json {{"const": "{LONG}"}}'),
    ],
    ids=range(9),
)
def test_a_vast_forced_run_is_written_a_token_at_a_time(vocabulary, constraint):
    bench = Bench(vocabulary)
    answer = bench.answer(prompt_of((1,)), constraint=constraint, stopping=Stopping(60))
    assert "xxx" in answer.text and answer.finished.reason == "length"
    assert max(len(row.token_ids) for (row,) in bench.runner.steps[1:]) == 1


@pytest.mark.parametrize(
    "constraint",
    [
        as_json(an_object(name={"format": "uuid"}, next={"anyOf": [{"$ref": "#"}, {"type": "null"}]})),
        as_json(an_object(name={"enum": [LONG, "b"]})),
        as_grammar('root ::= "name = " value\nvalue ::= [0-9]{1,500} | "(" value ")"'),
    ],
    ids=["recursive", "long constant", "GBNF"],
)
def test_ordinary_grammars_keep_their_forcing(compiled, constraint):
    assert compiled(constraint).take_forced(10)


def test_a_vast_run_of_short_terminals_is_refused(compiled):
    with pytest.raises(RequestError, match="forces more than 100,000 bytes"):
        compiled(as_grammar(f'start: "{"x" * 80}"{{2000}}')).take_forced(10)


def test_the_choices_of_a_request_share_one_allowance_on_the_step_loop(vocabulary, monkeypatch):
    def error_when_each_call_takes(seconds, num_choices):
        clock = itertools.count(step=seconds)
        monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
        answer = Bench(vocabulary).answer(
            prompt_of(5),
            constraint=Constraint("regex", "[0-9]{99}"),
            stopping=Stopping(20),
            num_choices=num_choices,
        )
        return answer.error

    assert not error_when_each_call_takes(0.003, 8) and not error_when_each_call_takes(0.015, 1)
    assert "too much work" in str(error_when_each_call_takes(0.015, 8))
