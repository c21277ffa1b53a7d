"""Tiny seeded checkpoints of models that have no native family, and transformers' own answers from them.

Nothing is downloaded. The tokenizers are trained here, and the templates follow each model's layout.
"""

import json
import pydoc_data.topics

import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
CHATML = "", "<|im_start|>{{ m.role }}\n", "<|im_end|>\n", "<|im_start|>assistant\n"
LLAMA3_HEADER = "<|start_header_id|>%s<|end_header_id|>\n\n"
BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
QWEN_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def template(layout, kind="image", markup=""):
    opening, before, after, prompt = layout
    part = f"{{% if p.type == '{kind}' %}}{markup}{{% else %}}{{{{ p.text }}}}{{% endif %}}"
    parts = f"{{% for p in m.content %}}{part}{{% endfor %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    turns = f"{{% for m in messages %}}{before}{content}{after}{{% endfor %}}"
    return f"{opening}{turns}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


def trained(specials=(), is_byte_level=True):
    """Arguments for one of transformers' BPE tokenizers."""
    pieces, tokenizer = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = (
        pieces.ByteLevel(add_prefix_space=False) if is_byte_level else pieces.Metaspace()
    )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=800,
        special_tokens=[*specials, *(f"<0x{byte:02X}>" for byte in range(256) if not is_byte_level)],
        initial_alphabet=pieces.ByteLevel.alphabet() if is_byte_level else [],
        show_progress=False,
    )
    tokenizer.train_from_iterator(pydoc_data.topics.topics.values(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(pair) for pair in model["merges"]]}


def qwen_tokenizer(*media_tokens):
    return transformers.Qwen2Tokenizer(
        **trained(QWEN_TOKENS), eos_token="<|im_end|>", extra_special_tokens=["<|im_start|>", *media_tokens]
    )


def text_config(tokenizer, **settings):
    ends = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    return TEXT | ends | {"vocab_size": len(tokenizer) + 7} | settings  # real heads are padded too


def llava():
    tokenizer = transformers.LlamaTokenizer(**trained(["<unk>", "<s>", "</s>"], False), add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56),
        tokenizer,
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template(("", "{{ m.role | upper }}: ", " ", "ASSISTANT:"), markup="<image>\n"),
    )
    config = transformers.LlavaConfig(
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config=VISION | {"model_type": "clip_vision_model", "image_size": 56, "patch_size": 14},
        image_token_index=processor.image_token_id,
    )
    return processor, config


def gemma3():
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    words = trained(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], False)
    tokenizer = transformers.GemmaTokenizer(**words, add_bos_token=True, **marks)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<start_of_turn>", "<end_of_turn>"]})
    role = "<start_of_turn>{{ 'model' if m.role == 'assistant' else 'user' }}\n"
    layout = "{{ bos_token }}", role, "<end_of_turn>\n", "<start_of_turn>model\n"
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 56, "width": 56}),
        tokenizer,
        template(layout, markup="<start_of_image>"),
        image_seq_length=4,
    )
    windows = {"sliding_window": 12, "layer_types": [*["sliding_attention"] * 2, "full_attention"]}
    config = transformers.Gemma3Config(
        text_config=text_config(tokenizer, head_dim=16, query_pre_attn_scalar=16, **windows),
        vision_config=VISION | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    return processor, config


def mllama():
    backend = qwen_tokenizer().backend_tokenizer  # which splits words and lines as Llama's does
    names = "begin_of_text end_of_text start_header_id end_header_id eom_id eot_id python_tag image".split()
    backend.add_special_tokens([f"<|{name}|>" for name in names])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, bos_token="<|begin_of_text|>", eos_token="<|eot_id|>"
    )
    layout = "{{ bos_token }}", LLAMA3_HEADER % "{{ m.role }}", "<|eot_id|>", LLAMA3_HEADER % "assistant"
    processor = transformers.MllamaProcessor(
        transformers.MllamaImageProcessor(size={"height": 28, "width": 28}),
        tokenizer,
        template(layout, markup="<|image|>"),
    )
    vision = {"attention_heads": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        # As in the real one, the image token is one past the logits.
        text_config=text_config(tokenizer, vocab_size=len(tokenizer) - 1, cross_attention_layers=[1]),
        vision_config=VISION | vision | {"image_size": 28, "patch_size": 14, "vision_output_dim": 64},
        image_token_index=processor.image_token_id,
    )
    return processor, config


