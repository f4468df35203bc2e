"""Adds the failed operation and its repro.py to a diagnosis, or says how to get them."""

from dataclasses import replace

from torchtriage.diagnosis import cascade, stack
from torchtriage.diagnosis.causes import CAUSES, SIGNATURES
from torchtriage.diagnosis.conclusion import LATE_ERROR_NOTE
from torchtriage.diagnosis.findings import (
    Confidence,
    Diagnosis,
    Exhibit,
    Finding,
    Reproduction,
    Verdict,
)
from torchtriage.diagnosis.recognition import is_plain_python, recognise
from torchtriage.diagnosis.rehearsed_failures import describe
from torchtriage.diagnosis.signature import Role, Symptom
from torchtriage.evidence import Evidence, Message
from torchtriage.evidence.operations import FailedOperation, Repetition, Trace
from torchtriage.evidence.recording import Job

CRASHES = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")
# No single operation is to blame for these.
_NOT_OF_AN_OPERATION = {
    *("rank-desync", "network", "hang", "job-ended", "host-memory", "shared-memory", "disk-full"),
    *("cpu-only-build", "driver-broken", "driver-too-old", "gpu-busy", "bad-device-index"),
    *("fork-after-cuda", "memory-leak", "memory-held-elsewhere"),
}
_ONLY_LAYERS = "With this PyTorch, --trace sees only the layers of torch.nn. From 2.2, it sees all."
_NO_OPERATION = "No operation of PyTorch's was running when the job failed."


def with_operation(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    root = cascade.first_failure(recognise(evidence.all(Message), SIGNATURES), None)
    failed = next(iter(evidence.all(FailedOperation)), None)
    repetition = next(iter(evidence.all(Repetition)), None)
    trace = next(iter(evidence.all(Trace)), None)
    if failed and root and _is_behind(failed, root, traced=bool(trace)):
        diagnosis = _with_repetition(_pinned(diagnosis, failed, repetition), repetition)
        if trace:
            return _without_advice_to_synchronise(diagnosis)
        if repetition and repetition.reproduced and not root.signature.late:
            return diagnosis
    elif failed and not failed.error:
        return _noting(diagnosis, f"When it ended, the job was in {_in_words(failed)}.")
    if not (root and _may_be_of_an_operation(root, diagnosis)):
        return diagnosis
    if trace:
        note = _NO_OPERATION if trace.every_operator else _ONLY_LAYERS
        return _noting(_without_advice_to_synchronise(diagnosis), note)
    command = next((job.command for job in evidence.all(Job)), "YOUR_COMMAND")
    step = f"torchtriage run --trace {command}, which names the operation and writes a repro.py."
    others = _without_advice_to_synchronise(diagnosis).next_steps
    return replace(diagnosis, next_steps=(*others, step))


def _is_behind(failed: FailedOperation, root: Symptom, traced: bool) -> bool:
    """Whether the first failure is that operation's, and not another process's."""
    if not failed.error:
        return failed.crashed and bool(root.message.signal)
    printed_by_a_kernel = traced and root.role is Role.PROOF and not root.message.exception
    return printed_by_a_kernel or failed.error.partition(": ")[2].strip() in root.message.text


def _may_be_of_an_operation(root: Symptom, diagnosis: Diagnosis) -> bool:
    if root.message.signal in (*CRASHES, "SIGABRT"):
        return not any(best.cause == "rank-desync" for best in diagnosis.findings[:1])
    if diagnosis.findings:
        return diagnosis.findings[0].cause not in _NOT_OF_AN_OPERATION
    return root.role <= Role.PYTHON and not is_plain_python(root.message)


def _pinned(
    diagnosis: Diagnosis, failed: FailedOperation, repetition: Repetition | None
) -> Diagnosis:
    findings = list(diagnosis.findings)
    if failed.crashed and (crash := _crash(failed, repetition, findings)):
        findings = [crash]
        diagnosis = replace(diagnosis, verdict=Verdict.FAULT, headline=crash.summary, next_steps=())
    if not findings:
        return _noting(diagnosis, f"It failed in {_in_words(failed)}.")
    exhibits = [Exhibit(replace(failed.quote, text=describe(failed.operation)))]
    for frame in stack.users_frames(failed.frames)[-1:]:
        note = "the forward line whose gradient failed" if failed.backward else ""
        line = stack.quote(frame)
        exhibits = [Exhibit(line, note), Exhibit(replace(line, text=exhibits[0].quote.text))]
    location = stack.users_line(failed.frames)
    findings = [
        replace(finding, operation=failed.operation, location=location or finding.location)
        for finding in findings
    ]
    findings[0] = replace(findings[0], evidence=(*findings[0].evidence, *exhibits))
    return replace(diagnosis, findings=tuple(findings))


def _crash(
    failed: FailedOperation, repetition: Repetition | None, findings: list[Finding]
) -> Finding | None:
    """What the operation and its repetition say about a death that had no message."""
    crashed = f"The process crashed inside {failed.operation.operator}"
    if repetition and repetition.reproduced and repetition.bad_index:
        cause = CAUSES["index-out-of-range"]
        summary = f"{crashed}, which does not check its indices, and crashes only on a bad one."
        fix = "Compare the indices' min() and max() with the size of the indexed dimension."
    elif repetition and repetition.reproduced:
        cause = CAUSES["known-bug"]
        summary = f"{crashed}, and so does a script of that call alone."
        fix = "Check the call's arguments, try a newer PyTorch, and report it with repro.py."
    elif failed.foreign:
        cause = CAUSES["custom-kernel"]
        summary, fix = f"{crashed}, which is not PyTorch's own code.", cause.general_fixes[0]
    else:
        return None
    shown = tuple(exhibit for finding in findings[:1] for exhibit in finding.evidence[:1])
    return Finding(cause.id, cause.title, Confidence.LIKELY, summary, None, shown, (fix,))


def _with_repetition(diagnosis: Diagnosis, done: Repetition | None) -> Diagnosis:
    if not done:
        return diagnosis
    if not done.script:
        return _noting(diagnosis, done.outcome)
    reproduction = Reproduction(done.path, done.script, done.reproduced, done.outcome)
    return replace(diagnosis, reproduction=reproduction)


def _without_advice_to_synchronise(diagnosis: Diagnosis) -> Diagnosis:
    return replace(
        diagnosis,
        notes=tuple(note for note in diagnosis.notes if note != LATE_ERROR_NOTE),
        next_steps=tuple(s for s in diagnosis.next_steps if "CUDA_LAUNCH_BLOCKING" not in s),
    )


def _in_words(failed: FailedOperation) -> str:
    line = stack.users_line(failed.frames)
    called = f", called at {line.file}:{line.line}" if line else ""
    return f"{'the backward pass of ' * failed.backward}{describe(failed.operation)}{called}"


def _noting(diagnosis: Diagnosis, note: str) -> Diagnosis:
    return replace(diagnosis, notes=(*diagnosis.notes, note))
