"""A log in `_run/logs` for each launch, so that a requeue or a peer overwrites none."""

import contextlib
import logging
import secrets
import threading
import time

from pipeline.base.redaction import redacted
from pipeline.launch.devices import host_name
from pipeline.store.storage import Storage

FILE_BYTES = 1 << 18  # after which the next file begins, since each is rewritten whole


class RunLog(logging.Handler):
    """A bucket cannot append. Its own thread rewrites the file, so no outage holds up a line."""

    def __init__(self, storage: Storage, seconds: float) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._storage = storage
        self._stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{host_name()}-{secrets.token_hex(2)}"
        self._files = 0  # that are full
        self._lines: list[str] = []  # of the file that is not
        self._saved_lines: int | None = None  # until there is a file
        self._saving = threading.Lock()
        self._ended = threading.Event()
        threading.Thread(target=self._save_every, args=[seconds], name="log", daemon=True).start()
        logging.getLogger("pipeline").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(redacted(self.format(record)) + "\n")

    def end(self, last_line: str | None) -> None:
        """Takes no more lines. Those that it has still need a `save`."""
        logging.getLogger("pipeline").removeHandler(self)
        self._ended.set()
        if last_line:
            self.emit(logging.makeLogRecord({"msg": last_line}))

    def save(self) -> None:
        with self._saving:
            lines = self._lines.copy()
            if len(lines) == self._saved_lines:
                return
            data = "".join(lines).encode(errors="backslashreplace")
            suffix = f"-{self._files}" if self._files else ""
            self._storage.put(f"_run/logs/{self._stem}{suffix}.log", data, durable=False)
            self._saved_lines = len(lines)
            if len(data) > FILE_BYTES:
                del self._lines[: len(lines)]
                self._saved_lines = 0
                self._files += 1

    def _save_every(self, seconds: float) -> None:
        while not self._ended.wait(seconds):
            with contextlib.suppress(OSError):  # the launch meets the same fault, and reports it
                self.save()
