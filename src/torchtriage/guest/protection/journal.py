"""What a rehearsal has done to files, in one append-only file that all its processes share."""

from __future__ import annotations

import json
import os
import posix
import threading
from typing import Any

JOURNAL = "journal"  # its name in the scratch folder

# Where a new file came from, where that is known.
DOWNLOADED = "downloaded"
SAVED = "saved"  # by a function that writes models


class Journal:
    """Each change is written down before it is made, so a kill loses none. It takes no file lock,
    because a process may be killed, or held in a system call, at any moment."""

    def __init__(self, folder: str) -> None:
        self._path = os.path.join(folder, JOURNAL)
        self._replayed_bytes = 0
        self.forget_lock()
        # The paths that did not exist before, each with its origin or "".
        self.created: dict[str, str] = {}
        # The paths whose content now lies elsewhere, or (None) that count as deleted.
        self.diverted: dict[str, str | None] = {}
        self.diversions: dict[str, int] = {}  # how often each path has been diverted or restored
        self.linked_inodes: set[int] = set()  # of older files that have been given a new hard link
        self.card_used_at: float | None = None
        # Older folders that are known to be reached through no link and no diversion.
        self.plain_folders: set[str] = set()
        # In a repeat, which keeps no file: what the first rehearsal made, and this must not see.
        self.hidden: list[str] | None = None

    def forget_lock(self) -> None:
        """A fork may inherit it from a thread that the child does not have."""
        self._lock = threading.RLock()

    def append(self, *event: object) -> None:
        file = posix.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            posix.write(file, json.dumps(event).encode() + b"\n")
        finally:
            posix.close(file)
        self.refresh()

    def note_card_use(self) -> None:
        # Its time is taken from the clock that stamps files, which lags behind time.time().
        self.append("tick", "")
        self.append("card", posix.stat(self._path).st_mtime)

    def refresh(self) -> None:
        # No descriptor is kept open, because daemons close all of theirs.
        try:
            size = posix.stat(self._path).st_size
        except FileNotFoundError:
            return
        if size == self._replayed_bytes:
            return
        with self._lock:
            start = self._replayed_bytes
            file = posix.open(self._path, os.O_RDONLY)
            try:
                news = posix.pread(file, max(size - start, 0), start)
            finally:
                posix.close(file)
            *lines, unfinished = news.split(b"\n")
            for line in lines:
                self._replay(*json.loads(line))
            self._replayed_bytes = start + len(news) - len(unfinished)

    def _replay(self, kind: str, subject: Any, detail: Any = "") -> None:
        if kind == "create":
            self.created[subject] = detail
        elif kind == "divert":
            self.diverted[subject] = detail
            self.plain_folders = set()
            self.diversions[subject] = self.diversions.get(subject, 0) + 1
        elif kind == "restore":
            self.diverted.pop(subject, None)
            self.diversions[subject] = self.diversions.get(subject, 0) + 1
        elif kind == "link":
            self.linked_inodes.add(subject)
        elif kind == "repeat":
            self.created, self.diverted, self.hidden = {}, dict.fromkeys(subject), subject
            self.linked_inodes, self.plain_folders, self.card_used_at = set(), set(), None
        elif kind == "card" and self.card_used_at is None:
            self.card_used_at = subject
