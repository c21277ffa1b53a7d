"""How every process of ours writes its log."""

import json
import logging
import os
import traceback
from datetime import UTC, datetime
from typing import IO, Any

FORMAT_VARIABLE = "SIGHTSERVE_LOG_FORMAT"


class _Text(logging.Formatter):
    def formatException(self, info: Any) -> str:
        """Without the exception's words, which may quote a prompt."""
        return f"{''.join(traceback.format_tb(info[2]))}{info[0].__name__}"

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={value}" for name, value in getattr(record, "fields", {}).items())
        return " ".join([self.formatTime(record, "%H:%M:%S"), record.message, *fields])


class _Json(_Text):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        trace = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}) | trace)


def configure_logging(log_format: str | None = None, stream: IO[str] | None = None) -> None:
    """A format that is named here also holds for child processes."""
    if log_format:
        os.environ[FORMAT_VARIABLE] = log_format
    if log_format == "json":
        os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    handler = logging.StreamHandler(stream)
    is_json = os.environ.get(FORMAT_VARIABLE) == "json"
    handler.setFormatter(_Json() if is_json else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(is_json)
    logging.getLogger("sightserve").setLevel(logging.INFO)
    for quoting_input in ("python_multipart", "PIL"):
        logging.getLogger(quoting_input).setLevel(logging.CRITICAL)
