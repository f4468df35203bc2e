"""After the command has ended, however it did: decides which of its new files stay."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Iterable

from torchtriage.guest.protection import checkpoints, disk
from torchtriage.guest.protection.journal import DOWNLOADED, SAVED, Journal

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_DATASETS_CACHE"),
    *("TRANSFORMERS_CACHE", "TORCH_HOME", "PYTHONPYCACHEPREFIX", "MPLCONFIGDIR"),
)
_CACHE_FOLDER = re.compile(r"/(\.cache|__pycache__|torchinductor_[^/]*)(/|$)")


def settle(scratch: str) -> list[tuple[str, str]]:
    """Removes checkpoints of made-up weights, and lists each path with what became of it."""
    journal = Journal(scratch)
    journal.refresh()
    files, folders = _new_paths(journal)
    # These stand for older files under another name.
    aliases = {path for path in files if path in journal.diverted}
    candidates = {
        path: DOWNLOADED if origin != SAVED and _is_in_hub_cache(path) else origin
        for path, origin in files.items()
        if path not in aliases
    }
    doomed = aliases | checkpoints.made_up(candidates, folders, journal.card_used_at)
    keeps_nothing = journal.hidden is not None and not _downloaded(files)
    if keeps_nothing:
        doomed |= {path for path in files if not _is_in_cache(path)}
    actions = dict.fromkeys(files, "created")
    for path in doomed:
        with contextlib.suppress(OSError):
            os.unlink(path)
            actions[path] = "discarded"
    leftovers = {path for path in files if _is_plumbing(path)}
    for path in leftovers:
        with contextlib.suppress(OSError):
            os.unlink(path)
        del actions[path]
    _remove_emptied(folders, doomed | leftovers, all_empty=keeps_nothing)
    for path, location in journal.diverted.items():
        if path in files:
            continue
        if disk.status(path):
            actions[path] = "shadowed" if location else "deletion-skipped"
        elif location:
            actions[path] = "discarded"
    return sorted(
        (path, action)
        for path, action in actions.items()
        if action == "discarded" or not _is_in_cache(path)
    )


def repeat(scratch: str) -> None:
    """After `settle`: the command's next run finds the files as its first did, and keeps none."""
    journal = Journal(scratch)
    journal.refresh()
    files, folders = _new_paths(journal)
    if _downloaded(files):
        journal.append("repeat", [])
    elif journal.hidden is None:
        journal.append("repeat", [path for path in (*files, *folders) if not _is_in_cache(path)])
    else:
        journal.append("repeat", journal.hidden)


def has_changed_files(scratch: str) -> bool:
    """Whether this run has, so far. Caches do not count."""
    journal = Journal(scratch)
    journal.refresh()
    diverted = journal.diverted.items() ^ dict.fromkeys(journal.hidden or ()).items()
    changed = [*filter(disk.status, journal.created), *(path for path, _ in diverted)]
    return not all(map(_is_in_cache, changed))


def _downloaded(files: dict[str, str]) -> bool:
    """Such a run keeps its files in sight: a download is of no use without what it unpacked."""
    return any(origin == DOWNLOADED and not _is_in_cache(path) for path, origin in files.items())


def _new_paths(journal: Journal) -> tuple[dict[str, str], set[str]]:
    """The new files, with their origins, and the new folders."""
    files: dict[str, str] = {}
    folders: set[str] = set()
    remaining = list(journal.created)
    while remaining:
        path = remaining.pop()
        # A claimed folder may since have been replaced by a link to an older one.
        if path in folders or os.path.realpath(os.path.dirname(path)) != os.path.dirname(path):
            continue
        with contextlib.suppress(OSError):
            if disk.is_folder(path):
                folders.add(path)
                remaining += [os.path.join(path, name) for name in os.listdir(path)]
            elif disk.status(path):
                files[path] = journal.created.get(path, "")
    return files, folders


def _is_plumbing(path: str) -> bool:
    """What processes talk through, and would have removed if they had not been stopped."""
    found = disk.status(path)
    is_socket = found is not None and stat.S_ISSOCK(found.st_mode)
    return is_socket or path.startswith(("/dev/shm/torch_", "/dev/shm/sem."))


def _remove_emptied(folders: Iterable[str], removed: Iterable[str], all_empty: bool) -> None:
    """Scripts take the mere presence of a checkpoint's folder as a reason to resume."""
    emptied = {os.path.dirname(path) for path in removed}
    for folder in sorted(folders, reverse=True):
        unwanted = all_empty and not _is_in_cache(folder)
        if unwanted or folder in emptied or checkpoints.is_named_for_checkpoints(folder):
            with contextlib.suppress(OSError):
                os.rmdir(folder)
                emptied.add(os.path.dirname(folder))


def _is_in_cache(path: str) -> bool:
    named = (os.environ[name] for name in _CACHE_VARIABLES if os.environ.get(name))
    return bool(_CACHE_FOLDER.search(path)) or any(
        disk.is_within(path, os.path.realpath(folder)) for folder in named
    )


def _is_in_hub_cache(path: str) -> bool:
    """Other caches may hold a project's own checkpoints."""
    parts = path.split("/")
    return (
        "__pycache__" in parts
        or "/hub/checkpoints/" in path
        or any(part.startswith(("models--", "datasets--")) for part in parts)
        or (_is_in_cache(path) and "huggingface" in parts)
    )
