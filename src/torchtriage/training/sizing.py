"""Chooses how many pieces a batch is cut into."""

from collections.abc import Iterator
from itertools import pairwise

# Steps between tries of larger pieces. A failed try costs at most one step, and doubles the wait.
_SHORTEST_WAIT, _LONGEST_WAIT = 16, 128


class Sizing:
    def __init__(self) -> None:
        self._limit: int | None = None  # the size that has fitted, once memory has run out
        self._wait = self._steps_left = _SHORTEST_WAIT
        self._growing = False

    @property
    def has_run_out(self) -> bool:
        return self._limit is not None

    def tries(self, samples: int) -> Iterator[int]:
        """Numbers of pieces, each to be tried if the one before ran out of memory."""
        pieces = self._usual_pieces(samples)
        if pieces > 1 and not self._steps_left:
            fewer = pieces // 2 if self._growing else pieces - 1
            yield _ceil(samples, _ceil(samples, fewer))
        yield pieces
        while (size := _ceil(samples, pieces)) > 1:
            # A failed try costs about one piece's work, so the steps can be small.
            smaller = min(size - 1, _ceil(samples, pieces + max(1, pieces // 8)))
            pieces = _ceil(samples, smaller)
            yield pieces

    def note_success(self, samples: int, pieces: int) -> None:
        usual = self._usual_pieces(samples)
        if pieces < usual:
            self._limit, self._wait, self._growing = _ceil(samples, pieces), _SHORTEST_WAIT, True
        elif pieces > usual:
            self._limit, self._steps_left, self._growing = _ceil(samples, pieces), self._wait, False
        elif pieces > 1 and self._steps_left:
            self._steps_left -= 1
        elif pieces > 1:  # larger ones were tried, and did not fit
            self._wait = self._steps_left = min(2 * self._wait, _LONGEST_WAIT)
            self._growing = False

    def _usual_pieces(self, samples: int) -> int:
        return _ceil(samples, self._limit or samples)


def even_bounds(samples: int, pieces: int) -> list[tuple[int, int]]:
    """Pieces that differ by one sample at most."""
    return list(pairwise(_ceil(samples * piece, pieces) for piece in range(pieces + 1)))


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
