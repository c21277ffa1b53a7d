"""A Hugging Face id to a folder that holds all of one commit."""

import functools
import logging
import warnings
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download
from tqdm import tqdm

from sightserve.engines.errors import StartupError
from sightserve.engines.hub import cache, failures
from sightserve.engines.hub.address import Address
from sightserve.engines.model_files import is_onnx_folder

log = logging.getLogger(__name__)


class _NoBar(tqdm):  # type: ignore[type-arg]
    __init__: Any = functools.partialmethod(tqdm.__init__, disable=True)


def fetch(model: str, downloads: Path) -> Path:
    address = Address.of(model)
    log.info("Fetching %s", address)
    snapshot: Path | None
    try:
        snapshot = _download(address)
    except Exception as error:  # the errors of the library and its two downloaders share no base class
        snapshot, problem = cache.last_whole_snapshot(address), failures.explain(error, address)
        from_earlier_release = downloads / str(address)  # which kept ONNX models out of the cache
        if not (snapshot or is_onnx_folder(from_earlier_release)):
            raise StartupError(problem) from error
        log.warning("Using the copy downloaded earlier.%s", "" if constants.HF_HUB_OFFLINE else f" {problem}")
        if not snapshot:
            return from_earlier_release
    folder = snapshot / address.subfolder
    return cache.without_links(address, snapshot, downloads) if is_onnx_folder(folder) else folder


def _download(address: Address) -> Path:
    # The library's own first call would wait for ever on a hub that does not answer.
    listing = model_info(address.repository, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    names = [file.rfilename for file in listing.siblings or []]
    if not (needed := address.needs(names)):
        raise failures.no_model_among(names, address)
    cache.remove_abandoned_downloads(address)
    # This only notes the commit and its list of files. Its threads would download on through a Ctrl-C.
    snapshot = Path(snapshot_download(address.repository, allow_patterns=[], tqdm_class=_NoBar))
    with warnings.catch_warnings(action="ignore"):  # of a full disk, ahead of the error
        for name in needed:
            hf_hub_download(address.repository, name, revision=snapshot.name)
    return snapshot
