"""How far each path strays from fp32, on other questions and larger pictures than the check at start-up has.

    python benchmarks/accuracy.py [MODEL] [--pictures FILE ...] [--paths torch:int8 onnx:int8 onnx:int4]

The method is that check's: the path writes greedy answers, and fp32 gives its own distribution at each token.
"""

import argparse
from pathlib import Path

from client import as_file
from receipts import receipt_file

from sightserve.engines.loading import load_model
from sightserve.engines.model_files import locate
from sightserve.engines.preparation.gate import Comparison
from sightserve.engines.preparation.trials import dark_screenshot, small_print
from sightserve.engines.prompt import Media, Modality
from sightserve.server.settings import gather_settings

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


def about(files, question):
    return [[Media(Modality.IMAGE, file, "original"), question] for file in files]


def picture_cases(photos):
    seeds, describe = range(100, 106), "Describe this picture in detail."
    return {
        "receipts": about((receipt_file(seed)[0] for seed in seeds), "Transcribe this receipt."),
        "dark screenshots": about((as_file(dark_screenshot(s, (1000, 500)), "PNG") for s in seeds), describe),
        "small print": about(
            (as_file(small_print(s, (700, 1000)), "PNG") for s in seeds), "Transcribe this."
        ),
        "your pictures": about(map(Path.read_bytes, photos), describe),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="smolvlm")
    parser.add_argument("--pictures", nargs="+", type=Path, default=[])
    parser.add_argument("--paths", nargs="+", default=["torch:auto", "onnx:auto"], metavar="ENGINE:PRECISION")
    arguments = parser.parse_args()

    for engine, precision in (path.split(":") for path in arguments.paths):
        options = gather_settings({"model": arguments.model, "engine": engine, "precision": precision})
        pictures, runner = load_model(options.engine_options())
        family = pictures.family
        kinds = {"text": [[question] for question in QUESTIONS]}
        kinds |= picture_cases(arguments.pictures) if family.modalities else {}
        for kind, cases in kinds.items():
            if cases:
                verdict = Comparison(locate(options.model, options.data_dir), runner, cases).verdict()
                outcome = "passes" if verdict.passes else "FAILS"
                print(f"{runner.traits.fingerprint} {outcome} on {kind}: {verdict}", flush=True)


if __name__ == "__main__":
    main()
