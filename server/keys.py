"""API keys, and the owners that they stand for."""

import hashlib
import hmac
from typing import NamedTuple

NOBODY = ""  # owns what is stored without a key


class Holder(NamedTuple):
    owner: str
    number: int  # the key's place in the settings, by which the log names it


def owner_of(key: str) -> str:
    """Part of the stored format. Slow, so that a copy of the store gives no weak key away cheaply."""
    return hashlib.pbkdf2_hmac("sha256", key.encode(), b"sightserve owner", 20_000).hex()


class Keys:
    def __init__(self, keys: tuple[str, ...]) -> None:
        self._holders = [
            (hashlib.sha256(key.encode()).digest(), Holder(owner_of(key), number))
            for number, key in enumerate(keys, 1)
        ]
        self.first_owner = self._holders[0][1].owner if keys else NOBODY

    def __bool__(self) -> bool:
        return bool(self._holders)

    def holder_of(self, key: bytes) -> Holder | None:
        """Takes as long whichever key it is, and however near it comes to one."""
        given = hashlib.sha256(key).digest()
        matches = [holder for digest, holder in self._holders if hmac.compare_digest(digest, given)]
        return matches[0] if matches else None
