"""PDFs and TIFFs of many pages."""

import base64
import io
import json
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import openai
import pdfs
import psutil
import pytest
from pdfs import as_object, drawn, filled, lines, saved
from PIL import Image
from pypdf.constants import UserAccessPermissions
from pypdf.generic import BooleanObject
from serving import content, file, file_bytes, image, noise, text, wait_until

from sightserve.engines.prompt import Media

COLOURS = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
PDF = saved(drawn(filled(1, 0, 0), filled(0, 1, 0), filled(0, 0, 1)))


def tiff(pictures, **options):
    return file_bytes(pictures[0], "TIFF", save_all=True, append_images=pictures[1:], **options)


TIFF = tiff([Image.new("RGB", (30 + n, 20), colour) for n, colour in enumerate(COLOURS)])


def pages_in(request):
    return [Image.open(io.BytesIO(part.data)) for part in request.prompt.pieces() if isinstance(part, Media)]


def pages(puppet, *parts):
    puppet.says()
    puppet.ask(list(parts), max_tokens=1)
    return pages_in(puppet.requests[0])


def colours(pictures):
    return [picture.getpixel((5, 5)) for picture in pictures]


def refusal(puppet, *parts):
    with pytest.raises(openai.BadRequestError) as caught:
        puppet.ask(list(parts))
    return caught.value


def busy():
    """The drawing processes that are at work."""
    found = []
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "sightserve.engines.sandbox" in child.cmdline() and child.cpu_percent(0.3) > 10:
                found.append(child)
    return found


@pytest.mark.parametrize(
    "data", [PDF, TIFF, b"\xef\xbb\xbf\r\n" + PDF + bytes(3000)], ids=["pdf", "tiff", "untidy"]
)
def test_every_page_arrives_in_order_by_every_way(puppet, data):
    stored = puppet.client.files.create(file=("scan.jpg", data), purpose="user_data").id
    bare = base64.b64encode(data).decode()
    puppet.says()
    for part in [file(data, detail="low"), image(data, "low")]:
        puppet.ask([part])
    for source in [{"file_data": bare}, {"file_id": stored}]:
        puppet.ask([{"type": "file", "file": source | {"detail": "low"}}])
    for kind, source in [
        ("input_file", {"file_data": bare}),
        ("input_file", {"file_id": stored}),
        ("input_image", {"file_id": stored}),
    ]:
        part = {"type": kind, "detail": "low", **source}
        puppet.client.responses.create(model="puppet", input=[{"role": "user", "content": [part]}])
    puppet.http.post("/v1/chat/completions", files={"file": data}, data={"detail": "low"}).raise_for_status()
    assert [colours(pages_in(request)) for request in puppet.requests] == [COLOURS] * 8


def test_a_long_document_is_packed_without_loss(puppet):
    few, many = (pages(puppet, file(saved(drawn(*[lines("Hello")] * n)), detail="low")) for n in (1, 28))
    assert (few[0].format, many[-1].format) == ("BMP", "PNG") and few[0].tobytes() == many[-1].tobytes()


def test_pages_keep_their_place_among_other_parts(puppet):
    white = Image.new("RGB", (9, 9), "white")
    seen = pages(
        puppet,
        image(white, "low"),
        text("a"),
        file(PDF, detail="low"),
        text("b"),
        file(file_bytes(white), detail="low"),
    )
    assert colours(seen) == [(255, 255, 255), *COLOURS, (255, 255, 255)]
    between = puppet.prompts[0].split("|>a")[1].split("b<|")[0]
    assert between.count("_IMAGE") == 3


@pytest.mark.parametrize(
    ("paper", "detail", "size"),
    [
        (pdfs.A4, "auto", (1448, 2048)),
        (pdfs.A4, "original", (794, 1123)),
        (pdfs.A4, "low", (724, 1024)),
        ((14400, 7200), "original", (2048, 1024)),
        ((3, 3), "auto", (2048, 2048)),
    ],
)
def test_the_size_of_a_page(puppet, paper, detail, size):
    (page,) = pages(puppet, file(saved(drawn("", size=paper)), detail=detail))
    assert page.size == size and page.getextrema() == ((255, 255),) * 3


def test_a_turned_page_stands_as_in_a_viewer(puppet):
    writer = drawn("1 0 0 rg 0 0 50 50 re f")  # at the bottom left
    writer.pages[0].rotate(90)
    (page,) = pages(puppet, file(saved(writer), detail="low"))
    assert page.size == (1024, 724) and colours([page]) == [(255, 0, 0)]


def test_what_was_typed_into_a_form_shows(puppet):
    def ink(typed):
        writer = drawn("")
        field = {
            "Subtype": "/Widget",
            "FT": "/Tx",
            "T": "total",
            "V": typed,
            "Rect": [50, 700, 500, 780],
            "F": 4,
        }
        widget = writer._add_object(as_object(field | {"DA": "0 g /F 40 Tf"}))
        writer.pages[0].update(as_object({"Annots": [widget]}))
        writer.root_object.update(as_object({"AcroForm": {"Fields": [widget], "DR": pdfs.HELVETICA}}))
        (page,) = pages(puppet, file(saved(writer), detail="low"))
        return (np.asarray(page) < 100).sum()

    assert ink("") == 0 < ink("12.50")


def encrypted(password):
    writer = drawn(filled(1, 0, 0))
    writer.encrypt(password, "owner", permissions_flag=UserAccessPermissions(0))
    return saved(writer)


def test_a_pdf_that_is_locked_only_against_changes_opens(puppet):
    assert colours(pages(puppet, file(encrypted(""), detail="low"))) == COLOURS[:1]


