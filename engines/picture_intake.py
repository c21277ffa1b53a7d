"""A prompt's pictures to tiles, in a sandbox. Recent ones are kept, for further questions about them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat

from sightserve.engines.contract import PictureTokens
from sightserve.engines.cores import usable_cores
from sightserve.engines.errors import RequestError, cancelled
from sightserve.engines.families.base import Family
from sightserve.engines.pictures import measure_pictures
from sightserve.engines.prompt import Modality, Prompt
from sightserve.engines.recent import Recent
from sightserve.engines.sandbox import Died, Result, Sandbox
from sightserve.engines.tiles import Layout, Span, Token, TokenisedPrompt
from sightserve.engines.vocabulary import Vocabulary

CACHE_BYTES = 64 << 20
MAX_PIXELS_IN_ALL = 2_000_000_000
SECONDS_PER_PICTURE = 30
NUM_PROCESSES = min(max(4, usable_cores() // 2), 8)


class PictureIntake:
    def __init__(self, family: Family, by_tile: bool) -> None:
        self.family, self._by_tile = family, by_tile
        self._layouts = Recent[Layout](CACHE_BYTES)
        self._sandbox = Sandbox(NUM_PROCESSES)

    def warm_up(self) -> None:
        if self.family.modalities:
            self._run(self.family.picture_tokens, "The family")

    def close(self) -> None:
        self._sandbox.close()

    def tokenise(
        self, prompt: Prompt, vocabulary: Vocabulary, scope: str, is_wanted: Callable[[], bool]
    ) -> TokenisedPrompt:
        return self.family.tokenise(prompt, vocabulary, self.layouts(prompt, scope, is_wanted))

    def tokenise_text(self, prompt: Prompt, vocabulary: Vocabulary) -> list[Token]:
        return self.family.tokenise(prompt, vocabulary, repeat(Layout())).tokens

    def count_tokens(self, prompt: Prompt, scope: str) -> int:
        """At least this many. From headers alone, so that a heap of pictures is not decoded for nothing."""
        counts: dict[str, int] = {}
        unseen: dict[str, str] = {}
        pictures = named(prompt, Modality.IMAGE)
        for blob_id, name in pictures:
            if layout := self._layouts.get((scope, blob_id)):
                counts[blob_id] = sum(len(span.rows) for span in _spans(layout))
            else:
                unseen.setdefault(blob_id, name)
        files = {name: prompt.blobs[blob_id] for blob_id, name in unseen.items()}
        sizes = self._run(partial(measure_pictures, files), "A picture") if files else []
        if sum(width * height for width, height in sizes) > MAX_PIXELS_IN_ALL:
            message = f"The pictures of one request may come to {MAX_PIXELS_IN_ALL:,} pixels at most."
            raise RequestError(message, "messages", "image_too_large")
        count = self._counter()
        for blob_id, size in zip(unseen, sizes, strict=True):
            counts[blob_id] = min(count(way, prompt.details[blob_id]) for way in (size, size[::-1]))  # EXIF
        return sum(counts[blob_id] for blob_id, _ in pictures)

    def layouts(self, prompt: Prompt, scope: str, is_wanted: Callable[[], bool]) -> Iterator[Layout]:
        """One at a time, so that requests take turns."""
        made: dict[str, Layout] = {}
        for blob_id, name in while_wanted(named(prompt, Modality.IMAGE), is_wanted):
            if not (layout := made.get(blob_id) or self._layouts.get((scope, blob_id))):
                picture = prompt.blobs[blob_id], name, prompt.details[blob_id], self._by_tile
                layout = made[blob_id] = self._run(partial(self.family.lay_out_file, *picture), name)
                num_bytes = sum(tile.pixels.nbytes for span in _spans(layout) for tile in span.tiles)
                self._layouts.put((scope, blob_id), layout, num_bytes)
            yield layout

    def _counter(self) -> PictureTokens:
        return self.family.picture_tokens()

    def _run(self, call: Callable[[], Result], name: str, kind: Modality = Modality.IMAGE) -> Result:
        try:
            return self._sandbox.submit(call, SECONDS_PER_PICTURE).outcome.result()
        except Died as death:
            fault = "is damaged, or needs too much memory"
            if death.ran_out_of_time:
                fault = f"takes more than {SECONDS_PER_PICTURE} seconds"
            raise RequestError(
                f"{name} {fault} to decode.", "messages", f"{kind.lower()}_parse_error"
            ) from death


def named(prompt: Prompt, modality: Modality) -> list[tuple[str, str]]:
    """Each blob's id, and what an error calls it."""
    return [(blob_id, f"{modality.title()} {n}") for n, blob_id in enumerate(prompt.blob_ids(modality), 1)]


def while_wanted(blobs: list[tuple[str, str]], is_wanted: Callable[[], bool]) -> Iterator[tuple[str, str]]:
    for blob in blobs:
        if not is_wanted():
            raise cancelled()
        yield blob


def _spans(layout: Layout) -> list[Span]:
    return [item for item in layout if isinstance(item, Span)]
