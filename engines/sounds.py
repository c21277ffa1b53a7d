"""Sound files to mono samples."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Modality
from sightserve.engines.recordings import all_packets, open_recording

SHORTEST_SECONDS = 0.1  # a model can fail on a sound that makes only a token or none
WAV_SLACK = 200  # bytes: writers miscount by a header, or add a small tag
UNKNOWN_WAV_LENGTH = 0x7000_0000  # or more: what writers put who cannot go back to the header
_TAGS = b"id3", b"list", b"apetag"


def open_sound(data: bytes, name: str, rate: int, most_samples: int) -> NDArray[np.float32]:
    """The mean of the channels, `rate` times a second, from -1 to 1."""
    runs, num_samples = [], 0
    with open_recording(data, name, Modality.AUDIO) as container:
        for run in _resampled(_frames(container, data), rate):
            runs.append(run)
            num_samples += len(run)
            if num_samples > most_samples:
                message = f"{name} is longer than the {most_samples / rate:g} seconds that the model takes."
                raise RequestError(message, "messages", "audio_too_long")
    if not num_samples:
        raise RequestError(f"{name} holds no sound.", "messages", "invalid_audio")
    if num_samples < SHORTEST_SECONDS * rate:
        message = f"{name} is shorter than {SHORTEST_SECONDS} seconds."
        raise RequestError(message, "messages", "audio_too_short")
    return np.nan_to_num(np.concatenate(runs)).clip(-1, 1)


def _check_wav_length(data: bytes, read_to: int) -> None:
    """FFmpeg stops at the file's end or at the stated one, and says nothing if they differ."""
    stated = 8 + int.from_bytes(data[4:8], "little")
    if not data.startswith(b"RIFF") or stated >= UNKNOWN_WAV_LENGTH:
        return
    unread = data[max(stated, read_to) :].strip(b"\0")
    if stated > len(data) + WAV_SLACK or (len(unread) > WAV_SLACK and not unread.lower().startswith(_TAGS)):
        raise EOFError


def _frames(container: InputContainer, data: bytes) -> Iterator[av.AudioFrame]:
    if not isinstance(track := container.streams.best("audio"), av.AudioStream):
        return
    has_failed, read_to = False, 0
    for packet in all_packets(container, track):
        read_to = max(read_to, (packet.pos or 0) + packet.size)
        try:
            yield from packet.decode()
            has_failed = False
        except av.InvalidDataError:
            if has_failed or container.format.name != "mp3":  # which has tags and padding among its frames
                raise
            has_failed = True
    if container.format.name == "wav":
        _check_wav_length(data, read_to)


def _resampled(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[NDArray[np.float32]]:
    # A resampler keeps to one kind of input, and files that were joined change kind midway.
    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in chain(alike, [None]):
            for done in resampler.resample(frame):
                yield done.to_ndarray().reshape(done.samples, -1).mean(axis=1, dtype=np.float32)
