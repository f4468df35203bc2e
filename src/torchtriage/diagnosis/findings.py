"""What a diagnosis concludes."""

from dataclasses import dataclass
from enum import Enum

from torchtriage.diagnosis.batch_search import BatchSearch
from torchtriage.diagnosis.memory_picture import CardMemory
from torchtriage.evidence import Coverage, FileChange, Operation, Quote
from torchtriage.evidence.passages import Passage

FULL_CARD_CAUSES = ("out-of-memory", "memory-fragmentation")
MEMORY_CAUSES = (*FULL_CARD_CAUSES, "memory-leak")


class Verdict(Enum):
    FAULT = "fault"
    CLEAN = "clean"
    INCONCLUSIVE = "inconclusive"


class Confidence(Enum):
    CERTAIN = "certain"
    LIKELY = "likely"
    POSSIBLE = "possible"


class Part(Enum):
    """The part that an error played in the incident."""

    CAUSE = "cause"
    CONSEQUENCE = "consequence"
    SEPARATE = "separate"
    SURVIVED = "survived"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Location:
    file: str
    line: int


@dataclass(frozen=True)
class Exhibit:
    quote: Quote
    note: str = ""


@dataclass(frozen=True)
class Finding:
    cause: str
    title: str
    confidence: Confidence
    summary: str
    location: Location | None
    evidence: tuple[Exhibit, ...]
    fixes: tuple[str, ...]
    operation: Operation | None = None
    snippet: str = ""  # code that carries out one of the fixes


@dataclass(frozen=True)
class Exclusion:
    cause: str
    because: str


@dataclass(frozen=True)
class AccountedError:
    quote: Quote
    part: Part
    count: int


@dataclass(frozen=True)
class Setting:
    """One line about the machine, as a maintainer would ask for it."""

    name: str
    value: str


@dataclass(frozen=True)
class Reproduction:
    """A stand-alone script of the failing operation."""

    path: str
    script: str
    reproduced: bool | None  # None if it was not run
    outcome: str  # one sentence


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    headline: str
    findings: tuple[Finding, ...] = ()
    ruled_out: tuple[Exclusion, ...] = ()
    warnings: tuple[Finding, ...] = ()
    next_steps: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    errors: tuple[AccountedError, ...] = ()
    memory: tuple[CardMemory, ...] = ()
    assumptions: tuple[str, ...] = ()
    coverage: Coverage | None = None
    files: tuple[FileChange, ...] = ()
    batch_search: BatchSearch | None = None
    environment: tuple[Setting, ...] = ()
    reproduction: Reproduction | None = None
    passages: tuple[Passage, ...] = ()  # of the logs that were read
