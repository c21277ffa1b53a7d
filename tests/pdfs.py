"""PDFs for the tests, written by pypdf."""

import io

from pypdf import PdfWriter
from pypdf.generic import (
    ArrayObject,
    DictionaryObject,
    NameObject,
    NumberObject,
    PdfObject,
    StreamObject,
    TextStringObject,
)

A4 = (595, 842)
HELVETICA = {"Font": {"F": {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"}}}


def as_object(value):
    match value:
        case PdfObject():
            return value
        case dict():
            return DictionaryObject({NameObject(f"/{key}"): as_object(item) for key, item in value.items()})
        case list():
            return ArrayObject(map(as_object, value))
        case str():
            return NameObject(value) if value.startswith("/") else TextStringObject(value)
    return NumberObject(value)


def stream(writer, commands, **entries):
    made = StreamObject()
    made.set_data(commands.encode())
    made.update(as_object(entries))
    return writer._add_object(made)


def drawn(*pages, size=A4):
    """Each page is given as its drawing commands."""
    writer = PdfWriter()
    for commands in pages:
        page = writer.add_blank_page(*size)
        page.update(as_object({"Contents": stream(writer, commands), "Resources": HELVETICA}))
    return writer


def lines(*texts):
    return "BT /F 30 Tf 60 760 Td 50 TL " + " ".join(f"({text}) '" for text in texts) + " ET"


def filled(red, green, blue):
    return f"{red} {green} {blue} rg 0 0 9999 9999 re f"


def endless():
    """Each of many drawings draws the one before it ten times."""
    writer, commands, resources = drawn(""), filled(0, 0, 0), {}
    for _ in range(5):
        form = stream(writer, commands, Subtype="/Form", BBox=[0, 0, *A4], Resources=resources)
        commands, resources = "/X Do " * 10, {"XObject": {"X": form}}
    writer.pages[0].update(as_object({"Contents": stream(writer, commands), "Resources": resources}))
    return writer


def saved(writer):
    writer.write(file := io.BytesIO())
    return file.getvalue()
