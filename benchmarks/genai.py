"""Tokens a second of onnxruntime-genai as a library, on the prompts of `speed.py`'s decode workload.

python benchmarks/genai.py FOLDER [--count 3] [--seed 1]
"""

import argparse
import json
import os
import time
from statistics import median

from workloads import ANSWER_TOKENS, seeds_for, story

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read when the runtime starts
import onnxruntime_genai as genai


def rate(model, tokenizer, seed):
    started = time.perf_counter()
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": story(seed)}]))
    )
    settings, length = genai.GeneratorParams(model), len(prompt) + ANSWER_TOKENS
    settings.set_search_options(do_sample=False, repetition_penalty=1.0, min_length=length, max_length=length)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return (len(generator.get_sequence(0)) - len(prompt)) / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--count", type=int, default=3)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    model = genai.Model(arguments.folder)
    tokenizer = genai.Tokenizer(model)
    _warm_up, *rates = (
        rate(model, tokenizer, s) for s in [0, *seeds_for("decode", arguments.seed, arguments.count)]
    )
    print(json.dumps({"workload": "decode", "tokens_per_s": round(median(rates), 3)}))


if __name__ == "__main__":
    main()
