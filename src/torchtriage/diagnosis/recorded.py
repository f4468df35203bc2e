"""The verdict on a recorded run."""

from collections.abc import Iterator

from torchtriage.diagnosis import hangs
from torchtriage.diagnosis.conclusion import diagnose
from torchtriage.diagnosis.findings import Diagnosis
from torchtriage.diagnosis.traced import with_operation
from torchtriage.evidence import Evidence


def diagnose_recording(evidence: Evidence) -> Diagnosis:
    return hangs.with_hangs(with_operation(diagnose(evidence), evidence), evidence)


def live_warnings(evidence: Evidence) -> Iterator[tuple[str, str]]:
    yield from hangs.live_warnings(evidence)
