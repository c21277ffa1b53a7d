"""Video files to frames."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from recording import Pipe, number_in, numbered, sound, video, wav

from sightserve.engines import recordings
from sightserve.engines.errors import RequestError
from sightserve.engines.sounds import open_sound
from sightserve.server.documents import reel
from sightserve.server.documents import video as drawing
from sightserve.server.documents.kinds import kind_of
from sightserve.server.documents.orders import Order


@pytest.fixture(autouse=True)
def without_the_sandboxs_alarm(monkeypatch):
    monkeypatch.setattr(drawing, "allow", lambda _: None)


def frames(data, count=4, detail="low"):
    pages = drawing.frames_for(Order("draw", "video", data, detail, count))
    pictures = [Image.open(io.BytesIO(file)) for file in pages.files]
    assert drawing.frames_for(Order("measure", "video", data, detail)).sizes[0] == pictures[0].size
    return pictures, pages


def gif():
    first, *rest = (Image.fromarray(numbered(tenth)) for tenth in range(40))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=100, loop=0)
    return file.getvalue()


X265 = {"x265-params": "log-level=none:keyint=12:scenecut=0", "preset": "ultrafast"}
CLIPS = {
    "index last": lambda: video(),
    "fragments": lambda: video(layout={"movflags": "frag_keyframe+empty_moov"}, g="7"),
    "open groups": lambda: video(**{"x264-params": "open-gop=1:keyint=8:scenecut=0:b-adapt=0"}),
    "refreshed in stripes": lambda: video(**{"x264-params": "intra-refresh=1:keyint=8:scenecut=0"}),
    "10-bit hevc": lambda: video("mov", "libx265", pix_fmt="yuv420p10le", **X265),
    "browser": lambda: video("webm", "libvpx", file=Pipe(), layout={"live": "1"}),
    "vp9": lambda: video("webm", "libvpx-vp9", deadline="realtime"),
    "avi": lambda: video("avi", "mpeg4"),
    "broadcast": lambda: video("mpegts", g="9"),
    "camcorder": lambda: video("mpegts", layout={"mpegts_m2ts_mode": "1"}),
    "gif": gif,
}


@pytest.mark.parametrize("name", CLIPS)
def test_frames_are_spread_evenly_and_their_times_are_true(name):
    pictures, pages = frames(data := CLIPS[name]())
    numbers = list(map(number_in, pictures))
    assert numbers == pytest.approx([5, 15, 25, 35], abs=2.5)
    assert [time * 10 for time in pages.times] == pytest.approx(numbers)
    assert pages.seconds == pytest.approx(4, abs=0.1)
    assert kind_of(data) == ("picture" if name == "gif" else "video")


def test_a_varying_rate_is_sampled_by_time_and_a_still_stretch_comes_once():
    data = video("matroska", tenths=[*range(20), *range(60, 80)], g="1")
    assert list(map(number_in, frames(data, 8)[0])) == [5, 15, 19, 65, 75]


@pytest.mark.parametrize(
    ("kind", "codec", "restart"),
    [("mpegts", "libx264", 256), ("webm", "libvpx", 0), ("mpeg", "mpeg2video", 0)],
)
def test_files_that_were_joined_are_shown_one_after_the_other(kind, codec, restart):
    second = video(kind, codec, tenths=range(restart, restart + 20), g="1")
    pictures, pages = frames(video(kind, codec, tenths=range(30, 50), g="1") + second)
    assert list(map(number_in, pictures)) == [35, 45, 5, 15]
    assert pages.times == pytest.approx([0.5, 1.5, 2.5, 3.5])


@pytest.mark.parametrize("length", [1, 3])
def test_a_clip_with_few_frames_gives_them_all(length):
    assert list(map(number_in, frames(video(tenths=range(length)))[0])) == list(range(length))


def test_what_an_editor_trimmed_off_stays_hidden():
    with av.open(io.BytesIO(video())) as whole, av.open(file := io.BytesIO(), "w", format="mov") as trimmed:
        track = trimmed.add_stream_from_template(whole.streams.video[0])
        for packet in filter(lambda packet: packet.size, whole.demux()):
            shift = int(3 / packet.time_base)
            packet.stream, packet.pts, packet.dts = track, packet.pts - shift, packet.dts - shift
            trimmed.mux(packet)
    assert list(map(number_in, frames(file.getvalue(), 16)[0])) == list(range(30, 40))


def test_a_long_clip_costs_one_decoded_frame_for_each_sample(monkeypatch):
    decoded, time_of = set(), reel._time
    monkeypatch.setattr(reel, "_time", lambda frame: decoded.add(frame.pts) or time_of(frame))
    pages = drawing.frames_for(Order("draw", "video", video(tenths=range(250), g="10"), "low", 4))
    assert len(pages.files) == len(decoded) == 4


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_phones_rotation_is_applied(degrees, is_mirrored):
    data = video(tenths=[11], prepare=lambda track: track.set_display_rotation(degrees, hflip=is_mirrored))
    expected = np.rot90(numbered(11), degrees // 90)[:, :: -1 if is_mirrored else 1]
    (picture,), _ = frames(data)
    assert np.abs(np.asarray(picture, int) - expected).mean() < 10


def test_pixels_become_square_and_large_frames_shrink():
    wide = video(tenths=[0], prepare=lambda track: setattr(track.cctx, "sample_aspect_ratio", Fraction(3, 2)))
    assert frames(wide)[1].sizes == [(96, 32)]
    large = video(tenths=[0], size=(4096, 64))
    assert [frames(large, detail=detail)[1].sizes for detail in ("low", "high")] == [
        [(1024, 16)],
        [(2048, 32)],
    ]


def test_high_dynamic_range_is_not_shown_dull():
    """Reference white is 58% of the PQ signal, which would otherwise pass for grey."""
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        track = container.add_stream("libx264", width=2048, height=32, pix_fmt="yuv420p10le")
        track.cctx.color_trc, track.cctx.color_primaries, track.cctx.colorspace = 16, 9, 9
        container.mux(track.encode(av.VideoFrame.solid(2048, 32, (148, 148, 148))) + track.encode())
    assert min(frames(file.getvalue())[0][0].getpixel((8, 8))) > 190


def test_a_transparent_gif_is_laid_on_white():
    Image.new("RGBA", (8, 8)).save(file := io.BytesIO(), "GIF")
    assert frames(file.getvalue())[0][0].getpixel((4, 4)) == (255, 255, 255)


def first_half(data):
    return data[: len(data) // 2]


FAULTS = {
    "text": (lambda: b"Just words", "invalid_video_format"),
    "cut before its index": (lambda: first_half(video()), "invalid_video_format"),
    "cut after its header": (lambda: first_half(video("matroska", g="1")), "video_parse_error"),
    "sound": (lambda: sound("ipod", "aac", 1), "invalid_video"),
    "cover art": (lambda: sound("mp3", "mp3", 1, picture_codec="mjpeg"), "invalid_video"),
    "rare codec": (lambda: video("avi", "ffvhuff", tenths=[0]), "video_parse_error"),
}


@pytest.mark.parametrize(("make", "code"), FAULTS.values(), ids=FAULTS)
def test_a_bad_video_is_refused(make, code):
    with pytest.raises(RequestError) as caught:
        frames(make())
    assert caught.value.code == code


def test_pixels_are_bounded_by_the_header_and_again_in_the_decoder(monkeypatch):
    data = video(size=(256, 128), tenths=[0])
    monkeypatch.setitem(recordings._DECODER_LIMITS, "max_pixels", "20000")
    with pytest.raises(RequestError, match="cannot be read"):
        frames(data)
    monkeypatch.setattr(reel, "MAX_FRAME_PIXELS", 20_000)
    with pytest.raises(RequestError, match="over 20,000 pixels"):
        frames(data)


@pytest.mark.parametrize("guard", ["format_whitelist", "protocol_whitelist"])
def test_either_guard_keeps_a_script_from_reading_another_file(tmp_path, monkeypatch, guard):
    (tmp_path / "other.wav").write_bytes(wav(np.ones(1600)))
    monkeypatch.chdir(tmp_path)
    script, limits = b"ffconcat version 1.0\nfile other.wav\n", recordings._CONTAINER_LIMITS
    monkeypatch.setattr(recordings, "_CONTAINER_LIMITS", {"protocol_whitelist": "file"})
    assert len(open_sound(script, "It", 16000, 2000)) == 1600
    monkeypatch.setattr(recordings, "_CONTAINER_LIMITS", {"protocol_whitelist": "file", guard: limits[guard]})
    with pytest.raises(RequestError, match="not in a supported format"):
        open_sound(script, "It", 16000, 2000)
