"""The ways in which a trial departs from the script."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torchtriage.catalog.cards import Card, all_cards
from torchtriage.guest.records import Records
from torchtriage.guest.settings import Settings

if TYPE_CHECKING:
    from torchtriage.virtual.machine import Machine


def start(settings: Settings) -> None:
    """Called before the script runs."""


def install(settings: Settings, records: Records, machine: Machine) -> None:
    """Called once the card is switched on."""


def cards_of(settings: Settings) -> list[Card]:
    by_name = {(card.name, card.total_mib): card for card in all_cards()}
    return [by_name[name, total_mib] for name, total_mib in settings.cards]
