"""What one process knows of its cards' memory."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torchtriage.guest.memory.ledger import Ledger, allocation_of
from torchtriage.guest.memory.origins import Origin, Origins
from torchtriage.guest.memory.piles import Pile
from torchtriage.virtual.memory import Memory

if TYPE_CHECKING:
    from torchtriage.guest.memory.repetitions import Repetition

Key = tuple[Ledger, Origin]


class Books:
    def __init__(self, cards: Sequence[Memory] = ()) -> None:
        self.origins = Origins(after_backward=self._label_a_new_peak)
        self.ledgers = [Ledger(memory, self.origins, lambda: self.steps + 1) for memory in cards]
        self.steps = 0  # training batches of the real run, so far
        self.turns = 0  # of all loops
        self.length_is_known = True
        self.doubts: dict[str, str] = {}  # why the peak may be higher, by subject
        self.piles: dict[Key, Pile] = {}
        self.harmless: set[Key] = set()  # kept once, and not again
        self.running: weakref.WeakSet[Repetition] = weakref.WeakSet()

    def label(self) -> None:
        """Tells the weights, their gradients and the optimizer's state from other tensors."""
        for tensor, kind, module in self.origins.known_tensors():
            if (allocation := allocation_of(tensor)) and allocation.note:
                serial, (_, _, site) = allocation.note
                allocation.note = serial, (kind, module, site)

    def _label_a_new_peak(self) -> None:
        if any(ledger.peak_is_new for ledger in self.ledgers):
            self.label()
            for ledger in self.ledgers:
                ledger.peak_is_new = False
