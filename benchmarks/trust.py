"""How far answers can be trusted. Prints lines of JSON. Needs httpx and Pillow.

    python benchmarks/trust.py http://127.0.0.1:8000/v1 descriptions|confidence|tools [--count 40] [--seed 1]

descriptions  Fields read right, with telling and meaningless names, with and without descriptions.
confidence    How well `field_confidence` tells wrong fields from right ones on blurred and shrunk receipts.
tools         How often offered tools are called when they are wanted, and when they are not.
"""

import argparse
import json
import random
from collections import Counter
from itertools import product

from client import Client, as_file, tool
from PIL import ImageFilter
from receipts import draw_receipt, receipt_file, receipt_items
from workloads import QUESTION, SCHEMA

TEXT, NUMBER = {"type": "string", "maxLength": 40}, {"type": "number"}
MEANINGS = {
    "store": "Who issued the receipt",
    "date": "Day of sale, as year-month-day.",
    "total": "Sum to pay",
    "items": "One entry for each thing that was bought.",
    "name": "What the thing is called",
    "price": "What it cost",
}
THRESHOLDS = (0.5, 0.8, 0.9)
TOOLS = {
    "book_table": (
        "Reserve a table at a restaurant.",
        "Reserve a table for two at Luigi's.",
        "Can we eat out at 8?",
    ),
    "play_music": ("Play a song or an album.", "Play the album Kind of Blue.", "I'd like to hear some jazz."),
    "set_timer": ("Set a countdown timer.", "Set a timer for ten minutes.", "Tell me when an hour is up."),
    "get_stock_price": (
        "Look up a share price.",
        "Look up the share price of Nokia.",
        "How is Nokia trading?",
    ),
    "add_contact": (
        "Add a person to the address book.",
        "Add Ada to my address book.",
        "Keep her number: 5551.",
    ),
}
CHAT = (
    "Good morning!|Tell me a riddle.|How tall is Mount Everest?|Write a haiku about rain.|What is 12 x 12?|"
    "Explain how tides work.|Who wrote Hamlet?|List four fruits.|Sorry, never mind.|OK|Is a tomato a fruit?|"
    "Summarise the plot of Cinderella.|Give me a synonym for quick.|Write a SQL query that counts rows.|"
    "Describe a desert.|Bonjour, comment vas-tu ?|Suggest a name for a dog.|Why is music relaxing?|"
    "What is a share?|Count to five."
).split("|")


def descriptions(client, seeds):
    right = Counter()
    for seed, names in product(seeds, ("telling", "meaningless")):
        rng, (picture, truth) = random.Random(seed), receipt_file(seed)
        keys = {
            name: name if names == "telling" else f"{rng.choice('kqxz')}{n}"
            for n, name in enumerate(MEANINGS)
        }
        for way, (addition, fields) in _ways_to_describe(keys, rng.sample(list(truth), 3)).items():
            found = _json_in(
                client.choose(picture, "Read this receipt." + addition, max_tokens=300, **fields)
            )
            right[names, way] += sum(found.get(keys[name]) == value for name, value in truth.items())
            for line, item in zip(found.get(keys["items"], []), receipt_items(seed), strict=False):
                right[names, way] += sum(line[keys[name]] == value for name, value in item.items())
    total = sum(3 + 2 * len(receipt_items(seed)) for seed in seeds)
    for (names, way), count in right.items():
        yield {"names": names, "descriptions": way, "right": count, "of": total}


def confidence(client, seeds):
    scores = {True: [], False: []}  # by whether the field is right
    fields = _format(SCHEMA) | {"field_confidence": True, "max_tokens": 100}
    for seed in seeds:
        (sharp, _), (_, truth) = draw_receipt(seed), receipt_file(seed)
        radius, width = random.Random(seed).uniform(2, 9), random.Random(seed).randint(50, 200)
        for picture in (
            sharp.filter(ImageFilter.GaussianBlur(radius)),
            sharp.resize((width, width * 4 // 3)),
        ):
            choice = client.choose(as_file(picture, "JPEG"), QUESTION, **fields)
            found = _json_in(choice)
            for name, value in truth.items():
                scores[found.get(name) == value].append(choice["field_confidence"].get(f"/{name}", 0))
    right, wrong = scores[True], scores[False]
    ordered = sum((good > bad) + (good == bad) / 2 for good, bad in product(right, wrong))
    yield {"right": len(right), "wrong": len(wrong), "auroc": round(ordered / len(right) / len(wrong), 3)}
    for threshold in THRESHOLDS:
        below = {
            name: sum(score < threshold for score in own)
            for name, own in (("right", right), ("wrong", wrong))
        }
        yield {"below": threshold, **below}


def tools(client, _):
    offered = [tool(name, description, {}) for name, (description, *_) in TOOLS.items()]

    def called(message):
        calls = client.choose(message, tools=offered, max_tokens=30)["message"].get("tool_calls")
        return calls and calls[0]["function"]["name"]

    for kind, place in (("orders", 1), ("hints", 2)):
        outcomes = [(called(texts[place]), name) for name, texts in TOOLS.items()]
        num_right, num_calls = (
            sum(found == name for found, name in outcomes),
            sum(bool(f) for f, _ in outcomes),
        )
        yield {"messages": kind, "calls": num_calls, "right": num_right, "of": len(TOOLS)}
    yield {"messages": "chat", "calls": sum(bool(called(message)) for message in CHAT), "of": len(CHAT)}


def _schema(keys, order, is_described):
    def an_object(kinds):
        properties = {
            keys[name]: kind | ({"description": MEANINGS[name]} if is_described else {})
            for name, kind in kinds.items()
        }
        return {
            "type": "object",
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }

    items = {"type": "array", "maxItems": 6, "items": an_object({"name": TEXT, "price": NUMBER})}
    return an_object({name: NUMBER if name == "total" else TEXT for name in order} | {"items": items})


def _ways_to_describe(keys, order):
    """For each, what is added to the prompt, and the request's fields."""
    bare, described = (_schema(keys, order, is_described) for is_described in (False, True))
    listing = "".join(f"\n- {MEANINGS[name]} ({keys[name]})" for name in [*order, "items"])
    listing += "".join(f"\n  - {MEANINGS[name]} ({keys[name]})" for name in ("name", "price"))
    saving = tool("save_receipt", "Save what a receipt says.", described)
    return {
        "none": ("", _format(bare)),
        "schema pasted": (
            f"\n\nAnswer in JSON that fits this schema:\n{json.dumps(described)}",
            _format(bare),
        ),
        "list pasted": (f"\n\nAnswer in JSON with these fields:{listing}", _format(bare)),
        "in the schema": ("", _format(described)),
        "in a tool": ("", {"tools": [saving], "tool_choice": "required"}),
    }


def _format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "receipt", "schema": schema}}}


def _json_in(choice):
    message = choice["message"]
    if choice["finish_reason"] == "length":
        return {}
    return json.loads(message["content"] or message["tool_calls"][0]["function"]["arguments"])


def main():
    measures = {measure.__name__: measure for measure in (descriptions, confidence, tools)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--count", type=int, default=40, help="receipts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--detail", help="sent with each picture")
    arguments = parser.parse_args()
    seeds = range(1000 * arguments.seed, 1000 * arguments.seed + arguments.count)
    for line in measures[arguments.measure](Client(arguments.url, detail=arguments.detail), seeds):
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()
