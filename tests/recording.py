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


class Pipe(io.BytesIO):
    """A writer cannot go back in it to state a length or an index, as a browser's recorder cannot."""

    def seekable(self):
        return False


def numbered(number, size=(64, 32)):
    """Shows its number in binary as eight stripes, over a red band at the bottom left."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2] = 255 * (number >> (np.arange(width) * 8 // width) & 1)[:, None]
    pixels[height // 2 :, : width // 2, 0] = 255
    return pixels


def number_in(picture):
    stripes = np.asarray(picture.convert("L").resize((32, 8)))[1, 2::4]
    return sum(int(shade > 127) << bit for bit, shade in enumerate(stripes))


def video(kind="mp4", codec="libx264", tenths=range(40), file=None, size=(64, 32), prepare=None, **options):
    """Each frame shows the tenth of a second at which it starts."""
    file = file or io.BytesIO()
    with av.open(file, "w", format=kind, container_options=options.pop("layout", {})) as container:
        pixels = options.pop("pix_fmt", "yuv420p")
        track = container.add_stream(codec, 10, options, width=size[0], height=size[1], pix_fmt=pixels)
        if prepare:
            prepare(track)
        for tenth in tenths:
            frame = av.VideoFrame.from_ndarray(numbered(tenth, size))
            frame.pts = tenth
            container.mux(track.encode(frame))
        container.mux(track.encode())
    return file.getvalue()