def dynamic_form():
    writer = drawn(lines("Please wait"))
    writer.root_object.update(as_object({"AcroForm": {"Fields": [], "XFA": pdfs.stream(writer, "<xdp/>")}}))
    writer.root_object.update(as_object({"NeedsRendering": BooleanObject(True)}))
    return saved(writer)


def lacking_a_page():
    writer = drawn("", "", "")
    return saved(writer).replace(b"\n%d 0 obj" % writer.pages[1].indirect_reference.idnum, b"\n% 0 obj")


def cut_while_growing():
    first, second = (noise(60, 60 + n) for n in range(2))
    first.save(file := io.BytesIO(), "PDF")
    second.save(file, "PDF", append=True)
    return file.getvalue()[:-400]


def with_ruined_scan():
    data = file_bytes(noise(60, 60), "PDF")
    start, end = data.index(b"\xff\xd8"), data.rindex(b"\xff\xd9")
    return data[:start] + bytes(end - start) + data[end:]


BAD = {
    "cut after appending": (cut_while_growing(), "invalid_document", "cut short"),
    "ruined scan": (with_ruined_scan(), "invalid_document", "damaged"),
    "locked": (encrypted("secret"), "document_locked", "locked"),
    "cut PDF": (PDF[: len(PDF) // 2], "invalid_document", "PDF is damaged"),
    "no pages": (saved(drawn()), "invalid_document", "PDF is damaged"),
    "lost page": (lacking_a_page(), "invalid_document", "PDF is damaged"),
    "XFA": (dynamic_form(), "invalid_document", "XFA"),
    "long": (
        saved(drawn(*[""] * 40)),
        "too_many_pages",
        "its 40 take 2560 tokens, and the context of 2000 has room for 31",
    ),
    "very long": (saved(drawn(*[""] * 1001)), "too_many_pages", "more than 1,000 pages"),
    "long TIFF": (tiff([noise(4, 4)] * 40), "too_many_pages", "TIFF has too many pages"),
    "raw photo": (file_bytes(noise(4, 4), "TIFF", tiffinfo={254: 1}), "invalid_image_format", "thumbnail"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_document_is_a_400_that_says_why(puppet, name):
    data, code, clue = BAD[name]
    error = refusal(puppet, text("Hi"), file(data, detail="low"))
    assert (error.code, error.param) == (code, "messages[0].content[1]") and clue in error.message


def test_an_archive_of_pdfs_is_not_taken_for_one(puppet):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as writer:
        writer.writestr("a.pdf", PDF)
    assert refusal(puppet, file(archive.getvalue())).code == "invalid_image_format"


def test_the_pages_of_all_documents_count_together(puppet):
    part = file(saved(drawn(*[""] * 20)), detail="low")
    error = refusal(puppet, part, part)
    assert error.param == "messages[0].content[1]" and "room for 11" in error.message


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_wherever_a_tiff_is_cut_no_page_is_lost_in_silence(puppet, compression):
    pictures = [noise(6, 4 + n) for n in range(3)]
    data = tiff(pictures, compression=compression)
    for length in range(8, len(data), 7):
        try:
            seen = pages(puppet, image(data[:length], "low"))
        except openai.BadRequestError as error:
            assert error.code == "invalid_document"
        else:
            assert [page.tobytes() for page in seen] == [picture.tobytes() for picture in pictures]


def test_a_tiffs_thumbnail_is_no_page(puppet):
    thumbnail = noise(3, 2)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert [
        page.size for page in pages(puppet, image(tiff([noise(9, 6), thumbnail, noise(6, 9)]), "low"))
    ] == [(9, 6), (6, 9)]


def test_a_hang_or_a_crash_fails_its_own_request_alone(puppet):
    endless = file(saved(pdfs.endless()))

    with ThreadPoolExecutor() as pool:
        crashing = pool.submit(refusal, puppet, endless)
        for sent in (
            signal.SIGKILL,
            signal.SIGSEGV,
        ):  # the first is not the file's fault, so it is tried again
            (process,) = wait_until(busy)
            process.send_signal(sent)
            wait_until(lambda process=process: not process.is_running())
        assert "damaged" in crashing.result().message
        hanging = pool.submit(refusal, puppet, endless)
        wait_until(busy)
        assert colours(pages(puppet, file(PDF + b"new", detail="low"))) == COLOURS and not hanging.done()
        assert "more than 10 seconds" in hanging.result().message
    with pytest.raises(openai.APITimeoutError):
        puppet.ask([endless], timeout=1)
    wait_until(lambda: not busy(), seconds=7)  # sooner than its time would run out


def test_previews(puppet):
    shown = puppet.http.post("/playground/preview", content=saved(drawn(*[""] * 9))).json()
    assert shown["pages"] == 9 and len(shown["previews"]) == 8
    (url,) = puppet.http.post("/playground/preview", content=file_bytes(noise(2000, 100))).json()["previews"]
    assert Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size == (1024, 51)
    assert (
        puppet.http.post("/playground/preview", content=BAD["locked"][0]).json()["error"]["code"]
        == "document_locked"
    )


def test_the_model_reads_a_later_page(server):
    data = saved(drawn(lines("Harbour Books", "Invoice"), lines("Total 84.20")))
    schema = {"type": "object", "properties": {"total": {"type": "number"}}, "required": ["total"]}
    parts = [file(data, detail="original"), text("What is the total?")]
    assert json.loads(content(server.ask(parts, {"guided_json": schema}, max_tokens=30)))["total"] == 84.2
