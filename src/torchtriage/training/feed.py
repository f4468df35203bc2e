"""One pass over the data, between the sampler that draws batches and the batcher that trains them.

A DataLoader draws ahead, by a number that may differ between ranks. New shares therefore begin at
the first batch that no rank has drawn, and the batcher takes the drawn ones in their order.
"""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence

import torch

from torchtriage.training.ranks import Report
from torchtriage.training.shares import Shares


class Feed:
    def __init__(self, shares: Shares, rank: int, first_batch: int) -> None:
        self.drawn = self.trained = first_batch
        self.ended = False
        self._lock = threading.Lock()
        self._busy_since: float | None = None
        self._shares = shares
        self._rank = rank
        self._costs_from = deque([(0, shares.costs)])
        self._waiting: deque[int] = deque()  # this rank's shares of the batches drawn ahead

    def draw(self, samples: int) -> range:
        """This rank's rows of the next global batch."""
        with self._lock:
            while len(self._costs_from) > 1 and self._costs_from[1][0] <= self.drawn:
                self._costs_from.popleft()
            shares = self._shares.divide(samples, self._costs_from[0][1])
            self._waiting.append(shares[self._rank])
            self.drawn += 1
        start = sum(shares[: self._rank])
        return range(start, start + shares[self._rank])

    def take(self, samples: int) -> int | None:
        """This rank's share of the batch that is about to be trained; 0 marks a filler."""
        if self._busy_since is None:  # starting the loader's workers says nothing about speed
            self.start_the_clock()
        with self._lock:
            if not self._waiting:
                return None
            skipped = 0
            if samples == 1:  # it may be a filler, which must be known even if the loop skips
                skipped = next((n for n, share in enumerate(self._waiting) if share <= 1), 0)
            for _ in range(skipped):
                self._waiting.popleft()
            self.trained += skipped + 1
            return self._waiting.popleft()

    def start_the_clock(self) -> None:
        """From one reduction to the next meeting, so that loading and the optimizer count too."""
        self._busy_since = time.perf_counter()

    @contextlib.contextmanager
    def paused(self, device: torch.device) -> Iterator[tuple[float, int]]:
        """Gives the seconds worked and the batches drawn, and stops a thread from drawing more."""
        if device.type != "cpu":
            getattr(torch, device.type).synchronize(device)
        assert self._busy_since is not None
        with self._lock:
            yield time.perf_counter() - self._busy_since, self.drawn

    def rebalance(self, reports: Sequence[Report]) -> None:
        self._shares.learn([int(r.share) for r in reports], [r.seconds for r in reports])
        if self._shares.costs != self._costs_from[-1][1]:
            first_undrawn = int(max(report.batches_drawn for report in reports))
            self._costs_from.append((first_undrawn, self._shares.costs))
