"""Send a server of its own what schemathesis makes of its /openapi.json. Needs the dev extra.

    python benchmarks/fuzz_api.py [--cases 100] [--seed 1] [SERVE ARGS]

Fails on a server error, a reply that its description does not allow, or a traceback in the log.
The model is a tiny one unless SERVE ARGS name another. No URL is fetched.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

import hypothesis
import schemathesis
from hypothesis import strategies as st
from schemathesis import GenerationMode, checks
from schemathesis.core.failures import FailureGroup
from schemathesis.errors import SerializationNotPossible

TESTS = Path(__file__).resolve().parents[1] / "tests"
TINY_MODEL = TESTS / "stored" / "export-format-1"
CHECKS = [checks.not_a_server_error, checks.status_code_conformance, checks.response_schema_conformance]
MOST_TOKENS, MOST_CHOICES = 24, 3
# Schemathesis seldom or never makes these.
ODD_VALUES = [
    "\ud800",
    "\0",
    "",
    " ",
    "<image>",
    "é" * 300,
    2**63,
    -(2**63) - 1,
    10**399,
    1e308,
    5e-324,
    [],
    {},
]
BATCH_LINE = {"custom_id": "a", "body": {"prompt": "Hi", "max_tokens": 1}}


class Fuzzer:
    def __init__(self, server):
        self.statuses, self.faults = defaultdict(Counter), []
        self._http, self._model = server.http, Path(server.model).name
        self._schema = schemathesis.openapi.from_url(f"{server.url}/openapi.json")

    def run(self, num_cases, seed, modes=tuple(GenerationMode)):
        """That many for each operation and mode, and five times as many for those that generate."""
        for operation in (result.ok() for result in self._schema.get_all_operations()):
            for mode in modes:
                with suppress(hypothesis.errors.Unsatisfiable, schemathesis.core.control.SkipTest):
                    self._run_one(operation, mode, num_cases, seed)

    def _run_one(self, operation, mode, num_cases, seed):
        content = operation.definition.raw.get("requestBody", {}).get("content", {})
        examples = [one["value"] for one in content.get("application/json", {}).get("examples", {}).values()]

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=num_cases * (5 if examples and mode.is_positive else 1),
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
            deadline=None,
            database=None,
        )
        @hypothesis.given(operation.as_strategy(mode), st.randoms(use_true_random=True))
        def send(case, chance):
            if mode.is_positive and chance.random() < 0.8:
                _make_plausible(case, examples, {} if examples else self._fresh_ids(), chance)
                if case.media_type == "application/json" and chance.random() < 0.3:
                    # A new case, since schemathesis validates an edited one, and fails on a lone surrogate.
                    case = operation.Case(body=_with_odd_value(case.body, chance), media_type=case.media_type)
            self._send(case)

        send()

    def _fresh_ids(self):
        upload = {"file": json.dumps(BATCH_LINE).encode()}
        file_id = self._http.post("/v1/files", data={"purpose": "batch"}, files=upload).json()["id"]
        batch = {"input_file_id": file_id, "endpoint": "/v1/completions"}
        batch_id = self._http.post("/v1/batches", json=batch).json()["id"]
        return batch | {"file_id": file_id, "batch_id": batch_id, "name": self._model}

    def _send(self, case):
        try:
            response = case.call(timeout=120)
        except SerializationNotPossible:
            return
        self.statuses[case.operation.label][response.status_code] += 1
        sent = f"{case.operation.label} {case.path_parameters} {case.query} {case.body!a}"
        if response.headers.get("content-type", [""])[0].startswith("text/event-stream"):
            if b'"server_error"' in response.content:  # too late for a status
                self.faults.append(f"{sent}\nThe stream ends in a server error.")
            return
        try:
            case.validate_response(response, checks=CHECKS)
        except FailureGroup as group:
            self.faults += [f"{sent}\n{fault.title}: {fault.message[:500]}" for fault in group.exceptions]


def _make_plausible(case, examples, ids, chance):
    """Random ids name nothing, and among fifty random fields some two always contradict each other."""
    case.path_parameters = {name: ids.get(name, value) for name, value in case.path_parameters.items()}
    if not isinstance(case.body, dict):
        return
    if examples and case.media_type == "application/json":
        example = chance.choice(examples)
        names = [name for name in sorted(case.body) if name not in example or chance.random() < 0.3]
        kept = chance.sample(names, min(len(names), chance.randint(1, 4)))
        usual = {"temperature": 1, "max_tokens": MOST_TOKENS, "stream": chance.random() < 0.3}
        case.body = example | usual | {name: case.body[name] for name in kept}
        case.body["n"] = min(case.body.get("n", 1), MOST_CHOICES)
    elif case.path == "/v1/files":
        case.body = {"file": b"data"} | case.body
    elif examples:
        case.body = {
            name: value for name, value in case.body.items() if name in ("prompt", "system", "detail")
        }
        case.body = {"prompt": "Hi", "max_tokens": str(MOST_TOKENS)} | case.body
    case.body = {name: ids.get(name, value) for name, value in case.body.items() if name != "model"}


def _with_odd_value(value, chance):
    if not (value and isinstance(value, dict | list)):
        return chance.choice([odd for odd in ODD_VALUES if type(odd) is type(value)] or ODD_VALUES)
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = _with_odd_value(value[key], chance)
    return value


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--cases", type=int, default=100, help="for each operation, valid and invalid")
    parser.add_argument("--seed", type=int, default=1)
    arguments, for_server = parser.parse_known_args()
    if not for_server or for_server[0].startswith("-"):
        for_server.insert(0, TINY_MODEL)

    sys.path.append(str(TESTS))
    from serving import Server

    with (
        tempfile.TemporaryDirectory() as folder,
        Server(*for_server, "--no-urls", "--data-dir", folder) as server,
    ):
        fuzzer = Fuzzer(server)
        try:
            fuzzer.run(arguments.cases, arguments.seed)
        finally:
            if "Traceback" in (log := server.log):
                print(log[log.index("Traceback") :][:10_000])
                fuzzer.faults.append(f"The log has {log.count('Traceback')} tracebacks. The first is above.")
            print(*fuzzer.faults, sep="\n\n")
    total = sum(fuzzer.statuses.values(), Counter())
    for label, statuses in [*fuzzer.statuses.items(), ("All", total)]:
        print(f"{label:40}{statuses.total():6} cases  {dict(sorted(statuses.items()))}")
    sys.exit(f"{len(fuzzer.faults)} faults" if fuzzer.faults else 0)


if __name__ == "__main__":
    main()
