"""What the general path refuses to load, and what its runner does beyond the usual models and steps."""

import importlib.util
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import tiny_vlms
import tokenizers
import transformers
from PIL import Image
from scripted import greedy
from serving import file_bytes, noise
from tiny_vlms import save_tiny_vlm

from sightserve.engines import loading
from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.contract import Constraint, Delta, Failed, Request
from sightserve.engines.decoding.grammar import Grammar
from sightserve.engines.decoding.step_loop import StepLoop
from sightserve.engines.errors import RequestError, StartupError
from sightserve.engines.intake import Intake
from sightserve.engines.options import EngineOptions
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.engines.transformers import stepping
from sightserve.engines.transformers.family import GeneralFamily
from sightserve.engines.vocabulary import Vocabulary

PICTURE = Media(Modality.IMAGE, file_bytes(noise(60, 60)))
QUESTIONS = ["What is a list?", "Explain what a generator is, and when one is better than a list.", "Why?"]


@pytest.fixture
def load():
    opened = []

    def load(folder, **options):
        pictures, runner = loading.load_model(EngineOptions(model=str(folder), **options))
        opened.append(pictures)
        return Intake(pictures, runner.traits), runner

    yield load
    for pictures in opened:
        pictures.close()


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def answers(intake, runner, questions, count=10):
    """The logprobs of each, or its error. All start together."""
    loop, results = StepLoop(runner, 1), [[] for _ in questions]
    for number, parts in enumerate(questions):
        prompt = ChatTemplate(intake.info.chat_format).write([("user", parts)])
        loop.add(intake.prepare(Request(str(number), prompt, **greedy(count)))[1])
    while loop.has_work:
        for number, event in loop.step():
            if isinstance(event, Delta):
                results[int(number)] += [entry.chosen.value for entry in event.logprobs]
            elif isinstance(event, Failed):
                results[int(number)] = event.error
    return results, loop.take_vitals().counts


def expected(reference, question, count=10):
    return pytest.approx(reference.answer([{"role": "user", "content": question}], count)[2], abs=2e-4)


def test_a_text_model_with_a_recurrent_state_takes_turns(load, tmp_path, caplog):
    reference = save_tiny_vlm(tiny_vlms.lfm2, tmp_path)
    with caplog.at_level("INFO"):
        intake, runner = load(tmp_path, step_tokens=7)
    assert "answers take turns, and prompts are not cached" in caplog.text
    found, _ = answers(intake, runner, [[question] for question in QUESTIONS])
    assert found == [expected(reference, question) for question in QUESTIONS]


@pytest.mark.parametrize("make", [tiny_vlms.lfm2, tiny_vlms.gemma3])
def test_a_step_that_fails_midway_harms_no_other_request(load, tmp_path, make):
    reference = save_tiny_vlm(make, tmp_path)
    intake, runner = load(tmp_path)
    (poison,) = reference.tokenizer.encode("a~", add_special_tokens=False)[-1:]
    model, seen = runner._stepper.model, []

    def fail_once_the_cache_is_written(*_):
        if poison in seen[-1]:
            raise MemoryError

    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.get_output_embeddings().register_forward_pre_hook(fail_once_the_cache_is_written)
    (first, failed, last), _ = answers(intake, runner, [["What is a list?"], ["What is a~"], [QUESTIONS[1]]])
    assert isinstance(failed, Exception)
    assert [first, last] == [expected(reference, question) for question in QUESTIONS[:2]]


def test_keys_for_cross_attention_count_against_the_cache(load, tmp_path):
    save_tiny_vlm(tiny_vlms.mllama, tmp_path)
    intake, runner = load(tmp_path, context_length=64)
    # Four tiles of five patches in one layer are as large as ten tokens in the other two.
    assert intake.info.picture_tokens((60, 60), "auto") == 1 + 10
    assert not intake.info.chat_format.sees_all_pictures
    questions = [[PICTURE, "One"], [PICTURE, PICTURE, "Two"]]
    roomy, counts = answers(intake, runner, questions)
    assert not counts["num_preemptions"]
    runner.traits = replace(runner.traits, limits=replace(runner.traits.limits, kv_tokens=80))
    tight, counts = answers(intake, runner, questions)
    assert counts["num_preemptions"] and tight == [pytest.approx(values, abs=2e-4) for values in roomy]
    with pytest.raises(RequestError, match="maximum context length is 64"):
        answers(intake, runner, [[PICTURE] * 6])


def test_a_model_that_steps_otherwise_than_generate_is_refused(load, tmp_path, monkeypatch):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    right = stepping._positions
    monkeypatch.setattr(stepping, "_positions", lambda state, row: right(state, row) + 1)
    with pytest.raises(StartupError, match="would not answer here as it does in transformers"):
        load(tmp_path)


def test_a_model_that_keeps_state_outside_its_cache_is_refused(load, tmp_path):
    tokenizer = tiny_vlms.lfm2()[0]
    settings = tiny_vlms.text_config(tokenizer, lru_width=64, attention_window_size=16)
    save_tiny_vlm(lambda: (tokenizer, transformers.RecurrentGemmaConfig(**settings)), tmp_path)
    with pytest.raises(StartupError, match="read in parts, and take turns"):
        load(tmp_path)


