"""Divides batches among ranks by their speed. Every rank computes the same from the same times."""

import heapq
import statistics
from collections import deque
from collections.abc import Sequence

_STEPS_REMEMBERED = 5  # their median ignores a checkpoint or a failed try, and follows a change
# New shapes make cuDNN and torch.compile tune again, so shares move only for this much gain.
_WORTH_MOVING = 0.03


class Shares:
    def __init__(self, ranks: int, batch_size: int, smallest: int) -> None:
        self._batch_size = batch_size
        self._smallest = smallest
        self._timings = [deque[float](maxlen=_STEPS_REMEMBERED) for _ in range(ranks)]
        self.costs = (1.0,) * ranks  # seconds a sample, as the shares now assume them

    def divide(self, samples: int, costs: Sequence[float]) -> list[int]:
        """So that the last rank finishes soonest. With too few samples, the slowest get none."""
        smallest = min(self._smallest, samples)
        working = sorted(range(len(costs)), key=costs.__getitem__)[: samples // smallest]
        spare = samples - smallest * len(working)
        speed = sum(1 / costs[rank] for rank in working)
        shares = [0] * len(costs)
        for rank in working:
            shares[rank] = max(smallest, int(spare / costs[rank] / speed))
        finishes = [((shares[rank] + 1) * costs[rank], rank) for rank in working]
        heapq.heapify(finishes)
        for _ in range(samples - sum(shares)):
            _, rank = finishes[0]
            shares[rank] += 1
            heapq.heapreplace(finishes, ((shares[rank] + 1) * costs[rank], rank))
        return shares

    def learn(self, shares: Sequence[int], seconds: Sequence[float]) -> None:
        if sum(shares) < self._batch_size:
            return  # fixed costs weigh more in a short batch
        for timings, share, taken in zip(self._timings, shares, seconds, strict=True):
            if share:
                timings.append(taken / share)
        # A rank that has had no share yet counts as fast, so that it gets measured.
        fastest = min(min(timings) for timings in self._timings if timings)
        measured = tuple(statistics.median_low(t) if t else fastest / 2 for t in self._timings)

        def step_seconds(assumed: Sequence[float]) -> float:
            divided = self.divide(self._batch_size, assumed)
            return max(share * cost for share, cost in zip(divided, measured, strict=True))

        if step_seconds(measured) < (1 - _WORTH_MOVING) * step_seconds(self.costs):
            self.costs = measured
