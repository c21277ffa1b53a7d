"""The frames of a video, as a process of the sandbox measures and draws them."""

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from PIL import Image

from sightserve.engines.pictures import shrunk, upright_rgb
from sightserve.engines.prompt import Modality, Size
from sightserve.engines.recordings import open_recording
from sightserve.engines.sandbox import allow
from sightserve.server.documents.orders import MAX_FRAMES, SECONDS_PER_VIDEO, Order, Pages, long_side
from sightserve.server.documents.pages import PREVIEW_PAGES, saved
from sightserve.server.documents.reel import Reel

HIGH_DYNAMIC_RANGE = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
# By the signs in the display matrix, where a phone notes how it was held.
_UPRIGHT: dict[tuple[int, ...], Image.Transpose] = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


def frames_for(order: Order) -> Pages:
    allow(SECONDS_PER_VIDEO)
    with open_recording(order.data, "The video", Modality.VIDEO) as container:
        reel = Reel(container)
        projector = Projector(reel.pixel_shape, long_side(order.detail))
        if order.task == "measure":
            size = projector.size(reel.first())
            return Pages([size] * min(len(reel), MAX_FRAMES), [], seconds=reel.seconds)
        sizes, files, times = [], [], []
        for time, frame in reel.sample(PREVIEW_PAGES if order.task == "preview" else order.num_frames):
            picture = projector.picture(frame)
            sizes.append(picture.size)
            files.append(saved(picture, "JPEG", quality=95, subsampling=0))
            times.append(time)
        return Pages(sizes, files, times, reel.seconds)


class Projector:
    """Shows frames as a player would: upright, with square pixels, in a screen's colours."""

    def __init__(self, pixel_shape: float, longest: int) -> None:
        self._pixel_shape, self._longest = pixel_shape, longest
        self._converter = VideoReformatter()  # keeps its colour tables from frame to frame

    def size(self, frame: av.VideoFrame) -> Size:
        width, height = self._scaled(frame)
        return (height, width) if _signs(frame)[0] == 0 else (width, height)

    def picture(self, frame: av.VideoFrame) -> Image.Image:
        size, trc, primaries = self._scaled(frame), None, None
        source = frame
        if frame.color_trc in HIGH_DYNAMIC_RANGE:
            trc, primaries = ColorTrc.BT709, ColorPrimaries.BT709
            source = frame.reformat(*size, threads=1)  # first, since mapping tones is slow
        converted = self._converter.reformat(
            source, *size, "rgba", dst_color_trc=trc, dst_color_primaries=primaries, threads=1
        )
        picture = upright_rgb(Image.fromarray(converted.to_ndarray()))
        turn = _UPRIGHT.get(_signs(frame))
        return picture if turn is None else picture.transpose(turn)

    def _scaled(self, frame: av.VideoFrame) -> Size:
        sides = frame.width * max(self._pixel_shape, 1), frame.height / min(self._pixel_shape, 1)
        return shrunk(sides, self._longest)


def _signs(frame: av.VideoFrame) -> tuple[int, ...]:
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return 1, 0, 0, 1
    return tuple(np.sign(np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]]).tolist())
