"""For a job that overflows: how much it needs, and what each usual remedy would leave of that."""

import math
import re
import time
from collections.abc import Iterator
from dataclasses import replace

from torchtriage.diagnosis.budget import size
from torchtriage.diagnosis.findings import Diagnosis
from torchtriage.rehearsal import search
from torchtriage.rehearsal.outcome import Outcome, needed_on
from torchtriage.rehearsal.stage import Stage, Variation

_LEAST_SECONDS = 20.0  # remedies may always take this long, and else twice the whole job's run
_LEAST_SAVING = 0.02
_TRIES_AT_A_BATCH = 4
_ACCUMULATING_SHARE = 0.95  # of the card: aim inside it, so that the first try usually fits
_GENERAL_ADVICE = {
    "expandable_segments": "expandable_segments",
    "mixed_precision": "autocast|mixed precision",
    "accumulation": "accumulat",
}
_SMALLER_TRAINING_BATCH = re.compile("MicroBatcher|accumulate|gradient_accumulation")
_HOW_TO = re.compile("MicroBatcher|Lightning|Trainer|checkpointing")


class WhatIfs:
    """`base` and `batch` are what the job was run with, as `Stage.trial` takes them."""

    def __init__(
        self, stage: Stage, deadline: float, base: Variation, batch: int | None = None
    ) -> None:
        self._stage, self._deadline = stage, deadline
        self._base, self._batch = base, batch
        self._tried: set[str] = set()
        self._smaller_batches_help = True

    def about(self, diagnosis: Diagnosis, at_smallest_batch: bool = False) -> Diagnosis:
        """The diagnosis is left as it is where the time does not allow a rehearsal."""
        whole = self._trial(self._base)
        if not whole:
            return diagnosis
        if whole.cause == "memory-leak":  # which only running on could show
            findings = (whole.diagnosis.findings[0], *diagnosis.findings)
            memory = whole.diagnosis.memory
            return replace(
                diagnosis, headline=findings[0].summary, findings=findings, memory=memory
            )
        diagnosis = _with_the_need(diagnosis, whole)
        allowance = max(_LEAST_SECONDS, 2 * whole.seconds)
        self._deadline = min(self._deadline, time.monotonic() + allowance)
        self._base = replace(self._base, brief=whole.peaks_early)
        self._smaller_batches_help = not at_smallest_batch
        remedies = [*self._expandable(whole), *self._smaller_batch(whole), *self._mixed(whole)]
        rehearsed = [f"Rehearsed: {text}" for _, text in sorted(remedies, key=lambda it: not it[0])]
        finding, *others = diagnosis.findings
        finding = replace(
            finding,
            fixes=(*rehearsed, *filter(self._still_stands, finding.fixes)),
            snippet=finding.snippet if self._smaller_batches_help else "",
        )
        return replace(diagnosis, findings=(finding, *others))

    def _still_stands(self, fix: str) -> bool:
        """General advice gives way to a rehearsal of it. How to carry it out does not."""
        if not self._smaller_batches_help and _SMALLER_TRAINING_BATCH.search(fix):
            return False
        superseded = any(re.search(_GENERAL_ADVICE[name], fix) for name in self._tried)
        return not superseded or bool(_HOW_TO.search(fix))

    def _trial(self, variation: Variation) -> Outcome | None:
        """None if there is no time, or something other than memory went wrong."""
        seconds = self._deadline - time.monotonic()
        outcome = self._stage.trial(variation, self._batch, seconds) if seconds > 0 else None
        return outcome if outcome and outcome.ran_through else None

    def _with(self, fix: str, variation: Variation) -> Outcome | None:
        outcome = self._trial(replace(variation, fixes=[fix]))
        self._tried |= {fix} if outcome else set()
        return outcome

    def _expandable(self, whole: Outcome) -> Iterator[tuple[bool, str]]:
        card = whole.fullest
        if (card.context_bytes or 0) + card.peak_allocated_bytes > card.capacity_bytes:
            self._tried.add("expandable_segments")  # no allocator could make the tensors fit
        elif (outcome := self._with("expandable_segments", self._base)) and outcome.fits:
            setting = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
            yield True, f"with {setting} it {_needs(outcome)}. Results stay the same."

    def _mixed(self, whole: Outcome) -> Iterator[tuple[bool, str]]:
        outcome = self._with("mixed_precision", self._base)
        tensors = whole.fullest.peak_allocated_bytes
        if outcome and outcome.fullest.peak_allocated_bytes < (1 - _LEAST_SAVING) * tensors:
            text = f"with the model under torch.autocast it {_needs(outcome)}."
            yield outcome.fits, f"{text} Results change slightly."

    def _smaller_batch(self, whole: Outcome) -> Iterator[tuple[bool, str]]:
        present = whole.batch
        trains = whole.diagnosis.coverage and whole.diagnosis.coverage.updates
        if not (present and self._smaller_batches_help):
            return
        points, batch = {present: whole.point}, present
        for _ in range(_TRIES_AT_A_BATCH):
            guess = search.estimate(points, _ACCUMULATING_SHARE)
            if batch == 1 or guess is None:
                return
            batch = _even_part(present, max(1, min(guess, batch - 1)))
            variation = replace(self._base, batch_sizes=whole.batch_sizes_for(batch))
            if not (outcome := self._with("accumulation", variation)):
                return
            if outcome.fits:
                text = f"with a batch of {batch:,} in place of {present:,}"
                if not trains:
                    yield True, f"{text} it {_needs(outcome)}."
                    return
                steps = f"gradients accumulated over {math.ceil(present / batch):,} steps"
                same = "Results stay the same, except with batch norm."
                yield True, f"{text}, and {steps}, it {_needs(outcome)}. {same}"
                return
            points[batch] = outcome.point
            if batch == 1:
                self._smaller_batches_help = False
                yield False, f"even with a batch of 1 it {_needs(outcome)}."


def _with_the_need(diagnosis: Diagnosis, whole: Outcome) -> Diagnosis:
    if any(card.needed_bytes for card in diagnosis.memory):
        return diagnosis  # the overflow was projected, and the rehearsal ran to its end
    stopped = whole.diagnosis.coverage and whole.diagnosis.coverage.stopped
    need = f"The whole job needs {'at least ' if stopped else ''}{size(whole.needed_bytes)}."
    finding, *others = diagnosis.findings
    finding = replace(finding, summary=f"{finding.summary} {need}")
    memory = [
        replace(card, needed_bytes=needed_on(roomy))
        if roomy is whole.fullest or needed_on(roomy) > card.capacity_bytes
        else card
        for card, roomy in zip(diagnosis.memory, whole.diagnosis.memory, strict=True)
    ]
    findings = (finding, *others)
    return replace(diagnosis, headline=finding.summary, findings=findings, memory=tuple(memory))


def _even_part(batch: int, at_most: int) -> int:
    """A divisor keeps the effective batch as it was, but is not worth a far smaller part."""
    parts = range(at_most, at_most // 2, -1)
    return next(
        (it for it in parts if batch % it == 0), math.ceil(batch / math.ceil(batch / at_most))
    )


def _needs(outcome: Outcome) -> str:
    verdict = "and fits" if outcome.fits else "which is still too much"
    return f"needs {size(outcome.needed_bytes)}, {verdict}"
