"""How far each engine's default precision strays from fp32, on the whole model.

    python benchmarks/accuracy.py [MODEL] [--pictures FILE ...] [--paths torch:auto onnx:auto onnx:int4]

The torch engine in fp32 writes greedy answers. Each other path is then fed the same tokens one at a
time, and its next-token distribution is compared at every position. A path passes with a mean KL
divergence of at most 0.01 and the same top token at 95% of positions.
"""

import argparse
import base64
import sys
from pathlib import Path

import numpy as np
from receipts import receipt_file

from sightserve.engines.intake import Intake
from sightserve.engines.loading import load_model
from sightserve.engines.prompt import Modality
from sightserve.engines.runner import Row
from sightserve.server.messages import MediaPart, Message
from sightserve.server.prompting import PromptWriter
from sightserve.server.settings import gather_settings

MAX_KL, MIN_AGREEMENT, ANSWER_TOKENS = 0.01, 0.95, 64
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a short letter asking a landlord to fix the heating.",
    "Write a Python function that reverses the words of a sentence.",
    "What should I pack for three days of hiking?",
    "Who were the Vikings, and where did they sail?",
    "Give me a recipe for pancakes.",
    "What is 17 times 23? Show the steps.",
    "List five animals and describe each one.",
    "Compare cats and dogs as pets.",
    "How does a vaccine work?",
    "Tell a story about a lighthouse keeper.",
    "Write an SQL query that finds the ten best customers.",
]


class Reader:
    """Feeds one conversation at a time straight to a runner."""

    def __init__(self, model, path, **settings):
        engine, precision = path.split(":")
        options = gather_settings({"model": model, "engine": engine, "precision": precision, **settings})
        self.family, self.runner = load_model(options.engine_options())
        self.vocabulary = self.family.vocabulary(self.runner.traits.vocab_size)
        self.writer = PromptWriter(Intake(self.family, self.runner.traits).info)

    def answer(self, parts, given=None):
        """The answer's tokens, greedy unless `given`, and the logprobs before each of them."""
        runner, prompt = self.runner, self.writer.write([Message("user", parts)])
        prompt = self.family.tokenise(prompt, self.vocabulary, by_tile=True, limit=sys.maxsize)
        media = [(span.start, np.concatenate(runner.encode(span.tiles))[span.rows]) for span in prompt.spans]
        runner.keep(0, 0, 0)
        row = Row(0, 0, [token if isinstance(token, int) else 0 for token in prompt.tokens], 1, media)
        tokens, logprobs = [], []
        while len(tokens) < ANSWER_TOKENS and not self.vocabulary.stop_ids.intersection(tokens):
            logits = runner.run([row])[0][0].astype(np.float64)
            logprobs.append(logits - np.logaddexp.reduce(logits))
            tokens.append(given[len(tokens)] if given else int(logits.argmax()))
            row = Row(0, row.end, tokens[-1:], 1)
        return tokens, np.array(logprobs)


def compare(reader, cases, answers):
    """For each case: the KL divergence at each position, and whether the top token is the same."""
    for parts, (tokens, expected) in zip(cases, answers, strict=True):
        _, found = reader.answer(parts, tokens)
        yield (np.exp(expected) * (expected - found)).sum(axis=1), found.argmax(axis=1) == tokens


def about(data, question, detail="auto"):
    return [MediaPart(Modality.IMAGE, base64.b64encode(data).decode(), "picture", detail), question]


def receipt_case(seed, detail="auto"):
    return about(receipt_file(seed)[0], "Transcribe this receipt.", detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="smolvlm")
    parser.add_argument("--pictures", nargs="+", type=Path, default=[], help="added to two drawn receipts")
    parser.add_argument("--paths", nargs="+", default=["torch:auto", "onnx:auto"], metavar="ENGINE:PRECISION")
    arguments = parser.parse_args()

    reference = Reader(arguments.model, "torch:fp32")
    cases = [[question] for question in QUESTIONS]
    if reference.family.modalities:
        cases += [receipt_case(seed) for seed in (1, 2)]
        cases += [about(path.read_bytes(), "Describe this picture in detail.") for path in arguments.pictures]
    answers = [reference.answer(parts) for parts in cases]
    del reference
    for path in arguments.paths:
        reader = Reader(arguments.model, path)
        divergences, agreements = zip(*compare(reader, cases, answers), strict=True)
        divergence, agreement = np.concatenate(divergences), np.concatenate(agreements)
        verdict = "passes" if divergence.mean() <= MAX_KL and agreement.mean() >= MIN_AGREEMENT else "FAILS"
        print(
            f"{reader.runner.traits.fingerprint} {verdict}: mean KL {divergence.mean():.4f}, "
            f"same top token at {agreement.mean():.1%} of {len(agreement)} positions\n"
            f"  KL by case: {' '.join(f'{case.mean():.4f}' for case in divergences)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