def test_a_long_step_shows_that_it_goes_on(tmp_path):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    pulses = []
    pictures, runner = loading.load_model(EngineOptions(model=str(tmp_path)), lambda: pulses.append(1))
    pulses.clear()
    answers(Intake(pictures, runner.traits), runner, [[PICTURE, "What?"]], count=1)
    pictures.close()
    assert len(pulses) == 2 + 3 + 3  # the tower's layers, and the decoder's for the bundle and the rest


def test_pictures_reach_the_processor_within_bounds(load, tmp_path, monkeypatch):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    intake, runner = load(tmp_path)
    photo = file_bytes(Image.new("RGB", (4000, 1000)))
    prompt = Prompt.join([Media(Modality.IMAGE, photo, detail) for detail in ("low", "auto", "original")])
    (pictures,) = intake.pictures.decode(prompt, lambda: True)["images"]
    assert [picture.size for picture in pictures] == [(512, 128), (2048, 512), (4000, 1000)]
    with pytest.raises(RequestError, match="Image 2 is over 200 times as long"):
        answers(intake, runner, [[PICTURE, Media(Modality.IMAGE, file_bytes(noise(1, 2000)))]])
    monkeypatch.setattr("sightserve.engines.transformers.intake.MAX_PIXELS", 10_000)
    with pytest.raises(RequestError, match="10,000 pixels at most"):
        answers(intake, runner, [[PICTURE] * 3])


def test_a_window_for_sound_is_found_where_gemma_keeps_it(tmp_path):
    save_tiny_vlm(tiny_vlms.qwen2_audio, tmp_path)
    family = GeneralFamily(tmp_path)
    family.listener = transformers.Gemma3nAudioFeatureExtractor()
    assert family.most_samples == 30 * 16000


def test_a_template_gets_a_system_message_in_the_form_that_it_reads(tmp_path):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    parts = "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    for system in "{{ m.content | trim }}", parts:
        turn = f"{{% if m.role == 'system' %}}{system}{{% else %}}{parts}{{% endif %}}|"
        (tmp_path / "chat_template.jinja").write_text(f"{{% for m in messages %}}{turn}{{% endfor %}}")
        template = ChatTemplate(GeneralFamily(tmp_path).chat_format())
        assert template.write([("system", ["Be ", "brief."]), ("user", ["Hi"])]).text == "Be brief.|Hi|"


def test_tokens_for_html_tags_are_text(tmp_path):
    tokenizer = transformers.GemmaTokenizer(**tiny_vlms.trained(["<pad>", "<eos>", "<td>", "<think>"], False))
    tokenizer.add_tokens([tokenizers.AddedToken(name, special=False) for name in ("<td>", "<think>")])
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = Vocabulary(tmp_path, definition, len(tokenizer), ["<eos>"])
    cell, think = tokenizer.convert_tokens_to_ids(["<td>", "<think>"])
    typed = vocabulary.encode([Text("<td><think>", typed=True)])
    assert typed[0] == cell and think not in typed
    assert Grammar.compile(Constraint("regex", "<t.+"), "", vocabulary, "").allowed()[
        [cell, think]
    ].tolist() == [True, False]


def test_code_that_comes_with_a_model_is_never_run(load, tmp_path):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    (tmp_path / "custom_generate").mkdir()
    for name in "own.py", "custom_generate/generate.py":
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = "AutoConfig", "AutoModelForImageTextToText", "AutoProcessor", "AutoImageProcessor"
    for name in "config.json", "processor_config.json":
        edit(tmp_path / name, auto_map=dict.fromkeys(classes, "own.Own"))
    edit(tmp_path / "config.json", attn_implementation="owner/kernel", _attn_implementation="owner/kernel")
    _, runner = load(tmp_path)
    assert runner._stepper.text_config._attn_implementation == "sdpa"
    edit(tmp_path / "config.json", model_type="own")
    with pytest.raises(StartupError, match=r"'own' is not supported.*never run"):
        load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_served_is_named(load, tmp_path):
    save_tiny_vlm(tiny_vlms.llava, tmp_path)
    with pytest.raises(StartupError, match="runs fp32, bf16 and fp16, but not int8"):
        load(tmp_path, precision="int8")
    with pytest.raises(StartupError, match=r"'llava' is not supported in torch.*--engine transformers"):
        load(tmp_path, engine="torch")
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    weights = {name: tensor.clone() for name, tensor in weights.items() if "linear_2.weight" not in name}
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks 1 of the model's tensors, such as .*linear_2"):
        load(tmp_path)


def test_only_a_model_that_takes_sound_needs_pyav(load, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    save_tiny_vlm(tiny_vlms.qwen2_audio, tmp_path)
    with pytest.raises(StartupError, match=r"Install sightserve\[media\]"):
        load(tmp_path)
    code = "import sys; sys.modules['av'] = None; import sightserve.engines.transformers.loading"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.skipif(bool(importlib.util.find_spec("torchvision")), reason="torchvision is installed")
def test_a_package_that_a_processor_needs_is_named(load, tmp_path):
    tiny_vlms.qwen_tokenizer("<|image_pad|>").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "qwen2_5_vl"}')
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen2_5_VLProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=r"needs torchvision. Run `pip install torchvision torch==2"):
        load(tmp_path)
