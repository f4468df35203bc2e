"""The text of a log itself, for the reports that show it."""

from dataclasses import dataclass

from torchtriage.evidence import Observation


@dataclass(frozen=True)
class Passage(Observation):
    """Consecutive lines, without their colours."""

    source: str
    first_line: int
    text: str
