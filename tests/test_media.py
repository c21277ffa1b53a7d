"""Video and sound through the API."""

import base64
import io
import re
from dataclasses import replace

import numpy as np
import openai
import pytest
from batching import CHAT, ended, line, submit
from PIL import Image
from puppet import Puppet
from recording import number_in, numbered, sound, tone, video, wav
from serving import data_url, file, file_bytes, image, noise, text

from sightserve.engines.contract import ChatFormat
from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Media, Modality, Prompt, Text
from sightserve.server.documents.orders import Pages
from sightserve.server.generation import frames, modalities

CLIP, LONG_CLIP, WAV = video(g="1"), video(tenths=range(240), g="1"), wav(tone(0.1, 16000))
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}Assistant:"


class Listener(Puppet):
    """Takes sound and no pictures. It notes each sound, and answers as if there were none."""

    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        chat_format = ChatFormat(TEMPLATE, markers={Modality.AUDIO: "<sound>"})
        self.info = replace(self.info, modalities=frozenset({Modality.AUDIO}), chat_format=chat_format)
        self.heard = []

    def generate(self, request):
        pieces = list(request.prompt.pieces())
        self.heard += [piece[:2] for piece in pieces if isinstance(piece, Media)]
        words = Prompt.join([piece for piece in pieces if isinstance(piece, Text)])
        return super().generate(replace(request, prompt=words))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    (folder / "a.wav").write_bytes(WAV)
    return folder


@pytest.fixture(scope="module")
def listener(smolvlm, vocabulary, folder):
    with Listener(smolvlm, vocabulary, no_urls=False, allow_url_folder=[folder]) as listener:
        yield listener


def clip(data=CLIP, **fields):
    return {"type": "video_url", "video_url": {"url": data_url("video/mp4", data), **fields}}


def audio(data=WAV, kind="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": kind}}


def linked(kind, url):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def respond(server, part):
    server.client.responses.create(input=[{"role": "user", "content": [part]}], max_output_tokens=1)


def blobs(request):
    return [piece for piece in request.prompt.pieces() if isinstance(piece, Media)]


def numbers(request):
    return [number_in(Image.open(io.BytesIO(blob.data))) for blob in blobs(request)]


def asked(server, *parts):
    server.says()
    server.ask(list(parts), max_tokens=1)
    return server.requests[0]


def refusal(server, *parts, **options):
    with pytest.raises(openai.BadRequestError) as caught:
        server.ask(list(parts), **options)
    return caught.value


def listed(server):
    return server.client.models.list().data[0].architecture["input_modalities"]


def test_a_video_becomes_timed_pictures_where_it_stood(puppet):
    request = asked(puppet, text("Before"), clip(num_frames=2), text("After"))
    shown = re.sub(r"<\|_IMAGE:\w+\|>", "[]", request.prompt.text)
    assert "BeforeFrames of a video that is 4.0 seconds long:\nAt 1.0 s:[]\nAt 3.0 s:[]\n\nAfter" in shown
    assert numbers(request) == [10, 30]
    assert {(blob.modality, blob.detail) for blob in blobs(request)} == {(Modality.IMAGE, "low")}


PICTURES_FIRST = (
    "{% for part in messages[0].content if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in messages[0].content if part.type == 'text' %}{{ part.text }}{% endfor %}"
)


@pytest.mark.parametrize(
    "chat_format",
    [
        ChatFormat(PICTURES_FIRST, takes_parts=True),
        ChatFormat(TEMPLATE, sees_all_pictures=False),
    ],
    ids=["llava", "llama"],
)
def test_frames_stay_together_where_text_between_them_would_do_harm(chat_format):
    pages = Pages([], [b"first", b"second"], [1, 3], 4)
    caption, first, second, _ = frames.captioned(pages, "low", frames.can_interleave(chat_format))
    assert "at 1.0, 3.0 seconds" in caption and [first.data, second.data] == pages.files


