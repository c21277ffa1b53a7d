"""How many frames a video gets, and how the model is shown them."""

import math
from typing import NamedTuple

from sightserve.engines.chat_template import ChatTemplate
from sightserve.engines.contract import ChatFormat
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Detail, Media, Modality
from sightserve.server.documents.orders import Pages

FRAMES_PER_SECOND, FEWEST_FRAMES, USUAL_FRAMES = 2, 4, 16
CAPTION_TOKENS = 16  # for a frame's time, and the tags that a family puts around a picture


class Footage(NamedTuple):
    measured: Pages
    picture_tokens: int
    asked: int | None  # the caller's number of frames
    param: str

    @property
    def frame_tokens(self) -> int:
        return self.picture_tokens + CAPTION_TOKENS

    def count(self, share: int) -> int:
        usual = min(max(math.ceil(self.measured.seconds * FRAMES_PER_SECOND), FEWEST_FRAMES), USUAL_FRAMES)
        return min(self.asked or max(min(usual, share // self.frame_tokens), 1), len(self.measured.sizes))


def frame_detail(detail: Detail) -> Detail:
    """Many small frames tell more of what happens than a few sharp ones."""
    return "low" if detail == "auto" else detail


def counts_for(videos: list[Footage], room: int, other_tokens: int) -> list[int]:
    """Those whose caller gave no number share half of the tokens that would be left."""
    left = room - other_tokens - sum(video.count(0) * video.frame_tokens for video in videos if video.asked)
    share = left // 2 // max(sum(not video.asked for video in videos), 1)
    counts = [video.count(share) for video in videos]
    for video, count in zip(videos, counts, strict=True):
        if count * video.frame_tokens >= room:
            raise RequestError(
                f"The context has room for {(room - 1) // video.frame_tokens} frames of this video, at "
                f"about {video.frame_tokens} tokens each, not for {count}. Lower 'num_frames' or 'detail'.",
                video.param,
                "too_many_frames",
            )
        room -= count * video.frame_tokens
    return counts


def can_interleave(chat_format: ChatFormat) -> bool:
    """Whether text may stand between frames. LLaVA's template, for one, moves pictures ahead of it."""
    picture = Media(Modality.IMAGE, b"")
    prompt = ChatTemplate(chat_format).write([("user", [picture, "A caption", picture])])
    is_in_order = prompt.blob_ids()[-1] in prompt.text.partition("A caption")[2]
    return is_in_order and chat_format.sees_all_pictures


def captioned(frames: Pages, detail: Detail, is_interleaved: bool) -> list[str | Media]:
    """Interleaved is better where it works, since a small model tends to recite a list of times."""
    title = f"Frames of a video that is {frames.seconds:.1f} seconds long"
    pictures = [Media(Modality.IMAGE, file, detail) for file in frames.files]
    if not is_interleaved:
        times = ", ".join(f"{time:.1f}" for time in frames.times)
        return [f"{title}, taken at {times} seconds.\n", *pictures, "\n\n"]
    pieces: list[str | Media] = [f"{title}:"]
    for time, picture in zip(frames.times, pictures, strict=True):
        pieces += [f"\nAt {time:.1f} s:", picture]
    return [*pieces, "\n\n"]
