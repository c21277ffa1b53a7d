"""Time the sampling of a video's frames, as a drawing process does it.

    python benchmarks/video.py [FILE ...]

Without files, it makes clips from FFmpeg's test pattern.
"""

import io
import sys
import time
from pathlib import Path

import av

from sightserve.server.documents import video
from sightserve.server.documents.orders import Order
from sightserve.server.generation.frames import USUAL_FRAMES

RATE = 30
H264 = "libx264", "1280x720", 10, "yuv420p", {"preset": "veryfast", "crf": "30"}
VP8 = "libvpx", "1280x720", 10, "yuv420p", {"deadline": "realtime", "cpu-used": "8", "b": "1M", "g": "300"}
HLG = {"preset": "ultrafast", "x265-params": "log-level=none:transfer=arib-std-b67:colorprim=bt2020"}
CLIPS = {
    "10 s, 720p H.264": ("mp4", 1, H264),
    "10 min, 720p H.264": ("mp4", 60, H264),
    "10 min, 720p VP8": ("webm", 60, VP8),
    "10 s, 4K HDR HEVC": ("mov", 10, ("libx265", "3840x2160", 1, "yuv420p10le", HLG)),
}


def encoded(kind, codec, size, seconds, pixels, options):
    width, height = map(int, size.split("x"))
    pattern = av.open(f"testsrc2=s={size}:r={RATE}:d={seconds}", format="lavfi")
    with pattern, av.open(file := io.BytesIO(), "w", format=kind) as clip:
        track = clip.add_stream(codec, RATE, options, width=width, height=height, pix_fmt=pixels)
        for frame in pattern.decode(video=0):
            frame.pict_type = 0  # or every one would be a keyframe
            clip.mux(track.encode(frame))
        clip.mux(track.encode())
    return file.getvalue()


def repeated(kind, times, data):
    with av.open(file := io.BytesIO(), "w", format=kind) as clip:
        for turn in range(times):
            with av.open(io.BytesIO(data)) as part:
                track = clip.streams[0] if turn else clip.add_stream_from_template(part.streams[0])
                for packet in filter(lambda packet: packet.size, part.demux()):
                    shift = round(turn * part.duration / av.time_base / packet.time_base)
                    packet.stream, packet.pts, packet.dts = track, packet.pts + shift, packet.dts + shift
                    clip.mux(packet)
    return file.getvalue()


def report(name, data):
    start = time.perf_counter()
    video.frames_for(Order("measure", "video", data, "low"))
    count = len(video.frames_for(Order("draw", "video", data, "low", USUAL_FRAMES)).files)
    print(f"{name}: {len(data) / 2**20:.0f} MB, {count} frames in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    video.allow = lambda _: None  # its alarm is for the sandbox
    for path in sys.argv[1:]:
        report(path, Path(path).read_bytes())
    for name, (kind, times, source) in () if sys.argv[1:] else CLIPS.items():
        report(name, repeated(kind, times, encoded(kind, *source)))
