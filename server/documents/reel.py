"""Finds a video's frames by time, and decodes only what leads to them.

It goes by the packets themselves, since many files state no length, rate or index.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from fractions import Fraction
from itertools import groupby
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.frame import PictureType

from sightserve.engines.cores import usable_cores
from sightserve.engines.errors import RequestError
from sightserve.engines.recordings import MAX_FRAME_PIXELS, all_packets

MAX_THREADS = 4
LEAP_SECONDS = 10  # in a broadcast, a longer gap is a change of clock rather than a pause
KEYFRAME_REACH = 1 / 4  # of the time between samples: a keyframe this near costs one frame to decode


class Place(NamedTuple):
    time: int  # in the track's own units
    packet: int


class Reel:
    def __init__(self, container: InputContainer) -> None:
        self._track = _main_track(container)
        self._track.cctx.thread_type = "AUTO"
        self._track.cctx.thread_count = min(usable_cores(), MAX_THREADS)
        self._packets = [packet for packet in all_packets(container, self._track) if packet.size]
        may_leap = container.format.name in ("mpeg", "mpegts")
        _put_on_one_clock(self._packets, LEAP_SECONDS / self._track.time_base if may_leap else math.inf)
        places = [Place(p.pts, index) for index, p in enumerate(self._packets) if p.pts is not None]
        self._keyframes = [place for place in places if self._packets[place.packet].is_keyframe] or places[:1]
        # A stream that refreshes itself stripe by stripe marks keyframes at which no whole picture starts.
        if len(self._keyframes) > 1 and not self._stands_alone(len(self._keyframes) // 2):
            del self._keyframes[1:]
        first = min(self._keyframes)  # a recording of a broadcast starts with frames that cannot be decoded
        # An editor that trims a clip leaves what was cut off in the file, and marks it.
        self._shown = sorted(
            place
            for place in places
            if place >= first and place.packet >= first.packet and not self._packets[place.packet].is_discard
        )
        last = self._shown[-1]
        self._start = self._shown[0].time
        self._length = last.time + (self._packets[last.packet].duration or 0) - self._start

    def __len__(self) -> int:
        return len(self._shown)

    @property
    def seconds(self) -> float:
        return float(self._length * self._track.time_base)

    @property
    def pixel_shape(self) -> float:
        """Width over height."""
        return float(self._track.sample_aspect_ratio or 1)

    def first(self) -> av.VideoFrame:
        return next(self._frames_at(self._shown[:1]))

    def sample(self, count: int) -> Iterator[tuple[float, av.VideoFrame]]:
        """With their seconds from the start. A frame that stays over several samples comes once."""
        places = self._shown if len(self) <= count else sorted(set(self._spread(count)))
        for frame in self._frames_at(places):
            yield float((_time(frame) - self._start) * self._track.time_base), frame

    def _spread(self, count: int) -> Iterator[Place]:
        """From the middle of each of `count` equal stretches."""
        stretch = self._length / count
        keyframes = sorted(set(self._keyframes).intersection(self._shown))
        for number in range(count):
            middle = self._start + (number + 0.5) * stretch
            after = bisect_left(keyframes, (middle,))
            on_show = self._shown[bisect_right(self._shown, middle, key=lambda place: place.time) - 1]
            near = [
                keyframe
                for keyframe in keyframes[max(after - 1, 0) : after + 1]
                if abs(keyframe.time - middle) <= KEYFRAME_REACH * stretch
            ]
            yield min(near, key=lambda keyframe: abs(keyframe.time - middle), default=on_show)

    def _frames_at(self, places: list[Place]) -> Iterator[av.VideoFrame]:
        for keyframe, group in groupby(places, self._keyframe_for):
            wanted = list(group)
            end = max(place.packet for place in wanted) + 1
            yield from _on_show(self._decode(keyframe, end), [place.time for place in wanted])

    def _stands_alone(self, keyframe: int) -> bool:
        frames = self._decode(keyframe, self._keyframes[keyframe].packet + 1)
        return any(frame.pict_type == PictureType.I for frame in frames)

    def _keyframe_for(self, place: Place) -> int:
        """The last one before it both in the file and in time. They differ where frames are reordered."""
        index = bisect_right(self._keyframes, place.packet, key=lambda keyframe: keyframe.packet) - 1
        return max(index - (self._keyframes[index].time > place.time), 0)

    def _decode(self, keyframe: int, end: int) -> Iterator[av.VideoFrame]:
        self._track.cctx.flush_buffers()
        for packet in [*self._packets[self._keyframes[keyframe].packet : end], None]:
            yield from self._track.decode(packet)


def _main_track(container: InputContainer) -> av.VideoStream:
    track = container.streams.best("video")
    if not isinstance(track, av.VideoStream) or Disposition.attached_pic in track.disposition:
        raise RequestError("The file holds no video. Send sound as 'input_audio'.", code="invalid_video")
    if track.cctx.width * track.cctx.height > MAX_FRAME_PIXELS:
        message = f"The video's frames have over {MAX_FRAME_PIXELS:,} pixels."
        raise RequestError(message, code="video_too_large")
    return track


def _put_on_one_clock(packets: list["av.Packet[av.VideoStream]"], longest_gap: Fraction | float) -> None:
    """Each of several files that were joined end to end keeps its own time, and one would hide another."""
    shift, latest = 0, None
    for packet in packets:
        time = packet.dts if packet.pts is None else packet.pts  # AVI has only the former
        if time is None:
            continue
        if latest and packet.is_keyframe and not packet.is_discard:
            start, duration = latest
            if not start <= time + shift <= start + longest_gap:
                shift = start + duration - time
        packet.pts = time + shift
        if not packet.is_discard:
            shown = packet.pts, packet.duration or 1
            latest = max(latest or shown, shown)


def _on_show(frames: Iterator[av.VideoFrame], times: list[int]) -> Iterator[av.VideoFrame]:
    """The last frame up to each time, since not every packet gives one."""
    latest = None
    for frame in frames:
        if times and _time(frame) > times[0]:
            times = times[bisect_left(times, _time(frame)) :]
            if latest:
                yield latest
        latest = frame
    if latest and times:
        yield latest


def _time(frame: av.VideoFrame) -> int:
    return frame.pts or 0
