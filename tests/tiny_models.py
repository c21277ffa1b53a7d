"""Small seeded checkpoints from transformers' own classes, and those classes' answers."""

import shutil

import torch
import transformers

from sightserve.engines.families import family_of
from sightserve.engines.options import EngineOptions
from sightserve.engines.torch.calibration import write_profiles
from sightserve.engines.torch.runner import TorchRunner

LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "short_factor": [1.0 + i / 10 for i in range(16)],
    "long_factor": [2.0 + i for i in range(16)],
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SETTINGS = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "attention_bias": True},
    "mistral": {"sliding_window": 24},
    "phi3": {"rope_parameters": LONGROPE, "original_max_position_embeddings": 48},
}


def save_tiny_model(kind, tokenizer_folder, folder, spread=0.15, **sizes):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4} | sizes
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=49152,
        num_hidden_layers=2,
        num_key_value_heads=2,
        max_position_embeddings=512,
        eos_token_id=2,
        pad_token_id=2,
        **SETTINGS[kind] | sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=spread)
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer_folder / name, folder / name)
    return model


def int8_runner(checkpoint, calibration, **options):
    write_profiles(checkpoint, calibration)
    return TorchRunner(
        family_of(checkpoint),
        EngineOptions(precision="int8", device="cpu", data_dir=calibration, **options),
        calibration,
    )


@torch.no_grad()
def greedy_logprobs(model, embeddings, count):
    """The chosen tokens' logprobs, each from a whole forward pass with no cache."""
    values = []
    for _ in range(count):
        scores = model(inputs_embeds=embeddings[None], use_cache=False, logits_to_keep=1).logits[0, -1]
        value, token = scores.log_softmax(-1).max(-1)
        values.append(float(value))
        embeddings = torch.cat([embeddings, model.get_input_embeddings()(token[None])])
    return values
