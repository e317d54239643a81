"""The service's log: a JSON object a line, or plain text on a terminal."""

import contextvars
import json
import logging
import re
import sys
import time
from typing import Any

from milepost_server.settings import Settings

request_id: contextvars.ContextVar[str | None] = contextvars.ContextVar("request_id", default=None)

_HIDDEN = "[hidden]"
# Nothing here logs a secret on purpose. But a library's error may quote one, and a caller misplace one.
_SECRETS = re.compile(
    r"mp_[\w-]{43}"
    r"|(?<=://)[^\s/:@]*:[^\s/]*(?=@)"
    r"|(?:(?<=[Ss]ignature=)|(?<=Security-Token=)|(?<=password=)|(?<=ticket=))[^\s&'\"]+",
    re.ASCII,
)


def configure(settings: Settings, admin_token: str) -> None:
    as_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(Lines(as_text, admin_token))
    # Libraries stay at warnings: below that, boto3 logs signed requests.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("milepost_server").setLevel(settings.log_level.upper())
    logging.captureWarnings(True)


class Lines(logging.Formatter):
    """A record may bring more for JSON to hold, as `extra={"fields": {...}}`."""

    def __init__(self, as_text: bool, admin_token: str) -> None:
        super().__init__()
        self._as_text, self._admin_token = as_text, admin_token

    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, Any] = {"message": self._hide(record.getMessage().strip())}
        if (current := request_id.get()) is not None:
            line["request_id"] = self._hide(current)
        if record.exc_info:
            line["traceback"] = self._hide(self.formatException(record.exc_info))
        if self._as_text:
            return _text(record, line)
        moment = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        first = {"time": f"{moment}.{int(record.msecs):03}Z", "level": record.levelname.lower()}
        return json.dumps(first | line | getattr(record, "fields", {}) | {"pid": record.process})

    def _hide(self, text: str) -> str:
        return _SECRETS.sub(_HIDDEN, text.replace(self._admin_token, _HIDDEN))


def _text(record: logging.LogRecord, line: dict[str, str]) -> str:
    text = f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {record.levelname} {line['message']}"
    if "request_id" in line:
        text += f" [{line['request_id']}]"
    return f"{text}\n{line['traceback']}" if "traceback" in line else text
