"""Phi-3-Vision against the outputs of Microsoft's reference code on a seeded checkpoint."""

import hashlib
import json
import re

import numpy as np
import pytest
from PIL import Image
from serving import content, image, token_bytes

from sightserve.engines.errors import RequestError
from sightserve.engines.families import family_of
from sightserve.engines.families.phi3v import draw_canvas
from sightserve.engines.prompt import Media, Modality, Prompt, Text

FOLDERS = {"3": "Phi-3-vision-128k-instruct", "3.5": "Phi-3.5-vision-instruct"}


@pytest.fixture(scope="module")
def root(shared):
    return shared / "phi3v"


@pytest.fixture(scope="module")
def golden(root):
    return json.loads((root / "golden.json").read_text())


@pytest.fixture(scope="module")
def families(root):
    return {variant: family_of(root / "hub-files" / name) for variant, name in FOLDERS.items()}


def with_inline_images(messages, root):
    def inline(part):
        return image((root / part["image_url"]["url"]).read_bytes()) if "image_url" in part else part

    return [
        m if isinstance(m["content"], str) else m | {"content": list(map(inline, m["content"]))}
        for m in messages
    ]


def test_token_ids(golden, families, root):
    vocabulary = families["3.5"].vocabulary(32064)
    for case in golden["tokenizer_cases"] + golden["cases"]:
        files = iter([entry["file"] for entry in case.get("images", [])])
        first, *rest = re.split(r"<\|image_\d+\|>", case["prompt"])
        pieces = [Text(first)]
        for stretch in rest:
            pieces += [
                Media(Modality.IMAGE, (root / next(files, "images/banner.png")).read_bytes()),
                Text(stretch),
            ]
        family = families[case.get("variant", "3.5")]
        tokens = family.tokenise(Prompt.join(pieces), vocabulary).tokens
        expected = [
            t for item in case["input_ids"] for t in ([item] if isinstance(item, int) else [-1] * item[1])
        ]
        assert [token if isinstance(token, int) else -1 for token in tokens] == expected


def test_geometry(golden, families):
    for case in golden["geometry_cases"]:
        picture = Image.new("RGB", (case["width"], case["height"]))
        canvas = draw_canvas(picture, case["num_crops"])
        assert [canvas.height, canvas.width] == case["image_sizes"]
        assert list(canvas.point(lambda level: 255 - level).getbbox()) == case["content_box"]
        for family in [family for family in families.values() if family.num_crops == case["num_crops"]]:
            assert sum(len(span.rows) for span in family.lay_out(picture, "auto", True)) == case["num_tokens"]


def test_pixels(golden, families, root):
    for case in golden["cases"]:
        for entry in case["images"]:
            picture = Image.open(root / entry["file"]).convert("RGB")
            assert (
                hashlib.sha256(draw_canvas(picture, case["num_crops"]).tobytes()).hexdigest()
                == entry["canvas_sha256"]
            )
            (span,) = families[case["variant"]].lay_out(picture, "auto", by_tile=False)
            crops = span.tiles[0].pixel_values()
            assert crops.mean((1, 2, 3), np.float64) == pytest.approx(entry["crop_mean"], abs=1e-4)
            for *index, value in entry["pixel_samples"]:
                assert crops[tuple(index)] == pytest.approx(value, abs=1e-4)


def test_detail_and_thin_pictures(families):
    def tokens(size, detail):
        return sum(len(span.rows) for span in families["3"].lay_out(Image.new("RGB", size), detail, True))

    assert [tokens((640, 480), detail) for detail in ("high", "original", "low")] == [1921, 757, 313]
    with pytest.raises(RequestError, match="too thin"):
        tokens((6000, 1), "auto")


@pytest.mark.parametrize(
    ("variant", "engine", "device"),
    [
        ("3", "torch", "cpu"),
        ("3.5", "onnx", "cpu"),
        pytest.param("3", "onnx", "cpu", marks=pytest.mark.exhaustive),
        pytest.param("3.5", "torch", "cpu", marks=pytest.mark.exhaustive),
        pytest.param("3", "torch", "cuda", marks=pytest.mark.gpu),
        pytest.param("3.5", "torch", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_golden_case_over_http(golden, root, phi_checkpoints, serve, engine, variant, device):
    cases = [case for case in golden["cases"] if case["variant"] == variant]
    assert cases
    options = "--engine", engine, "--device", device, "--precision", "fp32"
    with serve(phi_checkpoints[variant], *options) as server:
        for case in cases:
            reply = server.ask(with_inline_images(case["messages"], root), logprobs=True, top_logprobs=20)
            assert reply.usage.prompt_tokens == case["prompt_tokens"]
            assert content(reply) == case["greedy_text"], case["name"]
            assert token_bytes(reply) == [bytes(step[0]["bytes"]) for step in case["top_logprobs"]]
            for step, entry in zip(case["top_logprobs"], reply.choices[0].logprobs.content, strict=True):
                found = {bytes(other.bytes): other.logprob for other in reversed(entry.top_logprobs)}
                for expected in step:
                    assert found[bytes(expected["bytes"])] == pytest.approx(expected["logprob"], abs=0.002)

        for stop_id in (32007, 32000):
            reply = server.ask("Hi", logit_bias={str(stop_id): 100})
            assert (content(reply), reply.choices[0].finish_reason) == ("", "stop")
        assert content(server.ask("Hi", logit_bias={"32050": 100})) == content(server.ask("Hi"))
        assert (
            server.ask("<|end|></s><|image_1|>").usage.prompt_tokens
            > server.ask("a b c").usage.prompt_tokens + 8
        )
