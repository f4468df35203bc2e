"""What every cause provides: its help page, its signatures, its rule and its advice."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass

from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Signature
from torchtriage.evidence import Quote

# How much a clue multiplies a cause's weight. Rules use these few steps, not tuned numbers.
DECISIVE, STRONG, FAIR, SLIGHT = 40.0, 6.0, 2.5, 1.5
AGAINST, STRONGLY_AGAINST = 1 / FAIR, 1 / STRONG


@dataclass(frozen=True)
class Clue:
    factor: float
    note: str = ""
    quote: Quote | None = None
    introduces: bool = False  # it makes the cause a suspect even if the message did not
    summary: str = ""  # takes the place of the cause's own
    fix: str = ""  # goes before the cause's own


@dataclass(frozen=True)
class RuledOut:
    because: str


Weighing = Iterator[Clue | RuledOut]


class Cause:
    """A subclass's docstring is its help page."""

    id: str
    title: str
    check: str  # the one step that confirms or clears it; {run} is the user's command
    general_summary: str
    general_fixes: tuple[str, ...] = ()
    signatures: tuple[Signature, ...] = ()

    @property
    def help(self) -> str:
        return inspect.cleandoc(self.__doc__ or "")

    def weigh(self, incident: Incident) -> Weighing:
        """What the rest of the evidence says for and against this cause."""
        yield from ()

    def summary(self, incident: Incident) -> str:
        return self._own_signature(incident).says or self.general_summary

    def fixes(self, incident: Incident) -> list[str]:
        return [*(self._own_signature(incident).fixes or self.general_fixes)]

    def _own_signature(self, incident: Incident) -> Signature:
        own = (symptom.signature for symptom in incident.related if symptom.owner == self.id)
        return next(own, Signature())
