"""A little of what `benchmarks/fuzz_*.py` do at length, and the inputs that have broken something."""

from fuzz_api import Fuzzer
from puppet import Puppet


def test_generated_requests_meet_no_server_error(smolvlm, vocabulary, caplog):
    with Puppet(smolvlm, vocabulary) as puppet:
        fuzzer = Fuzzer(puppet)
        fuzzer.run(num_cases=4, seed=1)
    assert fuzzer.faults == []
    assert [record.message for record in caplog.records if record.exc_info] == []
    assert all(fuzzer.statuses[f"POST /v1/{route}"][200] for route in ("chat/completions", "responses"))
