"""The host's memory and its limits. Cheap enough to read every second."""

import ctypes
import shutil
import sys
from dataclasses import replace
from pathlib import Path, PurePosixPath

import psutil

from torchtriage.evidence.machine import Host

# The limit, the use, the key of the cache that can be dropped, and the file that counts kills.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file", "memory.events")
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
    "memory.oom_control",
)


def read_host(root: Path = Path("/")) -> Host:
    memory = psutil.virtual_memory()
    host = Host(memory.total, memory.available)
    if sys.platform == "win32":
        return _with_commit(host)
    if (shm := root / "dev/shm").is_dir():
        usage = shutil.disk_usage(shm)
        # A tmpfs without a limit reports a size of zero.
        host = (
            replace(host, shm_bytes=usage.total, shm_free_bytes=usage.free) if usage.total else host
        )
    return _with_cgroup(host, root)


def _with_cgroup(host: Host, root: Path) -> Host:
    entries = (line.split(":", 2) for line in _text(root / "proc/self/cgroup").splitlines())
    paths = {name: path for _, names, path in entries for name in names.split(",")}
    mount, files = ("memory", _CGROUP_V1) if "memory" in paths else ("", _CGROUP_V2)
    limit_file, use_file, cache_key, kills_file = files
    own = PurePosixPath(paths.get(mount, "/").lstrip("/"))
    # A scheduler limits an ancestor. In a container, only the top of the path is mounted.
    for folder in (root / "sys/fs/cgroup" / mount / part for part in (own, *own.parents)):
        if host.oom_kills is None:
            host = replace(host, oom_kills=_figure(folder / kills_file, "oom_kill"))
        limit = _figure(folder / limit_file)
        if limit and limit < (host.cgroup_limit_bytes or host.ram_bytes):
            used = _figure(folder / use_file)
            cache = _figure(folder / "memory.stat", cache_key) or 0
            host = replace(
                host, cgroup_limit_bytes=limit, cgroup_used_bytes=used and max(0, used - cache)
            )
    return host


def _figure(path: Path, key: str = "") -> int | None:
    for line in _text(path).splitlines():
        name, _, value = line.rpartition(" ")
        if name == key and value.isdigit():
            return int(value)
    return None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


if sys.platform == "win32":

    def _with_commit(host: Host) -> Host:
        # MEMORYSTATUSEX, as eight 64-bit words. It starts with its own size, and what it calls
        # the total and the available page file are the commit limit and what is left of it.
        status = (ctypes.c_uint64 * 8)(64)
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            return host
        return replace(host, commit_limit_bytes=status[3], committed_bytes=status[3] - status[4])
