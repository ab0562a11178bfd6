"""How a process names itself, in the log and in `ps`, and how its log is written."""

import json
import logging
import re
from datetime import UTC, datetime

import setproctitle

PLAIN = re.compile(r"[\w./:{}@-]+", re.ASCII)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        fields = getattr(record, "fields", {}).items()
        pairs = (f"{k}={v if PLAIN.fullmatch(str(v)) else json.dumps(v)}" for k, v in fields)
        return " ".join([super().formatMessage(record), *pairs])


class _Json(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
            "level": record.levelname.lower(),
            "process": self._process,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line | getattr(record, "fields", {}))


def configure(name: str, level: str, format: str) -> None:
    """Libraries log only their warnings: the level is for this package."""
    handler = logging.StreamHandler()
    text = _Text(f"%(asctime)s %(levelname)s {name}: %(message)s")
    handler.setFormatter(_Json(name) if format == "json" else text)
    logging.basicConfig(
        handlers=[handler], level=logging.ERROR if level == "error" else logging.WARNING
    )
    logging.getLogger("pipeline").setLevel(level.upper())


def title_of(role: str) -> str:
    return f"neuron-pipeline: {role}"


def set_title(role: str) -> None:
    setproctitle.setproctitle(title_of(role))
    # `top` shows only 15 characters of this second name.
    setproctitle.setthreadtitle(f"np-{role}")
