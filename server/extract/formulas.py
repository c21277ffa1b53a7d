"""Text that a spreadsheet will not run."""

import re

# Where the list separator is a semicolon or a tab, a spreadsheet splits there and at line breaks, and takes
# no notice of our quotes. Apostrophes are looked past, so that every text can be told from an escaped one.
# LibreOffice drops a NUL.
_FORMULA_START = r"""(?:^(?='*[\t\r])|(?<![^;\t\r\n])(?=[ "'\0]*[-=+@\uff0b\uff0d\uff1d\uff20]))"""


def neutralised(text: str) -> str:
    return re.sub(_FORMULA_START, "'", text)


def restored(cell: str) -> str:
    return re.sub(_FORMULA_START + "'", "", cell)
