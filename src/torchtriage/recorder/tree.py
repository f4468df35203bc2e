"""The command's processes, and the RAM that they hold together."""

import contextlib
import re
import sys
from pathlib import Path

import psutil

# Each process's share of what cannot be dropped. Forked workers share most of their pages, and
# a memory-mapped data set is only cache.
_OWN_SHARE = re.compile(r"^Pss_(?:Anon|Shmem): +(\d+) kB", re.MULTILINE)


class Tree:
    def __init__(self) -> None:
        self._processes: dict[int, psutil.Process] = {}
        self._root: psutil.Process | None = None
        self.pids: set[int] = set()  # with those that have only just ended

    def start(self, pid: int) -> None:
        with contextlib.suppress(psutil.Error):
            self._root = psutil.Process(pid)

    def refresh(self) -> None:
        """An orphan stays in it, if it was seen with its parent."""
        found = dict(self._processes)
        if self._root:
            with contextlib.suppress(psutil.Error):
                found |= {p.pid: p for p in (self._root, *self._root.children(recursive=True))}
        self.pids = set(found)
        self._processes = {pid: process for pid, process in found.items() if process.is_running()}

    def memory_bytes(self) -> int | None:
        return sum(map(_memory_bytes, list(self._processes.values()))) or None


def _memory_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        if shares := _OWN_SHARE.findall(Path(f"/proc/{process.pid}/smaps_rollup").read_text()):
            return 1024 * sum(map(int, shares))
    with contextlib.suppress(psutil.Error):
        memory = process.memory_info()
        if sys.platform == "win32":
            return int(memory.private)  # what counts against the commit limit
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0
