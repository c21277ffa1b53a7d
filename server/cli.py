"""The `sightserve` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from sightserve.engines.errors import StartupError
from sightserve.engines.logs import configure_logging
from sightserve.server.settings import (
    ENVIRONMENT_PREFIX,
    ExtractSettings,
    Settings,
    fields_of,
    gather_settings,
    presets,
)

PLACEHOLDERS = {
    "allow_host": "HOST",
    "allow_url_folder": "DIR",
    "allow_url_host": "HOST",
    "api_key": "KEY",
    "output": "FILE",
    "ray_address": "ADDRESS",
    "replicas": "N",
    "schema": "SCHEMA.json",
}


def main() -> None:
    arguments = vars(_parser().parse_args())
    run = {"serve": _serve, "export": _export, "extract": _extract, "rekey": _rekey}[arguments.pop("command")]
    configure_logging("text")
    try:
        run(arguments)
    except StartupError as error:
        sys.exit(f"sightserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


# Each command imports its own parts, so that none waits for another's libraries.
def _serve(arguments: dict[str, Any]) -> None:
    from sightserve.server.serving import serve

    settings = gather_settings(arguments)
    configure_logging(settings.log_format)
    serve(settings)


def _export(arguments: dict[str, Any]) -> None:
    from sightserve.engines.cores import limit_threads
    from sightserve.engines.model_files import locate
    from sightserve.engines.preparation.choosing import export

    out_dir = arguments.pop("out_dir")
    settings = gather_settings(arguments)
    limit_threads(settings.threads)
    export(locate(settings.model, settings.data_dir), out_dir, settings.engine_options())
    print(f"Serve it with: sightserve serve {out_dir}")


def _extract(arguments: dict[str, Any]) -> None:
    from sightserve.server.extract.command import extract

    sys.exit(extract(arguments.pop("files"), arguments))


def _rekey(arguments: dict[str, Any]) -> None:
    from sightserve.server.storage.rekeying import rekey

    settings = gather_settings(arguments)
    if len(settings.api_key) != 2 or arguments["api_key"] is None:
        raise StartupError("Give --api-key twice: first the old key, then the new one.")
    print(rekey(settings.data_dir, *settings.api_key))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "sightserve", description="Serve vision-language models through OpenAI's API."
    )
    parser.add_argument("--version", action="version", version=version("sightserve"))
    commands = parser.add_subparsers(dest="command", required=True)
    model_help = f"a preset ({', '.join(sorted(presets()))}), a Hugging Face id or a folder"
    epilog = f"Each option is also a {ENVIRONMENT_PREFIX}* variable and a key of the config file."

    serving = commands.add_parser("serve", help="start the server", epilog=epilog)
    serving.add_argument(
        "model", metavar="MODEL", nargs="?", help=f"{model_help} (default: {Settings().model})"
    )
    _add_options(serving, Settings, fields_of(Settings).keys() - {"model"})

    exporting = commands.add_parser("export", help="write a model as an ONNX pipeline", epilog=epilog)
    exporting.add_argument("model", metavar="MODEL", help=model_help)
    exporting.add_argument("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    exporting.add_argument(
        "--device", choices=("cpu", "cuda"), help="what it will be served on (default: cpu); needs no GPU"
    )
    _add_options(exporting, Settings, {"precision"})

    statuses = "Exit status: 0 all good, 1 some documents failed, 2 could not run, 130 interrupted."
    extracting = commands.add_parser(
        "extract", help="turn pictures and PDFs into a table", epilog=f"{epilog} {statuses}"
    )
    extracting.add_argument("files", metavar="FILES", nargs="+", help="pictures, PDFs and folders of them")
    _add_options(extracting, ExtractSettings, fields_of(ExtractSettings).keys() - {"host", "port"})

    about = "hand what one key has stored to another: --api-key OLD --api-key NEW"
    _add_options(
        commands.add_parser("rekey", help=about, description=about), Settings, {"api_key", "data_dir"}
    )
    return parser


def _add_options(parser: argparse.ArgumentParser, kind: type[BaseModel], names: set[str]) -> None:
    for name, field in fields_of(kind).items():
        if name not in names:
            continue
        option, origin = f"--{name.replace('_', '-')}", get_origin(field.annotation)
        if field.annotation is bool:
            parser.add_argument(option, action="store_true", help=field.description)
            continue
        default = "" if field.default in (None, "auto", ()) else f" (default: {field.default})"
        parser.add_argument(
            option,
            action="append" if origin is tuple else "store",
            choices=get_args(field.annotation) if origin is Literal else None,
            metavar=PLACEHOLDERS.get(name),
            help=f"{field.description}{default}",
        )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
