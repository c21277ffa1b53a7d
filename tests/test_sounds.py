"""Sound files to samples."""

import numpy as np
import pytest
from recording import sound, tone, wav

from sightserve.engines.errors import RequestError
from sightserve.engines.sounds import open_sound

NOISE = np.random.default_rng(0).integers(-32768, 32768, (8000, 6))


def heard(data, most_samples=160_000):
    return open_sound(data, "Sound 1", 16000, most_samples)


@pytest.mark.parametrize("channels", [1, 2, 6])
def test_a_wav_at_the_rate_is_the_exact_mean_of_its_channels(channels):
    samples = heard(wav(NOISE[:, :channels]), most_samples=len(NOISE))
    assert np.array_equal(samples, (NOISE[:, :channels].mean(axis=1) / 32768).astype(np.float32))


STREAMED = bytearray(wav(tone(3, 44100), 44100))
STREAMED[4:8] = STREAMED[40:44] = b"\xff" * 4
TONES = {
    "telephone": lambda: sound("wav", "pcm_mulaw", rate=8000),
    "streamed wav": lambda: bytes(STREAMED),
    "wav of no stated length": lambda: wav(tone(0, 16000)) + tone(3, 16000).tobytes(),
    "tagged wav": lambda: wav(tone(3, 16000)) + b"ID3" + b"cover" * 1000,
    "flac": lambda: sound("flac", "flac"),
    "voice message": lambda: sound("ogg", "libopus"),
    "voice memo": lambda: sound("ipod", "aac"),
    "browser": lambda: sound("webm", "libopus"),
    "cover art": lambda: sound("mp3", "mp3", picture_codec="mjpeg"),
    "film": lambda: sound("mov", "aac", picture_codec="mjpeg"),
    "joined and padded": lambda: sound("mp3", "mp3", 2) + sound("mp3", "mp3", 1, 22050) + bytes(3000),
}


@pytest.mark.parametrize("make", TONES.values(), ids=TONES)
def test_a_tone_keeps_its_length_pitch_and_loudness(make):
    samples = heard(make())
    assert samples.dtype == np.float32 and len(samples) / 16000 == pytest.approx(3, abs=0.15)
    second = samples[8000:24000]
    assert np.abs(np.fft.rfft(second)).argmax() == 440
    assert second.std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def test_resampling_stays_within_full_scale():
    assert np.abs(heard(wav(np.sign(tone(1, 44100)) * 32767, 44100))).max() == 1


@pytest.mark.parametrize(
    ("data", "code", "words"),
    [
        (b"Just words", "invalid_audio_format", "not in a supported format"),
        (wav(NOISE[:0, 0]), "invalid_audio", "no sound"),
        (wav(NOISE)[:50_000], "audio_parse_error", "cut short"),
        (wav(NOISE) * 2, "audio_parse_error", "damaged"),
        (wav(NOISE[:1599]), "audio_too_short", "0.1 seconds"),
        (sound("mp3", "mp3")[:4000], "audio_parse_error", "cut short"),
        (wav(np.zeros(160_001)), "audio_too_long", "10 seconds"),
        (wav(np.zeros(100_000), rate=1), "audio_too_long", "10 seconds"),
    ],
    ids=["text", "empty", "cut wav", "joined wav", "a click", "cut mp3", "a sample over", "a day long"],
)
def test_a_bad_sound_is_refused_by_name(data, code, words):
    with pytest.raises(RequestError, match=f"Sound 1 .*{words}") as caught:
        heard(data)
    assert caught.value.code == code
