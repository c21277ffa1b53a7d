"""The kinds of media that a served model takes."""

from sightserve.engines.contract import ModelInfo
from sightserve.engines.errors import RequestError
from sightserve.engines.extras import has_av
from sightserve.engines.prompt import Modality


class Modalities:
    def __init__(self, info: ModelInfo) -> None:
        as_frames = {Modality.VIDEO} if Modality.IMAGE in info.modalities else set()
        self._with_av = info.modalities | as_frames
        self._taken = self._with_av if has_av() else self._with_av & {Modality.IMAGE}

    def names(self) -> list[str]:
        return ["text", *sorted(modality.lower() for modality in self._taken)]

    def check(self, modality: Modality, param: str | None = None) -> None:
        if modality in self._taken:
            return
        message = f"This model takes no {modality.lower()} input. It takes {', '.join(self.names())}."
        if modality in self._with_av:
            message = f"This server needs PyAV for {modality.lower()} input. Install sightserve[media] there."
        raise RequestError(message, param, "unsupported_modality")
