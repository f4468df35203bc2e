"""A rehearsal loses nothing: older files stay as they are, and no checkpoint is left behind."""

from __future__ import annotations

import functools
import os
import signal
from types import ModuleType
from typing import Any

from torchtriage.guest.protection import libraries, origins, python_calls, shell, trackers
from torchtriage.guest.protection.journal import JOURNAL, Journal
from torchtriage.guest.protection.overlay import Overlay
from torchtriage.guest.protection.settling import has_changed_files, repeat, settle
from torchtriage.guest.protection.watch import Watch
from torchtriage.guest.records import Records
from torchtriage.guest.settings import Settings
from torchtriage.hooks.imports import after_import

__all__ = ["JOURNAL", "Watch", "has_changed_files", "install", "repeat", "settle"]


def install(settings: Settings, records: Records) -> None:
    """Called in each Python process of the command, before the script runs."""
    overlay = Overlay(settings, origins.of_caller, lambda text: records.write("limit", text=text))
    os.register_at_fork(after_in_child=overlay.journal.forget_lock)
    python_calls.install(overlay)
    libraries.install(overlay)
    shell.install(settings.scratch)
    assume = functools.cache(lambda text: records.write("assumption", text=text))
    trackers.install(settings.scratch, assume)
    after_import("torchtriage.virtual.machine", functools.partial(_note_card_use, overlay.journal))
    _restart_calls_after_child_signals()


def _note_card_use(journal: Journal, module: ModuleType) -> None:
    initialize = module.Machine.initialize

    @functools.wraps(initialize)
    def noting(machine: Any) -> None:
        if journal.card_used_at is None:
            journal.note_card_use()
        initialize(machine)

    module.Machine.initialize = noting


def _restart_calls_after_child_signals() -> None:
    """A call that the filter holds can be interrupted, which `mkdir` or `rename` otherwise cannot.
    The signal that comes unasked is the one for a DataLoader worker's exit."""
    set_handler = signal.signal

    @functools.wraps(set_handler)
    def set_restarting_handler(signalnum: int, handler: Any) -> Any:
        previous = set_handler(signalnum, handler)
        if signalnum == signal.SIGCHLD:
            signal.siginterrupt(signalnum, False)
        return previous

    signal.signal = set_restarting_handler
