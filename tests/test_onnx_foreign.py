"""ONNX folders that we had no hand in, against onnxruntime-genai's answers."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from serving import content

from sightserve.engines.errors import StartupError
from sightserve.engines.onnx.runner import OnnxRunner
from sightserve.engines.options import EngineOptions
from sightserve.engines.runner import Row


def edited(source, target, edit):
    """A folder with the same files, but for an edited config."""
    for path in source.iterdir():
        if path.name != "genai_config.json":
            (target / path.name).hardlink_to(path)
    config = json.loads((source / "genai_config.json").read_text())
    edit(config)
    (target / "genai_config.json").write_text(json.dumps(config))
    return target


def assert_answers(server, folder, at_once):
    expected = json.loads((folder / "expected.json").read_text())
    cases = expected["cases"] * (3 if at_once else 1)
    options = {"max_tokens": expected["max_new_tokens"], "extra": {"cache_prompt": at_once}}
    with ThreadPoolExecutor(len(cases) if at_once else 1) as pool:
        replies = pool.map(lambda case: server.ask(case["messages"], **options), cases)
    for case, reply in zip(cases, replies, strict=True):
        assert (content(reply), reply.choices[0].finish_reason) == (case["text"], case["finish_reason"])
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
            len(case["prompt_ids"]),
            len(case["generated_ids"]),
        )
    return reply.system_fingerprint


@pytest.mark.parametrize("name", ["fp32", "int4", "pipeline", "pipeline-phased"])
def test_answers_alone_and_in_a_batch(serve, foreign_folders, name):
    with serve(foreign_folders / name) as server:
        assert (
            assert_answers(server, foreign_folders / name, at_once=False)
            == f"onnx-{'int4' if name == 'int4' else 'fp32'}"
        )
        if name != "int4":  # its kernels round one row otherwise than many
            assert_answers(server, foreign_folders / name, at_once=True)


def test_long_flag_names_and_a_cache_that_is_not_shared(serve, foreign_folders, tmp_path):
    def edit(config):
        config["search"]["past_present_share_buffer"] = False
        (stages,) = config["model"]["decoder"]["pipeline"]
        stages["transformer_prompt"]["run_on_nth_token_generation"] = stages["transformer_prompt"].pop(
            "run_on_token_gen"
        )
        stages["transformer_token"]["run_on_first_token_generation"] = stages["transformer_token"].pop(
            "run_on_prompt"
        )
        config["model"]["decoder"]["pipeline"] = [{name: stage} for name, stage in stages.items()]

    with serve(edited(foreign_folders / "pipeline-phased", tmp_path, edit), "--step-tokens", 16) as server:
        assert_answers(server, tmp_path, at_once=True)


def test_one_call_batches_rows_of_different_lengths_across_an_idle_slot(foreign_folders):
    runner = OnnxRunner(foreign_folders / "pipeline-phased", EngineOptions())
    prompts = {0: [5, 6, 7, 8, 9, 10], 1: [20, 21], 2: [30, 31, 32]}
    alone = {slot: runner.run([Row(slot, 0, [*ids, 40], 1)])[slot] for slot, ids in prompts.items()}
    for slot, ids in prompts.items():
        runner.keep(slot, slot, len(ids))
    rows = {slot: Row(slot, len(ids), [40], 1) for slot, ids in prompts.items()}
    assert runner._caller.group([rows[2], rows[0]]) == [[rows[0], rows[2]]]
    together = runner.run([rows[2], rows[0]]) | runner.run([rows[1]])
    for slot in prompts:
        np.testing.assert_allclose(together[slot], alone[slot], atol=1e-3)


@pytest.mark.parametrize(("limit", "many", "unnamed"), [(None, 3, 0), (4, 3, 4), (2, 2, 2)])
def test_each_stage_has_its_own_session_options(small_export, tmp_path, monkeypatch, limit, many, unnamed):
    monkeypatch.setattr("sightserve.engines.onnx.sessions.thread_limit", lambda: limit)

    def edit(config):
        decoder = config["model"]["decoder"]
        decoder["session_options"] = {"intra_op_num_threads": 3, "log_id": "decoder"}
        decoder["pipeline"][0]["transformer"]["session_options"] = {
            "log_id": "own",
            "session.set_denormal_as_zero": "0",
        }
        decoder["pipeline"][0]["head"] |= {
            "session_options": {"log_id": "heir"},
            "inherit_session_options": True,
        }

    runner = OnnxRunner(edited(small_export / "onnx", tmp_path, edit), EngineOptions())
    options = [stage.session.runtime.get_session_options() for stage in runner._pipeline.stages]
    expected = [("decoder", many), ("own", unnamed), ("heir", many)]
    assert [(o.logid, o.intra_op_num_threads) for o in options] == expected
    assert options[1].get_session_config_entry("session.set_denormal_as_zero") == "0"


HEAD = "model.decoder.pipeline.head"


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("model.decoder.sliding_window", {"window_size": 64}, None),
        ("model.decoder.layer_types", ["conv"], None),
        ("model.decoder.inputs.past_names", "past_%d", None),
        ("model.decoder.inputs.block_table", "table", None),
        ("model.decoder.session_options", {"custom_ops_library": "x.so"}, "custom_ops_library"),
        ("model.decoder.session_options", {"provider_options": [{"qnn": {}}]}, "provider_options"),
        ("model.decoder.session_options", {"intra_op_num_threads": "many"}, "intra_op_num_threads"),
        ("model.encoder", {}, None),
        ("model.vocab_size", 32000, None),
        ("model.decoder.head_size", 16, None),
        ("model.decoder.session_options", {"config_entries": [1]}, "config_entries"),
        ("model.context_length", 0, None),
        ("model.vision", {"filename": "v.onnx", "pipeline": []}, "model.vision.pipeline"),
        ("engine", {"dynamic_batching": {}}, "engine.dynamic_batching"),
        ("search.num_beams", 4, None),
        (f"{HEAD}.filename", "../head.onnx", None),
        (f"{HEAD}.filename", "/head.onnx", None),
        (f"{HEAD}.filename", "absent.onnx", None),
        (f"{HEAD}.reset_session_idx", 0, None),
        (f"{HEAD}.inputs", ["hidden_states", "mystery"], None),
        (f"{HEAD}.output_names_forwarder", {"mystery": "x"}, None),
        (f"{HEAD}.run_on_token_gen", False, "run_on_token_gen"),
        (
            "model.decoder.pipeline.transformer.output_names_forwarder",
            {"hidden_states": "x"},
            f"{HEAD}.inputs",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(small_export, tmp_path, key, value, named):
    def edit(config):
        (config["model"]["decoder"]["pipeline"],) = config["model"]["decoder"]["pipeline"]
        *path, last = key.split(".")
        for step in path:
            config = config.setdefault(step, {})
        config[last] = value

    with pytest.raises(StartupError, match=named or key):
        OnnxRunner(edited(small_export / "onnx", tmp_path, edit), EngineOptions())
