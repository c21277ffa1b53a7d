"""Files of sound or video, opened so that FFmpeg reads the given bytes and nothing else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import av
from av.container import InputContainer
from av.stream import Stream

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality

# Left to itself, FFmpeg also opens playlists and scripts, which name other files and URLs.
_DEMUXERS = "aac,aiff,amr,asf,au,avi,caf,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav"
_KNOWN = {
    Modality.AUDIO: "WAV, MP3, FLAC, Ogg, Opus, M4A, AAC, WebM, AIFF, CAF, AU, AMR, WMA",
    Modality.VIDEO: "MP4, MOV, WebM, MKV, AVI, MPEG, TS, WMV, FLV, Ogg, GIF",
}
MAX_FRAME_PIXELS = 40_000_000  # 8K
DECODER_LIMITS = {"max_pixels": str(MAX_FRAME_PIXELS)}
SLACK_SECONDS = 1  # by which a whole file may fall short of the length that it states

Track = TypeVar("Track", bound=Stream)


@contextmanager
def open_recording(data: bytes, name: str, modality: Modality) -> Iterator[InputContainer]:
    """What fails within is blamed on the file."""
    only_these_bytes = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
    try:
        container = av.open(io.BytesIO(data), "r", options=DECODER_LIMITS, container_options=only_these_bytes)
    except Exception as error:
        message = f"{name} is not in a supported format ({_KNOWN[modality]}), or is damaged or cut short."
        raise RequestError(message, "messages", f"invalid_{modality.lower()}_format") from error
    try:
        with container:
            yield container
    except RequestError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        message = f"{name} is damaged or cut short, or in a codec that cannot be read."
        raise RequestError(message, "messages", f"{modality.lower()}_parse_error") from error


def all_packets(container: InputContainer, track: Track) -> Iterator["av.Packet[Track]"]:
    """To FFmpeg, a file that was cut short merely ends. Here that raises."""
    end = 0.0
    for packet in container.demux():
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
        if packet.stream is track:
            yield cast("av.Packet[Track]", packet)
    is_stated = container.duration_estimation_method == "stream"
    if is_stated and end + SLACK_SECONDS < (container.duration or 0) / av.time_base:
        raise EOFError
