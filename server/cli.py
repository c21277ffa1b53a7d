"""The `sightserve` command."""

import argparse
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Literal, get_args, get_origin

from sightserve.engines.errors import StartupError
from sightserve.engines.model_files import locate
from sightserve.engines.pipes import configure_logging
from sightserve.engines.preparation.choosing import export
from sightserve.server.serving import serve
from sightserve.server.settings import ENVIRONMENT_PREFIX, Settings, gather_settings, presets


def main() -> None:
    arguments = vars(_parser().parse_args())
    command, out_dir = arguments.pop("command"), arguments.pop("out_dir", None)
    configure_logging()
    try:
        settings = gather_settings(arguments)
        if command == "serve":
            serve(settings)
        else:
            export(locate(settings.model, settings.data_dir), out_dir, settings.engine_options())
            print(f"Serve it with: sightserve serve {out_dir}")
    except StartupError as error:
        sys.exit(f"sightserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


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
    _add_options(serving, [name for name in Settings.model_fields if name != "model"])

    exporting = commands.add_parser("export", help="write a model as an ONNX pipeline", epilog=epilog)
    exporting.add_argument("model", metavar="MODEL", help=model_help)
    exporting.add_argument("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    _add_options(exporting, ["precision"])
    return parser


def _add_options(parser: argparse.ArgumentParser, names: list[str]) -> None:
    for name in names:
        field = Settings.model_fields[name]
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else None
        default = "" if field.default in (None, "auto") else f" (default: {field.default})"
        parser.add_argument(
            f"--{name.replace('_', '-')}", choices=choices, help=f"{field.description}{default}"
        )
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
