"""Turns each process's account of the cards' memory into one observation a card."""

from collections.abc import Iterator, Sequence
from typing import Any

from torchtriage.catalog.cards import Card
from torchtriage.evidence import MIB, Quote
from torchtriage.evidence.memory import CardUse, Holding, Moment, Pile

Record = dict[str, Any]


def card_uses(accounts: list[Record], cards: Sequence[Card]) -> Iterator[CardUse]:
    for device, card in enumerate(cards):
        described = (device, card.name, card.cuda_total_mib * MIB, card.fp32_tflops)
        uses = [
            {**use, "until": account["time"], **_peaks(use)}
            for account in accounts
            for use in account["cards"]
            if use["device"] == device
        ]
        if not uses:
            yield CardUse(*described)
            continue
        together = _fullest_company(uses)
        largest = max(together, key=lambda use: use["allocated"])
        yield CardUse(
            *described,
            operations=sum(use["operations"] for use in uses),
            context_bytes=sum(use["context_bytes"] for use in together),
            peak_allocated_bytes=sum(use["allocated"] for use in together),
            peak_reserved_bytes=sum(use["reserved"] for use in together),
            guessed_bytes=sum(use["guessed_bytes"] for use in together),
            doubts=tuple(dict.fromkeys(doubt for use in uses for doubt in use["doubts"])),
            steps=largest["steps"],
            length_is_known=largest["length_is_known"],
            full_at_step=largest["full_at_step"],
            holdings=tuple(Holding(**share) for use in together for share in use["shares"]),
            moments=tuple(Moment(*point) for point in largest["points"]),
            piles=tuple(_pile(**pile) for use in together for pile in use["piles"]),
        )


def _peaks(use: Record) -> dict[str, int]:
    """What skipped steps keep is taken to leave as much of the cache idle as the seen ones did."""
    unseen = max(0, use["uncut_bytes"] - use["peak_allocated_bytes"])
    allocated = use["peak_allocated_bytes"] + unseen
    reserved = use["peak_reserved_bytes"] + unseen
    # A card that is nearly full gives its cache back.
    most = max(use["peak_reserved_bytes"], allocated, use["capacity_bytes"] - use["context_bytes"])
    return {"allocated": allocated, "reserved": min(reserved, most)}


def _fullest_company(uses: list[Record]) -> list[Record]:
    """Processes that share a card add up only if they ran at the same time."""
    companies = (
        [use, *(it for it in uses if it is not use and it["since"] <= use["since"] < it["until"])]
        for use in uses
    )
    return max(companies, key=lambda it: sum(use["context_bytes"] + use["reserved"] for use in it))


def _pile(file: str, line: int, code: str, **fields: Any) -> Pile:
    return Pile(keeper=Quote(code, file, line), **fields)
