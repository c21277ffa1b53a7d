"""Turns of our own making, taken straight to a network."""

from collections.abc import Callable

import numpy as np

from sightserve.engines.chat_template import ChatTemplate, Parts
from sightserve.engines.families.base import Family
from sightserve.engines.runner import Row
from sightserve.engines.tiles import Floats, Tile, TokenisedPrompt, ids_of
from sightserve.engines.vocabulary import Vocabulary


def tokenise_turn(family: Family, vocabulary: Vocabulary, parts: Parts) -> TokenisedPrompt:
    prompt = ChatTemplate(family.chat_format()).write([("user", parts)])
    return family.tokenise(prompt, vocabulary)


def first_row(slot: int, prompt: TokenisedPrompt, encode: Callable[[list[Tile]], list[Floats]]) -> Row:
    media = [(span.start, np.concatenate(encode(span.tiles))[span.rows]) for span in prompt.spans]
    return Row(slot, 0, ids_of(prompt.tokens), num_logits=1, media=media)
