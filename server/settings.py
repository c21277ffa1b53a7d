"""Settings, gathered from the command line, the environment, a config file and a preset."""

import os
import re
import tomllib
from importlib import resources
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)
from pydantic.fields import FieldInfo

from sightserve.engines.errors import StartupError
from sightserve.engines.options import EngineOptions, local_folder
from sightserve.engines.prompt import Detail

ENVIRONMENT_PREFIX = "SIGHTSERVE_"

# Path's own method raises for a name such as ~draft.csv.
HomePath = Annotated[Path, AfterValidator(lambda path: Path(os.path.expanduser(path)))]  # noqa: PTH111
Kind = TypeVar("Kind", bound=BaseModel)


def _several(separators: str) -> BeforeValidator:
    """A variable can give a list only as one string."""

    def split(value: Any) -> Any:
        values = [value] if isinstance(value, str) else value
        if not (isinstance(values, list | tuple) and all(isinstance(text, str | Path) for text in values)):
            return value
        pieces = [piece.strip() for text in values for piece in re.split(f"[{separators}]", str(text))]
        return list(filter(None, pieces))

    return BeforeValidator(split)


Hosts = Annotated[tuple[str, ...], _several(r",\s")]


class Access(BaseModel):
    """What the server and its client agree on."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    host: str = Field("127.0.0.1", description="the address to listen on")
    port: int = Field(8000, ge=0, le=65535, description="the port to listen on")
    # By lines, since a key may hold any other character.
    api_key: Annotated[tuple[str, ...], _several(r"\n")] = Field(
        (), description="the key that requests must carry; repeat it for several", repr=False
    )


class Settings(Access, EngineOptions):
    storage_mb: NonNegativeInt = Field(10_240, description="bound on uploaded files and batch results")
    no_auth: bool = Field(False, description="listen beyond loopback without a key")
    allow_host: Hosts = Field((), description="a further name by which callers without a key reach loopback")
    no_urls: bool = Field(False, description="fetch no picture by its URL")
    allow_url_host: Hosts = Field((), description="a private HOST or HOST:PORT that URLs may name")
    allow_url_folder: Annotated[tuple[HomePath, ...], _several(r"\n")] = Field(
        (), description="a folder that file: URLs may read"
    )
    max_body_mb: PositiveInt = Field(128, description="bound on a request's body, apart from an upload's")
    max_queue: NonNegativeInt = Field(512, description="most answers waiting, beyond --max-sequences")
    queue_mb: PositiveInt = Field(1024, description="bound on the bodies and media of open requests")
    drain_seconds: NonNegativeInt = Field(30, description="how long open requests may go on after SIGTERM")
    log_format: Literal["text", "json"] = Field("text", description="how each line of the log is written")
    replicas: PositiveInt | None = Field(None, description="run this many engines on Ray Serve")
    ray_address: str | None = Field(
        None, description="HOST:PORT or auto: a Ray cluster for the replicas, in place of a local one"
    )

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields)))

    def model_names(self) -> list[str]:
        """What requests may call the model: its id, the presets that stand for it, and its last part."""
        presets_of_it = [name for name, preset in presets().items() if preset["model"] == self.model]
        return [self.model, *presets_of_it, Path(self.model).absolute().name]

    def model_identity(self) -> str:
        """The same however a folder's path was spelled."""
        return str(local_folder(self.model) or self.model)


class ExtractSettings(Access):
    schema_file: HomePath | None = Field(None, alias="schema", description="a JSON schema for each answer")
    url: str | None = Field(None, description="the server (default: http://127.0.0.1:8000)")
    output: HomePath | None = Field(
        None, description="a .csv or .jsonl file to write or go on with; by default JSONL is printed"
    )
    prompt: str = Field(
        "Extract the information in this document as JSON.", description="what to ask of each document"
    )
    detail: Detail = Field("auto", description="how closely to look; original and low are faster")
    max_tokens: PositiveInt | None = Field(
        None, description="most tokens in an answer; by default what the context allows"
    )
    concurrency: int = Field(4, ge=1, le=256, description="documents sent at once")
    wait: NonNegativeInt = Field(900, description="seconds to wait for a server that is busy or has gone")

    def server_url(self) -> str:
        """By default, where `serve` listens under the same settings."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return self.url or url_of(host, self.port)


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def fields_of(kind: type[BaseModel]) -> dict[str, FieldInfo]:
    """By the names that users know."""
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def presets() -> dict[str, dict[str, Any]]:
    files = [file for file in resources.files("sightserve.configs").iterdir() if file.name.endswith(".toml")]
    return {file.name.removesuffix(".toml"): tomllib.loads(file.read_text("utf-8")) for file in files}


def gather_settings(arguments: dict[str, Any]) -> Settings:
    """A preset gives what no other source does."""
    chosen = _chosen(Settings, arguments)
    preset = presets().get(str(chosen.get("model", Settings().model)))
    return _validated(Settings, preset | chosen | {"model": preset["model"]} if preset else chosen)


def gather_extract_settings(arguments: dict[str, Any]) -> ExtractSettings:
    return _validated(ExtractSettings, _chosen(ExtractSettings, arguments))


def _chosen(kind: type[BaseModel], arguments: dict[str, Any]) -> dict[str, Any]:
    """Earlier sources win: arguments, the environment, the config file, which all commands may share."""
    names = fields_of(kind).keys()
    environment = {name: os.environ.get(ENVIRONMENT_PREFIX + name.upper()) for name in [*names, "config"]}
    if (environment.get("port") or "").startswith("tcp://"):  # Kubernetes, for a Service named sightserve
        del environment["port"]
    chosen = {name: value for source in (environment, arguments) for name, value in source.items() if value}
    if config := chosen.pop("config", None):
        chosen = _read_config(Path(config)) | chosen
    for_others = (fields_of(Settings) | fields_of(ExtractSettings)).keys() - names
    return {name: value for name, value in chosen.items() if name not in for_others}


def _validated(kind: type[Kind], chosen: dict[str, Any]) -> Kind:
    try:
        return kind.model_validate(chosen)
    except ValidationError as error:
        problem = error.errors()[0]
        name, is_unknown = problem["loc"][0], problem["type"] == "extra_forbidden"
        reason = "there is no such setting" if is_unknown else problem["msg"]
        may_be_secret = is_unknown or name == "api_key"
        value = "" if may_be_secret else f" = {problem['input']!r}"
        raise StartupError(f"Bad setting {name}{value}: {reason}.") from error


def _read_config(path: Path) -> dict[str, Any]:
    try:
        return {
            key.replace("-", "_"): value for key, value in tomllib.loads(path.read_text("utf-8-sig")).items()
        }
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path} as a TOML file in UTF-8: {error}.") from error
