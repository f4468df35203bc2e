"""Opens the books on a machine's cards, and writes them down when the process ends."""

from __future__ import annotations

import linecache
import math
import os
import time
from typing import Any

from torchtriage.guest import places
from torchtriage.guest.memory.books import Books
from torchtriage.guest.memory.ledger import Ledger
from torchtriage.guest.memory.piles import Pile
from torchtriage.guest.settings import Settings
from torchtriage.virtual.allocator import history
from torchtriage.virtual.machine import Machine


class Accounts:
    def __init__(self, machine: Machine, settings: Settings) -> None:
        self._machine, self._settings = machine, settings
        self.books = Books(machine.all_memory)
        self.books.origins.watch()
        for ledger in self.books.ledgers:
            ledger.memory.watcher = ledger
        if settings.snapshot:
            history.record(machine)

    def of_each_card(self) -> list[dict[str, Any]]:
        """Empty in a forked child, which inherits the books but cannot use the cards."""
        if not self._machine.initialized:
            return []
        if self._settings.snapshot:
            name = f"snapshot-{places.rank() or 0}-{os.getpid()}.pickle"
            history.dump(self._machine, os.path.join(self._settings.records, name))
        self.books.label()
        return [self._card(ledger) for ledger in self.books.ledgers if ledger.memory.context]

    def _card(self, ledger: Ledger) -> dict[str, Any]:
        books, usage = self.books, ledger.memory.usage()
        piles = dict.fromkeys(pile for pile in books.piles.values() if pile.ledger is ledger)
        return {
            **vars(usage),
            "since": ledger.first_used or time.time(),
            "uncut_bytes": ledger.highest,
            "guessed_bytes": ledger.guessed_bytes(),
            "full_at_step": ledger.full_at_step,
            "steps": books.steps,
            "length_is_known": books.length_is_known,
            "doubts": list(books.doubts.values()),
            "shares": ledger.peak_shares(),
            "points": ledger.points,
            "piles": [self._pile(pile) for pile in piles],
        }

    def _pile(self, pile: Pile) -> dict[str, Any]:
        released = pile.released_at_step
        return {
            "name": pile.name,
            "file": pile.site[0],
            "line": pile.site[1],
            "code": linecache.getline(*pile.site).strip(),
            "loop": pile.loop,
            "bytes_per_turn": pile.bytes_per_turn,
            "steps_per_turn": pile.steps_per_turn,
            "highest_bytes": pile.highest_bytes,
            "fills_at_turn": pile.fills_at_turn,
            "fitted_without": pile.fitted_without,
            "keeps_graphs": pile.keeps_graphs,
            "trains": pile.trains,
            "is_bounded": pile.most_bytes != math.inf or pile.used_by_backward or pile.has_stopped,
            "is_projected": bool(pile.name) and not math.isnan(pile.most_bytes),
            "is_emptied": released is not None and released + 1 < self.books.steps,
        }