def test_a_video_gives_the_same_frames_by_every_way(puppet):
    stored = puppet.client.files.create(file=("a.mp4", CLIP), purpose="user_data").id
    by_id = {"type": "file", "file": {"file_id": stored}}
    puppet.says()
    for part in (clip(), file(CLIP), by_id):
        puppet.ask([part], max_tokens=1)
    respond(puppet, {"type": "input_file", "file_id": stored})
    puppet.http.post(CHAT, files={"file": CLIP}, data={"max_tokens": 1}).raise_for_status()
    lines = [line("a", CHAT, messages=[{"role": "user", "content": [by_id]}], max_tokens=1)]
    assert len(ended(puppet, submit(puppet, lines, CHAT))[1]) == 1
    assert len(puppet.prompts) == 6 and len(set(puppet.prompts)) == 1
    assert numbers(puppet.requests[0]) == pytest.approx(np.arange(2.5, 40, 5), abs=0.5)


def test_the_playground_previews_a_video_and_turns_a_sound_away(puppet):
    shown, refused = (puppet.http.post("/playground/preview", content=data).json() for data in (CLIP, WAV))
    assert (len(shown["previews"]), shown["seconds"]) == (8, 4)
    assert "takes no sound" in refused["error"]["message"]


def test_a_form_sets_the_number_of_frames(puppet):
    puppet.says()
    puppet.http.post(CHAT, files={"file": CLIP}, data={"max_tokens": 1, "num_frames": 2}).raise_for_status()
    assert numbers(puppet.requests[0]) == [10, 30]


def test_a_recorders_data_url_may_list_its_codecs(puppet):
    assert len(blobs(asked(puppet, linked("video", data_url("video/mp4;codecs=avc1,opus", CLIP))))) == 8


def test_frames_that_the_caller_chose_are_all_shown(puppet):
    jpegs = [file_bytes(Image.fromarray(numbered(number)), "JPEG") for number in (7, 3, 9)]
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(jpeg).decode() for jpeg in jpegs)
    assert numbers(asked(puppet, linked("video", url))) == [7, 3, 9]
    assert refusal(puppet, linked("video", url + ",AA" * 10_000)).code == "too_many_images"


def test_videos_share_half_of_the_free_context(puppet):
    """It is 2,000 tokens, and a frame is reckoned at 80."""
    assert len(blobs(asked(puppet, clip(LONG_CLIP)))) == 12
    assert len(blobs(asked(puppet, clip(LONG_CLIP), clip(LONG_CLIP)))) == 6 + 6
    assert len(blobs(asked(puppet, clip(LONG_CLIP), clip(num_frames=10)))) == 7 + 10
    assert len(blobs(asked(puppet, clip(LONG_CLIP), text("word " * 600)))) == 6
    assert [blob.detail for blob in blobs(asked(puppet, clip(detail="high")))] == ["high"]


def test_videos_are_counted_before_any_is_decoded(puppet):
    error = refusal(puppet, *[clip(b"Just words")] * 33)
    assert (error.code, error.param) == ("too_many_videos", "messages[0].content[32]")


def test_a_number_of_frames_is_met_or_refused(puppet):
    assert len(blobs(asked(puppet, clip(num_frames=20)))) == 20
    assert len(blobs(asked(puppet, clip(video(tenths=range(3)), num_frames=128)))) == 3
    error = refusal(puppet, text("Hi"), clip(num_frames=30))
    assert (error.code, error.param) == ("too_many_frames", "messages[0].content[1]")
    assert "room for 24" in error.message
    assert refusal(puppet, clip(num_frames=129)).param == "messages[0].content[0].video_url.num_frames"
    assert "num_frames" in refusal(puppet, clip(), extra={"media_io_kwargs": {"video": {"fps": 1}}}).message


