"""The figures of `torch.cuda.memory_stats`. Changes are noted, and added up only when needed."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

_POOLS = ("all", "small_pool", "large_pool")
_OF_BLOCKS = (
    *("allocation", "allocated_bytes"),
    *("active", "active_bytes", "requested_bytes"),  # until no stream uses the block
    *("inactive_split", "inactive_split_bytes"),
)
_EVENTS = (
    *("num_alloc_retries", "num_ooms", "num_oom_rejections"),
    *("num_sync_all_streams", "num_device_alloc", "num_device_free"),
)


@dataclass
class Figure:
    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0

    def change(self, changes: Sequence[int]) -> None:
        net, gross = sum(changes), sum(map(abs, changes))
        self.peak = max(self.peak, max(accumulate(changes, initial=self.current)))
        self.current += net
        self.allocated += (gross + net) // 2
        self.freed += (gross - net) // 2


class Statistics:
    def __init__(self) -> None:
        # For each event: whether its pool is small, then the change of each figure in _OF_BLOCKS.
        self.changes: list[int] = []
        self.events: Counter[str] = Counter()
        self._figures: defaultdict[tuple[str, str], Figure] = defaultdict(Figure)

    def change(self, name: str, small: bool, amount: int) -> None:
        for pool in ("all", "small_pool" if small else "large_pool"):
            self._figures[name, pool].change([amount])

    def add_up(self) -> None:
        changes = self.changes[:]
        del self.changes[: len(changes)]  # a finalizer may have added some since
        width = 1 + len(_OF_BLOCKS)
        small, *columns = (changes[start::width] for start in range(width))
        large = [not each for each in small]
        for name, column in zip(_OF_BLOCKS, columns, strict=True):
            self._figures[name, "small_pool"].change(list(compress(column, small)))
            self._figures[name, "large_pool"].change(list(compress(column, large)))
            self._figures[name, "all"].change(column)

    def reset_peaks(self) -> None:
        self.add_up()
        for figure in self._figures.values():
            figure.peak = figure.current

    def reset_totals(self) -> None:
        self.add_up()
        self.events.clear()
        for figure in self._figures.values():
            figure.allocated = figure.freed = 0

    def as_torch_gives_them(self) -> dict[str, Any]:
        self.add_up()
        return {
            **{
                name: {pool: vars(self._figures[name, pool]).copy() for pool in _POOLS}
                for name in (*_OF_BLOCKS, "segment", "reserved_bytes")
            },
            **{
                name: vars(self._figures[name, "all"]).copy()
                for name in ("oversize_allocations", "oversize_segments")
            },
            **{name: self.events[name] for name in _EVENTS},
        }
