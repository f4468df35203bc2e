"""What the search for the largest batch found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    batch: int
    needed_bytes: int  # on the fullest card, with the context
    fits: bool


@dataclass(frozen=True)
class BatchSearch:
    largest: int | None
    recommended: int | None
    present: int | None
    capacity_bytes: int
    trials: tuple[Trial, ...]
    smallest_cards: tuple[str, ...]  # that hold the present batch
