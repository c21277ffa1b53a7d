"""Files of sound and video, as the tests make them."""

import io
import wave

import av
import numpy as np


def wav(samples, rate=16000):
    """From 16-bit samples, [time] or [time, channels]."""
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples[0].size if len(samples) else 1, 2, rate, 0, "NONE", ""))
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()


def tone(seconds, rate, pitch=440):
    return (16384 * np.sin(2 * np.pi * pitch * np.arange(int(seconds * rate)) / rate)).astype(np.int16)


def sound(kind, codec, seconds=3, rate=48000, picture_codec=None):
    """A tone of 440 Hz at half of full scale."""
    with av.open(file := io.BytesIO(), "w", format=kind) as container:
        if picture_codec:
            pictures = container.add_stream(picture_codec, width=16, height=16, pix_fmt="yuvj420p")
        track = container.add_stream(codec, rate=rate, layout="mono")
        if picture_codec:
            container.mux(pictures.encode(av.VideoFrame(16, 16)) + pictures.encode())
        frame = av.AudioFrame.from_ndarray(tone(seconds, rate)[None], format="s16", layout="mono")
        frame.rate = rate
        container.mux(track.encode(frame) + track.encode())
    return file.getvalue()
