"""The log of `strata serve`: each line begins with the time, and goes to standard error and to the file of --log."""

import contextlib
import logging
import logging.handlers
import os
import sys
from pathlib import Path

from strata.errors import StrataError

log = logging.getLogger(__name__)


class _Stamped(logging.Formatter):
    """Puts the local time before each line of a message."""

    def format(self, record: logging.LogRecord) -> str:
        stamp = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')}.{int(record.msecs):03}"
        return "\n".join(f"{stamp} {line}" for line in super().format(record).split("\n"))


class _LogFile(logging.handlers.WatchedFileHandler):
    """Appends to a file, which may be rotated meanwhile. A line that cannot be written is lost, and fails nothing."""

    _has_failed = False

    def emit(self, record: logging.LogRecord) -> None:
        try:
            super().emit(record)
        except OSError:
            self.handleError(record)

    def handleError(self, record: logging.LogRecord) -> None:
        if not self._has_failed:
            self._has_failed = True
            log.warning("%s cannot be written, and lacks lines from here on: %s", self.baseFilename, sys.exception())


class ServerLog:
    """The handlers of one `strata serve`. The lines from before its settings are known are kept for the file."""

    def __init__(self) -> None:
        self._formatter = _Stamped("strata serve: %(message)s")
        self._early_lines = logging.handlers.BufferingHandler(capacity=sys.maxsize)
        self._file: _LogFile | None = None

    def __enter__(self) -> "ServerLog":
        for handler in logging.root.handlers:
            if type(handler) is logging.StreamHandler:
                handler.setFormatter(self._formatter)
        logging.root.addHandler(self._early_lines)
        return self

    def copy_to(self, path: str | None) -> None:
        """Appends the log to this file too, from its first line on. The server can do without, so a failure warns."""
        logging.root.removeHandler(self._early_lines)
        if path is None:
            return
        file = Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own can raise)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            self._file = _LogFile(file, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            log.warning("the log goes only to standard error, as %s cannot be opened: %s", file, error.strerror)
            return
        self._file.setFormatter(self._formatter)
        for record in self._early_lines.buffer:
            self._file.handle(record)
        logging.root.addHandler(self._file)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        logging.root.removeHandler(self._early_lines)
        if self._file is None:
            return
        if isinstance(error, StrataError):  # The command prints it to standard error.
            self._file.handle(logging.makeLogRecord({"msg": str(error)}))
        logging.root.removeHandler(self._file)
        with contextlib.suppress(OSError):
            self._file.close()
