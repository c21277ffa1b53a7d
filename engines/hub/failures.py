"""Why a download failed, and what to do about it."""

import errno
import os
from collections.abc import Collection

from huggingface_hub import constants, get_token
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

from sightserve.engines.errors import StartupError
from sightserve.engines.hub.address import Address

# Looked for as words, since the library's native downloader passes on no numbers.
_DISK_PROBLEMS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def no_model_among(names: Collection[str], address: Address) -> StartupError:
    subfolders = sorted({name[: name.rfind("/") + 1] for name in names})
    places = [Address(address.repository, subfolder) for subfolder in subfolders]
    others = [str(place) for place in places if place.needs(names)]
    is_there = any(subfolder.startswith(address.subfolder) for subfolder in subfolders)
    problem = (
        f"{address} holds neither safetensors weights nor an ONNX model with a genai_config.json"
        if is_there or not address.subfolder
        else f"{address.repository} has no folder {address.subfolder.removesuffix('/')}"
    )
    return StartupError(f"{problem}: try {' or '.join(others[:4]) or 'another model'}.")


def explain(error: Exception, address: Address) -> str:
    if isinstance(error, StartupError):
        return str(error)
    name, hub = address.repository, constants.ENDPOINT
    answer = next((e for e in (error, error.__cause__) if isinstance(e, HfHubHTTPError)), None)
    status = answer and answer.response.status_code
    if isinstance(answer, GatedRepoError):
        if get_token():
            return f"{name} is gated, and your token has no access to it: ask for that at {hub}/{name}."
        return f"{name} is gated: ask for access at {hub}/{name}, then set HF_TOKEN to a token of yours."
    if status == 404 or (status == 401 and not get_token()):  # the hub does not tell strangers which
        return (
            f"'{address}' is neither a folder here nor a model on Hugging Face: "
            "check the spelling, or if it is private set HF_TOKEN to a token that can read it."
        )
    if status in (401, 403):
        return f"{hub} refused access to {name}: check the name, and that HF_TOKEN is a valid token."
    if status:
        return f"{hub} cannot give {name} just now (status {status}): try again later."
    if problem := next((words for code in _DISK_PROBLEMS if (words := os.strerror(code)) in str(error)), ""):
        return (
            f"Cannot download {name} to {constants.HF_HUB_CACHE} ({problem.lower()}): "
            "put that right, or set HF_HOME to another folder."
        )
    if constants.HF_HUB_OFFLINE:
        return f"Cannot download {name} while HF_HUB_OFFLINE is set: unset it, or name a local folder."
    return f"Cannot download {name}, since the connection to {hub} failed: check the network and try again."
