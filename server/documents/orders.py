"""What the server asks of a drawing process."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from sightserve.engines.prompt import Detail, Size
from sightserve.server.documents.kinds import Kind

Task = Literal["measure", "draw", "preview"]
SECONDS_PER_PAGE, SECONDS_PER_VIDEO = 10, 60
MAX_FRAMES = 128


class Order(NamedTuple):
    task: Task
    kind: Kind
    data: bytes
    detail: Detail
    num_frames: int = 0  # to draw of a video


class Pages(NamedTuple):
    """Or the frames of a video, which has the last two fields."""

    sizes: list[Size]
    files: list[bytes]  # none to measure, each page whole to draw, small JPEGs of the first few to preview
    times: Sequence[float] = ()
    seconds: float = 0


def long_side(detail: Detail) -> int:
    """In pixels, of a PDF's page and at most of a video's frame."""
    return 1024 if detail == "low" else 2048


def carry_out(order: Order) -> Pages:
    """Only the sandbox loads the decoders."""
    if order.kind == "video":
        from sightserve.server.documents.video import frames_for

        return frames_for(order)
    from sightserve.server.documents.pages import pages_for

    return pages_for(order)
