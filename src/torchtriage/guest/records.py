"""Appends this process's records to its own file, one JSON object a line."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from typing import Any

STOP_MARK = "stopped"
_APPENDING = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)

# Taken before a rehearsal redirects the script's writes.
_open, _write, _close = os.open, os.write, os.close


def process_name() -> str:
    return f"{socket.gethostname()}-{os.getpid()}"


def encode(kind: str, fields: dict[str, Any]) -> bytes:
    return json.dumps({"kind": kind, "time": time.time(), **fields}, default=str).encode() + b"\n"


def append(path: str, line: bytes) -> bool:
    """Whether all of it was written. A full disk must not stop the job."""
    try:
        file = _open(path, _APPENDING, 0o644)
        try:
            return _write(file, line) == len(line)
        finally:
            _close(file)
    except OSError:
        return False


class Records:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def write(self, kind: str, **fields: object) -> None:
        """One write a record, unbuffered: it survives a kill, and a fork gets its own file."""
        append(os.path.join(self._folder, f"{process_name()}.jsonl"), encode(kind, fields))

    def mark_stopped(self) -> None:
        """Tells the launcher, which need not read any records for it, that we ended the script."""
        self.write("stopped")
        with contextlib.suppress(OSError):
            _close(_open(os.path.join(self._folder, STOP_MARK), os.O_WRONLY | os.O_CREAT, 0o644))
