"""How every request body is read, and every reply written."""

import json
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

JsonObject = dict[str, Any]
Item = TypeVar("Item")
Many = Annotated[list[Item], Field(fail_fast=True)]  # or each wrong item would cost an error object
MEDIA_KEYS = (
    "attachments audio_url audios file files image image_url images input_audio video video_url videos"
).split()


class Wire(BaseModel):
    # Any limit on length makes pydantic encode each string, and so reject halves of surrogate pairs.
    model_config = ConfigDict(allow_inf_nan=False, str_min_length=0)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, data: Any) -> Any:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Exact(Wire):
    """For objects in which an unknown key may be a schema in the wrong place, which must not be lost."""

    model_config = ConfigDict(extra="forbid")


class WithoutMedia(Wire):
    """Unknown keys are ignored, but not those under which other APIs carry media."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_media(cls, data: Any) -> Any:
        for key in MEDIA_KEYS:
            if isinstance(data, dict) and data.get(key):
                raise ValueError(f"'{key}' is not read here. Send each file as a part of a message's content")
        return data


def refused(reason: str) -> BeforeValidator:
    """For a field that is declared only so that it cannot be passed over."""

    def refuse(value: Any) -> None:
        if value:
            raise ValueError(reason)

    return BeforeValidator(refuse)


def string_as(wrap: Callable[[str], Any], accepted: Any) -> BeforeValidator:
    """Lets a bare string stand for a longer form, without the two errors that a union would report.

    `accepted` is the type that the API's description shows.
    """
    return BeforeValidator(lambda value: wrap(value) if isinstance(value, str) else value, accepted)


def as_json(content: object) -> str:
    """In ASCII, since an echoed schema may hold what UTF-8 cannot, and some clients split lines at U+2028."""
    return json.dumps(content, separators=(",", ":"))
