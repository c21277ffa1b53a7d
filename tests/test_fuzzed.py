"""A little of what `benchmarks/fuzz_*.py` do at length, and the inputs that have broken something."""

import pytest
from fuzz_api import Fuzzer
from puppet import Puppet


def test_generated_requests_meet_no_server_error(smolvlm, vocabulary, caplog):
    with Puppet(smolvlm, vocabulary) as puppet:
        fuzzer = Fuzzer(puppet)
        fuzzer.run(num_cases=4, seed=1)
    assert fuzzer.faults == []
    assert [record.message for record in caplog.records if record.exc_info] == []
    assert all(fuzzer.statuses[f"POST /v1/{route}"][200] for route in ("chat/completions", "responses"))


@pytest.mark.parametrize("field", ["parameters", "output_schema"])
def test_a_response_never_repeats_a_number_that_json_lacks(puppet, field):
    tool = f'{{"type": "function", "name": "a", "{field}": {{"maximum": 1e999}}}}'
    body = f'{{"input": "Hi", "tool_choice": "none", "tools": [{tool}]}}'
    response = puppet.http.post("/v1/responses", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, f"tools[0].{field}")
