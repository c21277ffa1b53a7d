"""What a file is, by its first bytes."""

import re
from typing import Literal

from PIL import TiffImagePlugin

Kind = Literal["PDF", "TIFF", "video", "sound", "picture"]

_STARTS: dict[Kind, bytes] = {
    "TIFF": b"|".join(map(re.escape, TiffImagePlugin.PREFIXES)),
    # HEIC and AVIF pictures start as an MP4 does, with brands of their own.
    "video": rb"....ftyp(is[om]|mp4|avc1|qt|M4V|f4v|3g|dash|mmp4|MSNV|XAVC)"
    rb"|\0...(moov|mdat|wide)"  # QuickTime from before it had brands
    rb"|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01|\x30\x26\xb2\x75|\0\0\x01\xba"  # Matroska, AVI, FLV, WMV, MPEG
    rb"|OggS.{0,300}\x80theora"
    # TS has only a G in each packet, as a flat picture can. Camcorders put four bytes before it.
    rb"|(?!GIF|BM)((G.{187}){4}|(....G.{187}){4})",
    "sound": rb"(RIFF|RF64)....WAVE|ID3|\xff[\xe2-\xfd]|fLaC|OggS"
    rb"|....ftypM4[AB]|FORM....AIF|caff|#!AMR|\.snd",
    # Viewers allow a kilobyte before the header. Pictures and archives that merely hold one have zeros there.
    "PDF": rb"[^\0]{0,1024}%PDF-",
}


def kind_of(data: bytes) -> Kind:
    return next((kind for kind, start in _STARTS.items() if re.match(start, data, re.DOTALL)), "picture")
