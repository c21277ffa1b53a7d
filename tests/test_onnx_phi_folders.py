"""Microsoft's two folder layouts for Phi-3-Vision, on small graphs with their names and signatures.

The text graph comes from onnxruntime-genai's builder, as the published ones do.
"""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
import transformers
from PIL import Image
from serving import image, logprobs, text
from tiny_models import greedy_logprobs
from tokenizers import Tokenizer

HIDDEN, STRIDE = 192, 11
MEAN, DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
HEADER = '<ir_version: 10, opset_import: ["" : 21]>'

# As many embeddings as the real graph gives, each a stretch of the pixels.
VISION = f"""{HEADER}
vision (float[1, 17, 3, 336, 336] pixel_values, int64[1, 2] image_sizes) => (float[%s] %s)
<int64 zero = {{0}}, int64 one = {{1}}, int64 twelve = {{12}}, int64 area = {{144}}, int64 tile = {{336}},
 int64 extra = {{157}}, int64 stride = {{{STRIDE}}},
 int64[2] by_row = {{-1, {HIDDEN}}}, int64[%d] shape = {{%s}}> {{
    grid = Div(image_sizes, tile)
    tiles = ReduceProd<keepdims = 0>(grid)
    first = Gather(grid, zero)
    bands = Gather(first, zero)
    in_tiles = Mul(tiles, area)
    in_bands = Mul(bands, twelve)
    both = Add(in_tiles, in_bands)
    count = Add(both, extra)
    order = Range(zero, count, one)
    picks = Mul(order, stride)
    rows = Reshape(pixel_values, by_row)
    picked = Gather(rows, picks)
    %s = Reshape(picked, shape)
}}"""
LOOKUP = f"""{HEADER}
embedding (int64[batch, tokens] input_ids) => (float[batch, tokens, {HIDDEN}] inputs_embeds) {{
    inputs_embeds = Gather(table, input_ids)
}}"""
MERGING_LOOKUP = f"""{HEADER}
embedding (int64[batch, tokens] input_ids, float[n, {HIDDEN}] image_features)
    => (float[batch, tokens, {HIDDEN}] inputs_embeds) <int64 zero = {{0}}> {{
    ids = Max(input_ids, zero)
    words = Gather(table, ids)
    is_image = Less(input_ids, zero)
    found = NonZero(is_image)
    places = Transpose(found)
    inputs_embeds = ScatterND(words, places, image_features)
}}"""


@pytest.fixture(scope="module")
def built(shared, tmp_path_factory):
    """A small Phi-3 with the real rope factors and tokenizer, and a folder with its text graph."""
    source, root = shared / "phi3v/hub-files/Phi-3.5-vision-instruct", tmp_path_factory.mktemp("phi-onnx")
    factors = json.loads((source / "config.json").read_text())["rope_scaling"]
    config = transformers.Phi3Config(
        hidden_size=HIDDEN,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=131072,
        rope_parameters={
            "type": "longrope",
            "short_factor": factors["short_factor"],
            "long_factor": factors["long_factor"],
        },
    )
    torch.manual_seed(0)
    model = transformers.Phi3ForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.1)
    model.save_pretrained(root / "checkpoint")
    shutil.copyfile(source / "tokenizer.json", root / "checkpoint/tokenizer.json")
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
    paths = ["-i", root / "checkpoint", "-o", root / "text", "-c", root / "scratch"]
    options = [
        "--extra_options",
        "hf_token=false",
        "exclude_embeds=true",
        "filename=phi-3-v-128k-instruct-text.onnx",
    ]
    subprocess.run([*builder, *paths, *options], check=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        shutil.copyfile(source / name, root / "text" / name)
    (root / "text/chat_template.jinja").unlink(missing_ok=True)
    return model, root / "text"


def write_layout(built, folder, generation):
    model, text_folder = built
    shutil.copytree(text_folder, folder, dirs_exist_ok=True)
    features, leading = ("visual_features", ["1"]) if generation == 1 else ("image_features", [])
    axes, shape = ", ".join([*leading, "n", str(HIDDEN)]), [*leading, "-1", str(HIDDEN)]
    vision = onnx.parser.parse_model(VISION % (axes, features, len(shape), ", ".join(shape), features))
    embedding = onnx.parser.parse_model(LOOKUP if generation == 1 else MERGING_LOOKUP)
    table = model.get_input_embeddings().weight.detach().numpy()
    embedding.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))

    config = json.loads((folder / "genai_config.json").read_text())
    config["model"] |= {"type": "phi3v", "eos_token_id": 32007}
    config["search"]["top_k"] = 1
    for section, name, graph in [
        ("vision", "vision", vision),
        ("embedding", "text-embedding" if generation == 1 else "embedding", embedding),
    ]:
        filename = f"phi-3-v-128k-instruct-{name}.onnx"
        onnx.save(graph, folder / filename, save_as_external_data=True, location=f"{filename}.data")
        inputs, outputs = (
            {value.name: value.name for value in side} for side in (graph.graph.input, graph.graph.output)
        )
        config["model"][section] = {"filename": filename, "inputs": inputs, "outputs": outputs}
    (folder / "genai_config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(
        '{"processor": {"name": "image_processing", "transforms": []}}'
    )


def image_embeddings(canvas):
    """What the stand-in vision graph makes of a picture that already fills its grid."""
    pixels = ((torch.tensor(np.array(canvas)) / 255 - torch.tensor(MEAN)) / torch.tensor(DEVIATION)).permute(
        2, 0, 1
    )
    overview = torch.nn.functional.interpolate(pixels[None], (336, 336), mode="bicubic")
    tiles = [tile[None] for band in pixels.split(336, dim=1) for tile in band.split(336, dim=2)]
    crops = torch.cat([overview, *tiles, torch.zeros(16 - len(tiles), 3, 336, 336)])
    count = (len(tiles) + 1) * 144 + 1 + (canvas.height // 336 + 1) * 12
    return crops.reshape(-1, HIDDEN)[::STRIDE][:count]


@pytest.mark.parametrize("generation", [1, 2])
def test_pictures_and_the_rope_switch_match_transformers(built, serve, tmp_path, generation):
    write_layout(built, tmp_path, generation)
    model, tokenizer = built[0], Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (1008, 1344, 3), np.uint8))
    rows = image_embeddings(picture)

    def words(markup):
        return model.get_input_embeddings()(torch.tensor(tokenizer.encode(markup).ids))

    opening, closing = words("<|user|>\n"), "<|end|>\n<|assistant|>\n"
    cases = [
        ("Hi", [words(f"<|user|>\nHi{closing}")]),
        ([image(picture), text("What?")], [opening, rows, words(f"\nWhat?{closing}")]),
    ]
    for count in (237, 260):  # the answer crosses 4096 tokens; the prompt does
        parts = [image(picture), image(picture), text(filler := " a" * count)]
        cases.append((parts, [opening, rows, words("\n"), rows, words(f"\n{filler}{closing}")]))
    with serve(tmp_path) as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda case: server.ask(case[0], logprobs=True), cases))
    assert 4096 - 7 < replies[2].usage.prompt_tokens < 4096 < replies[3].usage.prompt_tokens
    for (_, embeddings), reply in zip(cases, replies, strict=True):
        assert logprobs(reply) == pytest.approx(greedy_logprobs(model, torch.cat(embeddings), 8), abs=0.002)
