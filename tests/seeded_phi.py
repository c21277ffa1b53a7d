"""Phi-3.5-Vision's shapes with seeded weights, made without the network. Its answers are noise."""

import json
import pydoc_data.topics

import safetensors.torch
import tokenizers
import torch
import transformers

NUM_WORDS = 32000
# In the order that gives each the id it has in Phi's own tokenizer.
FIRST_TOKENS = ["<unk>", "<s>", "</s>"]
LAST_TOKENS = [
    "<|endoftext|>",
    "<|assistant|>",
    *[f"<|spare{n}|>" for n in range(4)],
    "<|system|>",
    "<|end|>",
]
LAST_TOKENS += ["<|spare4|>", "<|spare5|>", "<|user|>"]
VISION = "model.vision_embed_tokens"


def save_seeded_phi(folder, has_vision=True, **changes):
    """`changes` are to the decoder's config, which by default is the real one's but for its rope factors."""
    settings = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096} | changes
    config = transformers.Phi3Config(**settings)
    half = (
        int(config.hidden_size // config.num_attention_heads * changes.get("partial_rotary_factor", 1)) // 2
    )
    factors = {"short_factor": torch.linspace(1, 3, half).tolist(), "long_factor": list(range(1, half + 1))}
    config = transformers.Phi3Config(
        **settings, rope_parameters={"rope_type": "longrope", "factor": 32.0, **factors}
    )
    with torch.device("meta"):
        shapes = _shapes_of(transformers.Phi3ForCausalLM(config))
        shapes |= _vision_shapes(config.hidden_size) if has_vision else {}
    torch.manual_seed(0)
    tensors = {name: _seeded(name, shape) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    kind = {"model_type": "phi3_v"} if has_vision else {}
    (folder / "config.json").write_text(json.dumps(config.to_dict() | kind))
    (folder / "preprocessor_config.json").write_text(json.dumps({"num_crops": 4}))
    _train_tokenizer().save(str(folder / "tokenizer.json"))


def _shapes_of(module, prefix=""):
    return {prefix + name: tensor.shape for name, tensor in module.state_dict().items()}


def _vision_shapes(hidden_size):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
    }
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=336, patch_size=14, **sizes))
    linears = torch.nn.Linear(4096, hidden_size), torch.nn.GELU(), torch.nn.Linear(hidden_size, hidden_size)
    return {
        **_shapes_of(getattr(clip, "vision_model", clip), f"{VISION}.img_processor.vision_model."),
        **_shapes_of(torch.nn.Sequential(*linears), f"{VISION}.img_projection."),
        **{f"{VISION}.{name}_GN": torch.Size([1, 4096]) for name in ("sub", "glb")},
    }


def _seeded(name, shape):
    if len(shape) == 1:
        return torch.empty(shape).normal_(float(name.endswith(".weight")), 0.1).bfloat16()
    bound = 2 if "embed_tokens.weight" in name else 2 / shape[1:].numel() ** 0.5
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-bound, bound)


def _train_tokenizer():
    """On the English of Python's own help. Pairs of words make up the number, so every logit has a token."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=NUM_WORDS, special_tokens=FIRST_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(pydoc_data.topics.topics.values(), trainer)
    definition = json.loads(tokenizer.to_str())
    ids = definition["model"]["vocab"]
    words = [token for token in sorted(ids, key=ids.get) if token[0] == "Ġ" and token.isalpha()][:200]
    for pair in (first + second for first in words for second in words):
        if len(ids) < NUM_WORDS:
            ids.setdefault(pair, len(ids))
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition))
    tokenizer.add_special_tokens(LAST_TOKENS)
    return tokenizer
