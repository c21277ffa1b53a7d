"""Media parts to bytes."""

import base64
from urllib.parse import unquote

from sightserve.engines.errors import RequestError
from sightserve.engines.prompt import Media, Modality
from sightserve.server.generation.messages import MediaPart


def resolve(part: MediaPart, accepted: frozenset[Modality]) -> Media:
    modality, encoded = part.modality.resolved, part.source
    if modality not in accepted:
        raise RequestError(f"This model takes no {modality.lower()} input.", part.param)
    if part.modality != modality:
        header, _, encoded = part.source.strip().partition(",")
        if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
            message = "URLs are not fetched. Send the file inline, as 'data:image/jpeg;base64,...'."
            raise RequestError(message, part.param, "invalid_image_url")
    # Encoders wrap lines, escape symbols and leave out padding.
    digits = "".join(unquote(encoded).split()).rstrip("=")
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), altchars="-_", validate=True)
    except ValueError as error:
        raise RequestError("The data is not valid base64.", part.param, "invalid_base64_image") from error
    return Media(modality, data, part.detail)
