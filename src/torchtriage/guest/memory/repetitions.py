"""Watches a loop's turns for memory that piles up, and carries it on through the skipped ones."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torchtriage.guest.memory import holders
from torchtriage.guest.memory.books import Books, Key
from torchtriage.guest.memory.origins import ACTIVATIONS, OTHER
from torchtriage.guest.memory.piles import Pile, Rise, piles_of

_RISES_OF_A_STEP = 4  # in a row, before growth is taken for more than warm-up
_RISES_OF_AN_EPOCH = 2
_LARGEST_NUMBER_BYTES = 512


@dataclass
class _Mark:
    """The state of things between two turns."""

    position: int
    steps: int
    turns: int
    backwards: int
    graph_number: int
    serials: list[int]
    blocks: int
    nbytes: int
    counts: Counter[Key] = field(default_factory=Counter)
    sizes: Counter[Key] = field(default_factory=Counter)


class Repetition:
    """One run of a loop, or one pass over a loader."""

    def __init__(self, books: Books, place: str, joins_results: bool = False) -> None:
        self._books, self._place = books, place
        self._joins_results = joins_results  # a framework concatenates every turn's outputs
        self._latest = self._previous = self._unbroken_since = self._mark(0)
        self._rising: list[_Mark] = []
        self._suspects: set[Key] = set()
        self._rates: dict[Pile, float] = {}
        self._is_known = any(pile.loop == place for pile in books.piles.values())
        self._settled = False
        self._trains = self._holds_loops = False
        self._steps_per_turn = 0.0
        self._highest = [0] * len(books.ledgers)  # in the turn that is running
        self._turn_highest = self._first_highest = self._highest
        books.running.add(self)

    @property
    def wants_more_turns(self) -> bool:
        """Memory has grown, and only further turns can tell a pile from warm-up."""
        return not self._settled and bool(self._rising) and not self._holds_loops

    def end_turn(self, position: int) -> None:
        books, before = self._books, self._latest
        if [ledger.serial for ledger in books.ledgers] == before.serials:
            return  # batches are being drawn ahead
        turns = max(1, position - before.position)
        if books.origins.backwards > before.backwards:
            self._trains = True
            books.steps += turns if books.steps == before.steps else 0
        self._holds_loops |= books.turns > before.turns + 1
        books.turns += 1
        self._steps_per_turn = (books.steps - before.steps) / turns
        self._note_highest(first=not before.position)
        self._latest, self._previous = self._mark(position), before
        grew = self._latest.blocks > before.blocks or self._latest.nbytes > before.nbytes
        if self._settled:
            self._note_heights()
        elif grew if before.position else self._is_known or self._holds_loops:
            self._look_for_piles()
        else:
            self._rising.clear()
        if self._is_known and before.position and not self._rising:
            for pile in books.piles.values():
                pile.has_stopped |= pile.loop == self._place and pile not in self._rates

    def skip(self, turns: float | None) -> None:
        """None if nothing tells how many turns the real run has."""
        books, latest = self._books, self._latest
        if turns is None:
            books.length_is_known &= not (self._trains or self._rates)
            return
        if not (self._settled or self._holds_loops):
            self._look_for_rare_additions()
        for index, ledger in enumerate(books.ledgers):
            rates = {pile: rate for pile, rate in self._rates.items() if pile.ledger is ledger}
            added = {pile: self._carry_on(pile, rate, turns, index) for pile, rate in rates.items()}
            # A tensor that is lengthened is there twice while it is copied.
            copies = {pile: 2 if pile.swells else 1 for pile in rates if added[pile]}
            if rate := sum(rates[pile] * count for pile, count in copies.items()):
                highest = self._turn_highest[index]
                until_full = max(0, math.floor((ledger.room - highest) / rate)) + 1
                step = books.steps + math.ceil(until_full * self._steps_per_turn)
                ledger.reach(highest + sum(added[pile] * n for pile, n in copies.items()), step)
                for pile in rates if ledger.highest > ledger.room else ():
                    pile.fills_at_turn = pile.fills_at_turn or latest.position + until_full
        books.steps += round(turns * self._steps_per_turn)
        self._latest = self._unbroken_since = self._mark(latest.position + int(turns))
        self._rising.clear()
        self._note_heights()

    def _mark(self, position: int) -> _Mark:
        books = self._books
        return _Mark(
            position,
            books.steps,
            books.turns,
            books.origins.backwards,
            holders.graph_number(),
            [ledger.serial for ledger in books.ledgers],
            sum(ledger.count for ledger in books.ledgers),
            sum(ledger.memory.allocated + ledger.unseen_bytes for ledger in books.ledgers),
        )

    def _note_highest(self, first: bool) -> None:
        recent = [ledger.recent_highest for ledger in self._books.ledgers]
        for ledger in self._books.ledgers:
            ledger.recent_highest, ledger.turn_began = 0, ledger.serial
        for other in self._books.running:
            other._highest = list(map(max, other._highest, recent))
        self._turn_highest, self._highest = self._highest, [0] * len(recent)
        if first:
            self._first_highest = self._turn_highest

    def _look_for_piles(self) -> None:
        mark, rising = self._latest, self._rising
        self._books.label()
        for ledger in self._books.ledgers:
            for allocation, origin, nbytes in ledger.live():
                mark.counts[ledger, origin] += 1
                mark.sizes[ledger, origin] += nbytes - allocation.size + allocation.requested
        risen = {
            key
            for key in (self._suspects if rising else ())
            if mark.counts[key] > rising[-1].counts[key]
            or mark.sizes[key] > rising[-1].sizes[key] > 0
        }
        if rising and not risen:
            rising.clear()
            return
        self._suspects = risen or set(mark.counts)
        rising.append(mark)
        needed = _RISES_OF_AN_EPOCH if self._holds_loops else _RISES_OF_A_STEP
        if risen and (len(rising) > needed or risen <= self._books.piles.keys()):
            self._settle()

    def _settle(self) -> None:
        # What the first turn kept may have been made elsewhere, as before a first `torch.cat`.
        first, last = self._rising[-_RISES_OF_A_STEP:][0], self._rising[-1]
        self._settled = True
        rates = {}
        for key in self._suspects:
            # A block has 512 bytes, however few were asked for.
            least = _LARGEST_NUMBER_BYTES * (last.counts[key] - first.counts[key])
            growth = max(last.sizes[key] - first.sizes[key], least, 1)
            rates[key] = growth / (last.position - first.position)
        swelling = {key for key in rates if last.counts[key] <= first.counts[key]}
        self._adopt(list(self._new_piles(rates, swelling, first)), rates)

    def _look_for_rare_additions(self) -> None:
        """What `if step % 10 == 0: kept.append(x)` keeps has not grown, but has outlived a turn."""
        books, since = self._books, self._unbroken_since
        books.label()
        sizes: Counter[Key] = Counter()
        for ledger, first, last in zip(
            books.ledgers, since.serials, self._previous.serials, strict=True
        ):
            for allocation, origin, nbytes in ledger.live():
                is_left_over = first < allocation.note[0] <= last and origin[0] in (
                    ACTIVATIONS,
                    OTHER,
                )
                if (
                    is_left_over
                    and nbytes > _LARGEST_NUMBER_BYTES
                    and (ledger, origin) not in books.harmless
                ):
                    sizes[ledger, origin] += nbytes
        new = [pile for pile in self._new_piles(dict(sizes), set(), since) if pile.period > 1]
        piles = {**books.piles, **{(it.ledger, origin): it for it in new for origin in it.origins}}
        books.harmless |= sizes.keys() - piles.keys()
        rates = {}
        for key in sizes.keys() & piles.keys():
            if (period := piles[key].period) > 1:
                additions = math.ceil((self._previous.position - since.position) / period)
                rates[key] = sizes[key] / max(1, additions) / period
        self._adopt(new, rates)

    def _new_piles(
        self, rates: dict[Key, float], swelling: set[Key], since: _Mark
    ) -> Iterator[Pile]:
        previous = self._previous
        for ledger, serial in zip(self._books.ledgers, previous.serials, strict=True):
            unknown = (key for key in rates if key[0] is ledger and key not in self._books.piles)
            if new := {key[1]: rates[key] for key in unknown}:
                swells = {origin for origin in new if (ledger, origin) in swelling}
                numbers = (since.graph_number, previous.graph_number)
                turns = self._latest.position
                yield from self._piles_of(
                    Rise(ledger, self._place, turns, new, swells, serial, numbers)
                )

    def _adopt(self, new: list[Pile], rates: dict[Key, float]) -> None:
        books = self._books
        for pile in new:
            ledger = pile.ledger
            pile.bytes_per_turn = sum(rates[ledger, origin] for origin in pile.origins)
            pile.steps_per_turn = self._steps_per_turn
            pile.fitted_without = self._first_highest[books.ledgers.index(ledger)] <= ledger.room
            books.piles.update({(ledger, origin): pile for origin in pile.origins})
            ledger.piled |= pile.origins
        totals: dict[Pile, float] = {}
        for key in rates.keys() & books.piles.keys():
            totals[books.piles[key]] = totals.get(books.piles[key], 0) + rates[key]
        self._rates |= totals
        for pile in totals:
            pile.trains, pile.has_stopped = pile.trains or self._trains, False
            self._carry_on(pile, 0, 0, books.ledgers.index(pile.ledger))  # to hear of its release
        self._note_heights()

    def _piles_of(self, rise: Rise) -> list[Pile]:
        if not self._joins_results:
            return piles_of(rise)
        origin = max(rise.rates, key=rise.rates.__getitem__)
        return [
            Pile(
                rise.ledger, "Trainer.evaluation_loop", origin[2], rise.loop, {origin}, swells=True
            )
        ]

    def _carry_on(self, pile: Pile, rate: float, turns: float, index: int) -> int:
        """Adds what so many turns would keep, and returns its bytes."""
        ledger = pile.ledger
        blocks = [(it, nbytes) for it, origin, nbytes in ledger.live() if origin in pile.origins]
        old = [it for it, _ in blocks if it.note[0] <= self._previous.serials[index]]
        if not (blocks if pile.swells else old) or not pile.name or math.isnan(pile.most_bytes):
            return 0
        # Outside training, the script's own tensor is really lengthened.
        if pile.swells and not (self._trains or self._joins_results):
            return 0
        nbytes = int(max(0, min(rate * turns, pile.most_bytes - sum(n for _, n in blocks))))
        anchor = max(blocks, key=lambda block: block[1])[0] if pile.swells else old[-1]
        ledger.add_unseen(anchor, nbytes, functools.partial(_release, self._books, pile))
        if pile.swells:
            ledger.swelling[anchor.note[1]] = anchor
        return nbytes

    def _note_heights(self) -> None:
        for pile in self._rates:
            height = int(self._rates[pile] * self._latest.position)
            pile.highest_bytes = max(pile.highest_bytes, int(min(height, pile.most_bytes)))


def _release(books: Books, pile: Pile) -> None:
    pile.used_by_backward |= books.origins.phase == "backward"
    if pile.released_at_step is None and not pile.swells:
        pile.released_at_step = books.steps
