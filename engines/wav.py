"""Bare samples as a sound file. Unlike reading one, this needs no extra."""

import io
import wave


def as_wav(samples: bytes, rate: int) -> bytes:
    """From mono samples of 16 bits, little-endian."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples)
    return file.getvalue()
