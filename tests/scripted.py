"""A runner with no model, whose logits are a hash of all that a slot holds. Any slip in the books shows."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from sightserve.engines.contract import Delta, Failed, Finished, Request, Sampling, Stopping
from sightserve.engines.decoding.choice import start_choices
from sightserve.engines.decoding.opening import Writing
from sightserve.engines.decoding.step_loop import StepLoop
from sightserve.engines.prompt import Prompt
from sightserve.engines.runner import Limits, Traits
from sightserve.engines.tiles import Bundle, PixelScale, Span, Tile, TokenisedPrompt
from sightserve.engines.torch.cuda.pages import Pages

VOCAB_SIZE, TILE_ROWS = 49280, 4
TILE_BYTES = 4 * TILE_ROWS
ROOMY = Limits(num_slots=8, context_length=400, kv_tokens=4000, step_tokens=400)
_NOISE = 3 * np.random.default_rng(0).standard_normal(VOCAB_SIZE + (1 << 16), np.float32)


def logits_after(context, long_rope=False):
    start = int.from_bytes(hashlib.sha256(repr((context, long_rope)).encode()).digest()[:2])
    return _NOISE[start : start + VOCAB_SIZE].copy()


def stuttering(context, long_rope=False):
    """As `logits_after`, but fond of three tokens, so that drafts are often right and often wrong."""
    logits = logits_after(context, long_rope)
    logits[[100, 101, 102]] += 30
    return logits


def tile(shade):
    return Tile(np.full((1, 1, 1, 3), shade, np.uint8), PixelScale((0,) * 3, (1,) * 3), TILE_ROWS)


def embeddings_of(tile):
    return -(1 + TILE_ROWS * float(tile.pixels.flat[0]) + np.arange(tile.num_rows, dtype=np.float32))[:, None]


def prompt_of(*items):
    """Integers are tokens; a tuple of shades is a span over that many tiles."""
    prompt = TokenisedPrompt()
    for item in items:
        if isinstance(item, int):
            prompt.tokens.append(item)
        else:
            prompt.add_span(Span([tile(shade) for shade in item], np.arange(TILE_ROWS * len(item))[::-1]))
    return prompt


def bundled(shade, *token_ids):
    """Five positions that only the runner can open, with room for more in its cache, and then tokens."""
    bundle = Bundle(5, 3, shade, lambda: {"context": [-shade - 0.5] * 5})
    return TokenisedPrompt([bytes([shade]), 100, *[bytes([shade])] * 3, *token_ids], bundle=bundle)


def context_of(prompt):
    context = list(prompt.tokens)
    if prompt.bundle:
        context[: prompt.bundle.length] = prompt.bundle.inputs()["context"]
    for span in prompt.spans:
        rows = np.concatenate([embeddings_of(tile) for tile in span.tiles])[span.rows]
        context[span.start : span.end] = rows.ravel().tolist()
    return context


def greedy(count, **fields):
    stopping = Stopping(max_tokens=count, ignore_eos=True)
    return {"sampling": Sampling(temperature=0), "stopping": stopping, "top_logprobs": 0, **fields}


def plain_answer(script, prompt, count, context_length, short_rope_limit):
    context, tokens = context_of(prompt), []
    while len(tokens) < count and len(context) + prompt.extra_tokens < context_length:
        tokens.append(int(script(context, len(context) > (short_rope_limit or 1e9)).argmax()))
        context.append(tokens[-1])
    return tokens


class ScriptedRunner:
    def __init__(self, limits=ROOMY, script=logits_after, **traits):
        self.traits = Traits("scripted", VOCAB_SIZE, 1, limits, **traits)
        self.script = script
        self.slots = [[] for _ in range(limits.num_slots)]
        self.long_rope = [False] * limits.num_slots
        self.extra_tokens = [0] * limits.num_slots
        self.steps, self.encoded = [], []
        self._pages = Pages(limits)  # to see that whatever is planned would fit the pool of a GPU

    def encode(self, tiles):
        assert len(tiles) <= self.traits.limits.step_tiles
        self.encoded += [int(tile.pixels.flat[0]) for tile in tiles]
        return [embeddings_of(tile) for tile in tiles]

    def keep(self, slot, source, length):
        assert length <= len(self.slots[source]) and (self.traits.can_reuse_prefix or not length)
        self._pages.keep(slot, source, length)
        self.slots[slot], self.long_rope[slot] = self.slots[source][:length], self.long_rope[source]
        self.extra_tokens[slot] = length and self.extra_tokens[source]

    def run(self, rows):
        limits, logits = self.traits.limits, {}
        self.steps.append(rows)
        num_tokens = sum(len(row.token_ids) for row in rows if not row.bundle)
        assert not self.traits.can_chunk or num_tokens <= limits.step_tokens
        for row in rows:
            held = self.slots[row.slot]
            assert row.slot not in logits and 0 <= len(held) - row.start <= self.traits.cheap_tokens
            del held[row.start :]  # wrong drafts
            assert not held or row.long_rope == self.long_rope[row.slot]
            assert self.traits.gives_all_logits or row.num_logits <= 1
            held += row.bundle.inputs()["context"] if row.bundle else row.token_ids
            self.extra_tokens[row.slot] += row.bundle.extra_tokens if row.bundle else 0
            self._pages.make_writable(row.slot, row.start, row.end)
            self.long_rope[row.slot] = row.long_rope
            for offset, embeddings in row.media:
                held[row.start + offset : row.start + offset + len(embeddings)] = embeddings.ravel().tolist()
            assert len(held) == row.end <= limits.context_length
            ends = range(row.end - row.num_logits + 1, row.end + 1)
            logits[row.slot] = np.array([self.script(held[:end], row.long_rope) for end in ends])
        in_use = sum(map(len, self.slots)) + sum(self.extra_tokens)
        assert in_use <= limits.kv_tokens + limits.num_slots * self.traits.cheap_tokens
        return logits


@dataclass
class Answer:
    text: str = ""
    logprobs: list = field(default_factory=list)
    finished: Finished | None = None
    error: Exception | None = None


class Bench:
    """A step loop over a scripted runner, and the answers that have come out of it."""

    def __init__(self, vocabulary, runner=None, encoder_cache_bytes=1 << 20, opens_with_space=False):
        self.runner = runner or ScriptedRunner()
        self.loop = StepLoop(self.runner, encoder_cache_bytes)
        self.answers = defaultdict(Answer)  # by request id and choice
        traits = self.runner.traits
        self._writing = Writing(vocabulary, traits.limits.context_length, opens_with_space, traits.arrays)
        self._count = 0

    def add(self, prompt, **fields):
        self._count += 1
        request = Request(str(self._count), Prompt(), **fields)
        self.loop.add(start_choices(request, prompt, self._writing))
        return request.id

    def step(self):
        for request_id, event in self.loop.step() + self.loop.take_text():
            answer = self.answers[request_id, getattr(event, "choice", 0)]
            assert not answer.finished or isinstance(event, Failed)
            if isinstance(event, Delta):
                answer.text += event.text
                answer.logprobs += event.logprobs
            elif isinstance(event, Finished):
                answer.finished = event
            else:
                answer.error = event.error

    def drain(self):
        for _ in range(20_000):
            if not self.loop.has_work:
                return
            self.step()
        raise AssertionError("the loop is stuck")

    def answer(self, prompt, **fields):
        request_id = self.add(prompt, **fields)
        self.drain()
        return self.answers[request_id, 0]
