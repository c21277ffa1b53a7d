"""What can go wrong, and how the user hears of it."""

import sys

from tqdm import tqdm


class RunError(Exception):
    """No further document can be done."""


class DocumentError(Exception):
    """One document gets an error in place of its values."""


def tell(message: str) -> None:
    """Names of files and a server's words may hold what a terminal would obey."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in message)
    tqdm.write(shown, sys.stderr)
