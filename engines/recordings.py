"""Files of sound or video, opened so that FFmpeg reads the given bytes and nothing else."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar, cast

import av
from av.container import InputContainer
from av.stream import DataStream, Stream

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality

# Left to itself, FFmpeg also opens playlists and scripts, which name other files and URLs.
_DEMUXERS = "aac,aiff,amr,apng,asf,au,avi,caf,flac,flv,gif,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,webp_anim"
# It also has hundreds of decoders that few people use, and fewer have searched for flaws.
_DECODERS = (
    "aac aac_latm ac3 adpcm_ima_wav adpcm_ms alac amrnb amrwb eac3 flac gsm_ms mp2 mp3float opus vorbis "
    "wmapro wmav2 apng dnxhd dvvideo ffv1 flv gif h263 h264 hevc libdav1d mjpeg mpeg1video mpeg2video mpeg4 "
    "msmpeg4 msmpeg4v2 png prores qtrle rawvideo theora vc1 vp8 vp9 webp_anim wmv1 wmv2 wmv3"
).split() + [name for name in av.codecs_available if name.startswith("pcm_")]
_KNOWN = {
    Modality.AUDIO: "WAV, MP3, FLAC, Ogg, Opus, M4A, AAC, WebM, AIFF, CAF, AU, AMR, WMA",
    Modality.VIDEO: "MP4, MOV, WebM, MKV, AVI, MPEG, TS, WMV, FLV, Ogg, GIF, APNG, WebP",
}
MAX_FRAME_PIXELS = 40_000_000  # 8K
_CONTAINER_LIMITS = {"format_whitelist": _DEMUXERS, "protocol_whitelist": "none"}
_DECODER_LIMITS = {"codec_whitelist": ",".join(_DECODERS), "max_pixels": str(MAX_FRAME_PIXELS)}
SLACK_SECONDS = 1  # by which a whole file may fall short of the length that it states

Track = TypeVar("Track", bound=Stream)


@contextmanager
def open_recording(data: bytes, name: str, modality: Modality) -> Iterator[InputContainer]:
    """What fails within is blamed on the file."""
    try:
        container = av.open(io.BytesIO(data), "r", options=_CONTAINER_LIMITS | _DECODER_LIMITS)
    except Exception as error:
        message = f"{name} is not in a supported format ({_KNOWN[modality]}), or is damaged or cut short."
        raise RequestError(message, "messages", f"invalid_{modality.lower()}_format") from error
    try:
        with container:
            for track in container.streams:  # the options above reach only the decoders that probe
                if track.cctx:
                    track.cctx.options = {**_DECODER_LIMITS}
            yield container
    except RequestError:
        raise
    except Exception as error:  # each decoder has its own ways to fail
        message = f"{name} is damaged or cut short, or in a codec that cannot be read."
        raise RequestError(message, "messages", f"{modality.lower()}_parse_error") from error


def all_packets(container: InputContainer, track: Track) -> Iterator["av.Packet[Track]"]:
    """To FFmpeg, a file that was cut short merely ends. Here that raises."""
    end = longest_pause = 0.0  # a recording of a screen has no frames while nothing moves
    for packet in container.demux():
        start = packet.dts if packet.pts is None else packet.pts
        # A time code is one packet that spans the whole file.
        if start is not None and not isinstance(packet.stream, DataStream):
            longest_pause = max(longest_pause, float(start * packet.time_base) - end)
            end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
        if packet.stream is track:
            yield cast("av.Packet[Track]", packet)
    is_stated = container.duration_estimation_method == "stream"
    if is_stated and end + longest_pause + SLACK_SECONDS < (container.duration or 0) / av.time_base:
        raise EOFError
