"""Sets up the log of a server's process, as text or as JSON. Any thread may then write to it."""

import json
import logging
import os
import sys
import threading
from datetime import UTC, datetime
from types import TracebackType
from typing import Any

from engine import Settings

log = logging.getLogger("foveal")


class _Formatter(logging.Formatter):
    """Writes a record as a line of text, or as one JSON object on one line.

    The object also has the entries of `extra={"fields": ...}`, if a record was logged with that.
    """

    def __init__(self) -> None:
        super().__init__()
        self.as_json = False
        self.replica: int | None = None

    def format(self, record: logging.LogRecord) -> str:
        if self.as_json:
            return json.dumps(self._as_object(record), separators=(",", ":"))
        replica = "" if self.replica is None else f"[replica {self.replica}] "
        return f"{self.formatTime(record)} {record.levelname} {replica}{super().format(record)}"

    def _as_object(self, record: logging.LogRecord) -> dict[str, object]:
        logged_at = datetime.fromtimestamp(record.created, UTC)
        line: dict[str, object] = {
            "time": logged_at.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
        }
        if self.replica is not None:
            line["replica"] = self.replica
        line["message"] = record.getMessage()
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return line | getattr(record, "fields", {})


_formatter = _Formatter()


def log_to_stderr(settings: Settings | None = None, replica: int | None = None) -> None:
    """Apply `log_level`, and log to stderr unless the program has set up logging itself.

    From now on each line shows `replica`, if it is given. A later call keeps that number.
    """
    if settings and settings.log_level:
        log.setLevel(settings.log_level.upper())
    if replica is not None:
        _formatter.replica = replica
    use_log_format(settings.log_format if settings else None)


def use_log_format(log_format: object) -> None:
    """Log to stderr in this format, or in that of `FOVEAL_LOG_FORMAT` if it is None.

    Call this before the settings are resolved, which may already log a warning.
    """
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_formatter)
        log.addHandler(handler)
        log.setLevel(log.level or logging.INFO)
    is_ours = any(handler.formatter is _formatter for handler in log.handlers)
    wants_json = (log_format or os.environ.get("FOVEAL_LOG_FORMAT")) == "json"
    if is_ours and wants_json and not _formatter.as_json:
        _formatter.as_json = True
        _format_other_loggers()
        _log_other_output()


def report_exit(message: str) -> None:
    """Say why the command ends: as a line of the log if that is JSON, and otherwise plainly."""
    if _formatter.as_json:
        log.critical("%s", message)
    else:
        print(f"foveal: {message}", file=sys.stderr)


def _format_other_loggers() -> None:
    """Give our format to the handlers with which libraries write to stderr.

    torch and `transformers` add theirs when they are imported, which is later. So the handlers are
    looked for whenever a record is made.
    """
    make_record = logging.getLogRecordFactory()

    def make_record_and_set_formats(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for handler in logger.handlers:
                if getattr(handler, "stream", None) is sys.stderr:
                    handler.setFormatter(_formatter)
            logger = logger.parent
        return record

    logging.setLogRecordFactory(make_record_and_set_formats)
    if logging.lastResort is not None:  # It writes for the loggers that have no handler.
        logging.lastResort.setFormatter(_formatter)


def _log_other_output() -> None:
    """Turn warnings and uncaught exceptions into records, and turn off the hub's progress bars."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    def log_uncaught(
        kind: type[BaseException], error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        log.critical("Uncaught %s", kind.__name__, exc_info=error)

    sys.excepthook = log_uncaught
    threading.excepthook = lambda hook: log_uncaught(hook.exc_type, hook.exc_value, None)
    logging.captureWarnings(True)
    logging.getLogger("py.warnings").addHandler(logging.StreamHandler())
    disable_progress_bars()