def test_a_sound_reaches_the_engine_untouched_by_every_way(listener, folder):
    stored = listener.client.files.create(file=("a.wav", WAV), purpose="user_data").id
    url = data_url("audio/wav", WAV)
    listener.heard.clear()
    for part in (audio(), linked("audio", url), linked("audio", (folder / "a.wav").as_uri()), file(WAV)):
        listener.ask([part], max_tokens=1)
    pcm = {
        "audio_url": data_url("audio/pcm", WAV[44:]),
        "format": {"type": "audio/pcm", "sample_rate": 16000},
    }
    for fields in (audio(), {"audio_url": url}, {"file_id": stored}, pcm):
        respond(listener, {"type": "input_audio", **fields})
    listener.http.post(CHAT, files={"file": WAV}, data={"max_tokens": 1}).raise_for_status()
    by_url = {"file": (None, (folder / "a.wav").as_uri())}
    listener.http.post(CHAT, files=by_url, data={"max_tokens": 1}).raise_for_status()
    lines = [line("a", CHAT, messages=[{"role": "user", "content": [audio()]}], max_tokens=1)]
    ended(listener, submit(listener, lines, CHAT))
    assert listener.heard == [(Modality.AUDIO, WAV)] * 11


def test_a_file_of_a_videos_kind_with_no_frames_is_a_sound(listener):
    listener.ask([file(voice := sound("webm", "libopus", 0.2))], max_tokens=1)
    assert listener.heard[-1] == (Modality.AUDIO, voice)


@pytest.mark.parametrize("data", [b"ID3 %PDF-", b"II*\0", CLIP], ids=["pdf", "tiff", "video"])
def test_a_sound_is_never_taken_for_anything_else(listener, data):
    listener.ask([audio(data)], max_tokens=1)
    assert listener.heard[-1] == (Modality.AUDIO, data)


def test_bare_samples_need_their_rate(listener):
    assert "Send a WAV" in refusal(listener, audio(kind="pcm16")).message
    with pytest.raises(openai.BadRequestError, match="needs a 'sample_rate'"):
        respond(listener, {"type": "input_audio", "audio_url": "AAAA", "format": {"type": "audio/pcm"}})


def test_a_model_lists_its_modalities_and_refuses_the_others(puppet, listener):
    assert (listed(puppet), listed(listener)) == (["text", "image", "video"], ["text", "audio"])
    for server, name, parts in [
        (puppet, "audio", [audio(), linked("audio", "file:///absent"), file(WAV)]),
        (listener, "video", [clip(), file(CLIP)]),
        (listener, "image", [image(noise(8, 8)), file(b"%PDF-")]),
    ]:
        for part in parts:
            error = refusal(server, text("Hi"), part)
            assert (error.code, error.param) == ("unsupported_modality", "messages[0].content[1]")
            assert f"takes no {name} input" in error.message


def test_without_pyav_the_refusal_names_the_extra(puppet, listener, monkeypatch):
    monkeypatch.setattr(modalities, "has_av", lambda: False)
    for server, lost, names in [
        (puppet, Modality.VIDEO, ["text", "image"]),
        (listener, Modality.AUDIO, ["text"]),
    ]:
        taken = modalities.Modalities(server.info)
        assert taken.names() == names
        with pytest.raises(RequestError, match=r"sightserve\[media\]"):
            taken.check(lost)


def test_errors_name_the_modality_and_the_part(puppet, listener):
    for server, part, code in [
        (puppet, linked("video", "ftp://example.test/a.mp4"), "invalid_video_url"),
        (puppet, linked("video", "data:video/mp4;base64,*"), "invalid_base64_video"),
        (puppet, clip(b"%PDF-"), "invalid_video_format"),
        (puppet, file(CLIP[:1000]), "invalid_video_format"),
        (listener, linked("audio", "file:///absent"), "invalid_audio_url"),
        (listener, {"type": "input_audio", "input_audio": {"data": "*"}}, "invalid_base64_audio"),
    ]:
        error = refusal(server, part)
        assert (error.code, error.param) == (code, "messages[0].content[0]")
        assert "image" not in error.message
