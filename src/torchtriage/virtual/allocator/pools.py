"""Segments from the driver, the spans that they are cut into, and the pools of free spans."""

from __future__ import annotations

from bisect import bisect_left, insort
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

PoolId = tuple[int, int]
DEFAULT_POOL: PoolId = (0, 0)
# A private pool keeps its cache for as long as its owner, a MemPool, lives.
pool_owners: WeakValueDictionary[PoolId, Any] = WeakValueDictionary()


@dataclass(eq=False)
class Segment:
    pool: Pool
    address: int
    page: int  # the unit in which it is reserved and given back: all of it, unless it is expandable
    expandable: bool


class Span:
    """A stretch of a segment: in use, free, or (in an expandable one) without memory behind it."""

    __slots__ = ("address", "after", "before", "free", "idle_since", "mapped", "segment", "size")

    def __init__(self, segment: Segment, address: int, size: int, mapped: bool = True) -> None:
        self.segment = segment
        self.address = address
        self.size = size
        self.mapped = mapped
        self.free = False  # it is in its pool's list
        self.idle_since = 0
        self.before: Span | None = None
        self.after: Span | None = None

    @property
    def whole(self) -> bool:
        return self.before is None and self.after is None

    def split(self, size: int) -> Span:
        """Keeps the first `size` bytes, and returns the rest."""
        rest = Span(self.segment, self.address + size, self.size - size, self.mapped)
        rest.before, rest.after = self, self.after
        if self.after:
            self.after.before = rest
        self.after, self.size = rest, size
        return rest

    def absorb(self, after: Span) -> None:
        self.size += after.size
        self.after = after.after
        if after.after:
            after.after.before = self


class Pool:
    """The free spans of one stream, for small requests or for large ones."""

    __slots__ = ("free", "id", "small", "stream", "unmapped")

    def __init__(self, pool_id: PoolId, stream: int, small: bool) -> None:
        self.id = pool_id
        self.stream = stream
        self.small = small
        self.free: list[tuple[int, int, Span]] = []  # sorted: best fit first, then lowest address
        self.unmapped: set[Span] = set()

    def add(self, span: Span, now: int) -> None:
        span.free, span.idle_since = True, now
        insort(self.free, (span.size, span.address, span))

    def remove(self, span: Span) -> None:
        span.free = False
        del self.free[bisect_left(self.free, (span.size, span.address))]

    def merged(self, span: Span) -> Span:
        """The span, which is not in the list, joined with its free neighbours."""
        before, after = span.before, span.after
        if after and after.free:
            self.remove(after)
            span.absorb(after)
        if before and before.free:
            self.remove(before)
            before.absorb(span)
            return before
        return span