def qwen_vl(name, video_processor, patch_size, vision, **text):
    marks = {
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "image": "image_pad",
        "video": "video_pad",
    }
    tokenizer = qwen_tokenizer(*(f"<|{mark}|>" for mark in marks.values()))
    pixels = {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}
    processor = getattr(transformers, f"{name}Processor")(
        transformers.Qwen2VLImageProcessor(size=pixels, patch_size=patch_size),
        tokenizer,
        video_processor(),
        chat_template=template(CHATML, markup="<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 3, 3]}
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = getattr(transformers, f"{name}Config")(
        text_config=text_config(tokenizer, rope_parameters=rope, **text),
        vision_config=sizes | vision | {"patch_size": patch_size},
        **{f"{key}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for key, mark in marks.items()},
    )
    return processor, config


def qwen2_5_vl():
    return qwen_vl("Qwen2_5_VL", transformers.Qwen2VLVideoProcessor, 14, {"fullatt_block_indexes": [1]})


def qwen3_vl():
    vision = {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 64}
    return qwen_vl("Qwen3VL", transformers.Qwen3VLVideoProcessor, 16, vision, head_dim=16)


def qwen2_audio():
    tokenizer = qwen_tokenizer("<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>")
    # The processor brings its own template.
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(chunk_length=4), tokenizer
    )
    sizes = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    config = transformers.Qwen2AudioConfig(
        text_config=text_config(tokenizer, model_type="qwen2"),
        audio_config=sizes | {"num_mel_bins": 80, "max_source_positions": 200},
        audio_token_index=processor.audio_token_id,
    )
    return processor, config


def lfm2():
    """A text model with convolutions, whose state cannot be cut back."""
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = template(CHATML)
    layers = ["conv", "full_attention", "conv"]
    return tokenizer, transformers.Lfm2Config(**text_config(tokenizer, layer_types=layers))


def save_tiny_vlm(make, folder):
    processor, config = make()
    torch.manual_seed(0)
    is_text = isinstance(processor, transformers.PreTrainedTokenizerBase)
    auto_class = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForMultimodalLM
    model = auto_class.from_config(config)
    for name, parameter in model.named_parameters():  # gates start closed, and would hide the pictures
        is_scale = "norm" in name and name.endswith("weight") and "gemma" not in config.model_type
        torch.nn.init.normal_(parameter, mean=float(is_scale or name.endswith("gate")), std=0.15)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return Reference(folder, auto_class)


class Reference:
    def __init__(self, folder, auto_class=transformers.AutoModelForImageTextToText, **options):
        self.folder = folder
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.model = auto_class.from_pretrained(folder, **options)

    def inputs(self, messages):
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = transformers.BatchFeature(dict(self.processor.apply_chat_template(messages, **options)))
        return inputs.to(self.model.device, dtype=self.model.dtype)

    def bytes_of(self, token_id):
        token = self.tokenizer.convert_ids_to_tokens(token_id)
        if token_id in self.tokenizer.all_special_ids:
            return token.encode()
        if self.tokenizer.backend_tokenizer.model.byte_fallback:
            return bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.replace("▁", " ").encode()
        return bytes(map(BYTES.__getitem__, token))

    def answer(self, messages, count):
        """The prompt's length, and the greedy tokens' bytes and logprobs. No token ends them."""
        inputs = self.inputs(messages)
        padding = [[n] for n in range(len(self.tokenizer), self.model.config.get_text_config().vocab_size)]
        output = self.model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            bad_words_ids=padding or None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        length = inputs["input_ids"].shape[1]
        ids = output.sequences[0, length:]
        scores = torch.cat(output.logits).log_softmax(-1)
        return length, list(map(self.bytes_of, ids.tolist())), scores[range(count), ids].tolist()
