"""Ranks the causes of one incident: the message proposes, and the other evidence moves them."""

from dataclasses import dataclass, field
from math import prod

from torchtriage.diagnosis import stack
from torchtriage.diagnosis.cause import DECISIVE, FAIR, Cause, Clue, RuledOut
from torchtriage.diagnosis.causes import CAUSES
from torchtriage.diagnosis.findings import Confidence, Exclusion, Exhibit, Finding
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.known_bugs import BugMatch, fitting_bug
from torchtriage.diagnosis.recorded_clues import recorded_clues
from torchtriage.diagnosis.signature import Role

_INTRODUCED_WEIGHT = 1.0
# Shares of the total weight.
_CERTAIN_FROM = 0.97
_LIKELY_FROM = 0.6
_MENTIONED_FROM = 0.04
_MAX_FINDINGS = 4


@dataclass
class Ranking:
    findings: list[Finding] = field(default_factory=list)
    ruled_out: list[Exclusion] = field(default_factory=list)


def rank(incident: Incident) -> Ranking:
    ranking = Ranking()
    bug = fitting_bug(incident)
    recorded = list(recorded_clues(incident))
    weighed: list[tuple[float, Cause, list[Clue]]] = []
    for cause in CAUSES.values():
        verdicts = [*cause.weigh(incident), *_other_symptoms(cause, incident)]
        verdicts += (verdict for about, verdict in recorded if about == cause.id)
        if bug and bug.bug.cause == cause.id:
            verdicts.append(bug.clue)
        clues = [clue for clue in verdicts if isinstance(clue, Clue)]
        weight = incident.root.suspects.get(cause.id, 0)
        if any(clue.introduces for clue in clues):
            weight = max(weight, _INTRODUCED_WEIGHT)
        if exclusion := next((v for v in verdicts if isinstance(v, RuledOut)), None):
            ranking.ruled_out.append(Exclusion(cause.id, exclusion.because))
        elif weight:
            weighed.append((weight * prod(clue.factor for clue in clues), cause, clues))
    weighed.sort(key=lambda entry: -entry[0])
    total = sum(weight for weight, _, _ in weighed)
    for weight, cause, clues in weighed[:_MAX_FINDINGS]:
        if weight / total >= _MENTIONED_FROM:
            confidence = _confidence(incident, cause, weight / total)
            own_bug = bug if bug and bug.bug.cause == cause.id else None
            ranking.findings.append(_finding(incident, cause, confidence, clues, own_bug))
    return ranking


def _other_symptoms(cause: Cause, incident: Incident) -> list[Clue]:
    """The strongest support that the log's other errors and warnings give to this cause."""
    clues = [
        (
            Clue(
                DECISIVE,
                quote=symptom.quote,
                introduces=Role.VAGUE <= incident.root.role <= Role.UNKNOWN,
            )
            if symptom.signature.serious_warning and not symptom.message.memory
            else Clue(FAIR, quote=symptom.quote)
        )
        for symptom in incident.related[1:]
        if symptom.owner == cause.id
        and symptom.signature is not incident.root.signature
        and not Role.STOPPED < symptom.role < Role.HINT
    ]
    return sorted(clues, key=lambda clue: -clue.factor)[:1]


def _confidence(incident: Incident, cause: Cause, share: float) -> Confidence:
    root = incident.root
    if root.signature.proves and root.owner == cause.id and share >= _CERTAIN_FROM:
        return Confidence.CERTAIN
    guessed = root.role is Role.UNKNOWN and root.signature.loose
    return Confidence.LIKELY if share >= _LIKELY_FROM and not guessed else Confidence.POSSIBLE


def _finding(
    incident: Incident,
    cause: Cause,
    confidence: Confidence,
    clues: list[Clue],
    bug: BugMatch | None,
) -> Finding:
    exhibits = {incident.root.quote: Exhibit(incident.root.quote)}
    for clue in clues:
        if clue.factor > 1 and clue.quote and (clue.note or clue.quote not in exhibits):
            exhibits[clue.quote] = Exhibit(clue.quote, clue.note)
    summary, fixes = cause.summary(incident), cause.fixes(incident)
    summary = next((clue.summary for clue in clues if clue.summary), summary)
    fixes = [*(clue.fix for clue in clues if clue.fix), *fixes]
    if bug and bug.shown:
        summary = bug.bug.summary
        fixes.insert(0, f"{bug.bug.fix} See {bug.bug.source}")
    elif bug:
        fixes.append(
            f"One known bug gives this error, if it is your set-up: {bug.bug.summary} {bug.bug.fix}"
        )
    return Finding(
        cause.id,
        cause.title,
        confidence,
        summary,
        stack.users_line(incident.frames),
        tuple(exhibits.values()),
        tuple(fixes),
    )
