"""Advice that keeps the experiment as it is, in the terms of whoever runs the training loop."""

import re
from dataclasses import dataclass, replace

from torchtriage.diagnosis import stack
from torchtriage.diagnosis.findings import Diagnosis, Finding
from torchtriage.diagnosis.setup import Setup
from torchtriage.diagnosis.stack import Phase
from torchtriage.evidence import Evidence, Failure, Frame, Message, Topic
from torchtriage.evidence.training import TrainingLoop

_LOSS_OF = """\
def loss_of(piece):
    inputs, targets = piece
    return criterion(model(inputs.to(device)), targets.to(device))
"""
_BATCHER_SNIPPET = f"""\
from torchtriage import MicroBatcher
batcher = MicroBatcher(model)
{_LOSS_OF}\
for batch in loader:
    optimizer.zero_grad()
    loss = batcher.backward(loss_of, batch)
    optimizer.step()
"""
_SAMPLER_SNIPPET = f"""\
from torchtriage import BalancedBatchSampler, MicroBatcher
batcher = MicroBatcher(model)
sampler = BalancedBatchSampler(dataset, global_batch_size, batcher)
{_LOSS_OF}\
for epoch in range(epochs):
    sampler.set_epoch(epoch)
    for batch in DataLoader(dataset, batch_sampler=sampler):
        optimizer.zero_grad()
        loss = batcher.backward(loss_of, batch)
        optimizer.step()
"""
NO_GRAD = (
    "The model is in eval mode, yet autograd keeps its activations. Unless a backward pass "
    "follows, run this under torch.no_grad(). Results stay the same."
)
_SAME_RESULTS = "Results stay the same, except with batch norm."
# Signs in a traceback.
_BATCHER = r"torchtriage/training/|batcher\.backward\("
_NO_GRADIENTS = r"decorate_(context|no_grad)|/pipelines/|/vllm/"
_SHARDED = r"/fsdp/|/deepspeed/"


@dataclass(frozen=True)
class _Framework:
    name: str
    sign: str
    batch: str
    accumulation: str
    evaluation: str


_FRAMEWORKS = (
    _Framework(
        "Lightning",
        r"(pytorch_lightning|lightning/pytorch)/(trainer|loops)/",
        "the DataLoader's batch_size",
        "Trainer's accumulate_grad_batches",
        "lower the batch_size of the validation and test DataLoaders",
    ),
    _Framework(
        "The Hugging Face Trainer",
        r"transformers/trainer\w*\.py",
        "per_device_train_batch_size",
        "gradient_accumulation_steps",
        "lower per_device_eval_batch_size, and set eval_accumulation_steps=1 to move the "
        "predictions off the card",
    ),
)


def with_remedies(diagnosis: Diagnosis, evidence: Evidence) -> Diagnosis:
    """A finding's remedy comes last, next to its snippet. A warning shows only its first fix."""
    loop = _Loop(evidence)
    return replace(
        diagnosis,
        findings=tuple(_remedied(finding, loop, first=False) for finding in diagnosis.findings),
        warnings=tuple(_remedied(warning, loop, first=True) for warning in diagnosis.warnings),
    )


class _Loop:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self._errors = [*evidence.all(Message), *(f.message for f in evidence.all(Failure))]
        self._watched = evidence.all(TrainingLoop)

    def frames_of(self, finding: Finding) -> tuple[Frame, ...]:
        """The traceback behind a finding, or none."""
        tracebacks = (error.frames for error in self._errors if error.frames)
        return next((t for t in tracebacks if stack.users_line(t) == finding.location), ())

    def shows(self, finding: Finding, sign: str) -> bool:
        stacks = [self.frames_of(finding), *(loop.frames for loop in self._watched)]
        return any(re.search(sign, stack.describe(frames)) for frames in stacks)

    def framework(self, finding: Finding) -> _Framework | None:
        return next((known for known in _FRAMEWORKS if self.shows(finding, known.sign)), None)

    def uses_batcher(self, finding: Finding) -> bool:
        return self.shows(finding, _BATCHER) or any(loop.uses_batcher for loop in self._watched)

    @property
    def uses_sampler(self) -> bool:
        return any(loop.uses_sampler for loop in self._watched)

    @property
    def stated_batch(self) -> int | None:
        stated = self.evidence.fact(Topic.BATCH_SIZE)
        return int(stated.value) if stated else None

    @property
    def needs(self) -> str:
        too_old = Setup(self.evidence, self._errors).torch.span.before <= (2, 1)
        return " (PyTorch 2.1 or later)" if too_old else ""


def _remedied(finding: Finding, loop: _Loop, first: bool) -> Finding:
    if finding.cause == "out-of-memory":
        remedy, snippet = _for_a_full_card(finding, loop)
    elif finding.cause == "mixed-gpus":
        remedy, snippet = _for_unlike_cards(finding, loop)
    else:
        return finding
    if not remedy:
        return finding
    others = [fix for fix in finding.fixes if "accumulate gradients" not in fix]
    fixes = (remedy, *others) if first else (*others, remedy)
    return replace(finding, fixes=fixes, snippet=snippet)


def _for_a_full_card(finding: Finding, loop: _Loop) -> tuple[str, str]:
    frames, framework = loop.frames_of(finding), loop.framework(finding)
    phase, batch = stack.phase(frames), loop.stated_batch
    if framework and phase is Phase.EVALUATION:
        return f"{framework.name} runs the loop: {framework.evaluation}.", ""
    batch_matters = phase in (None, Phase.FORWARD, Phase.BACKWARD) and batch != 1
    if not batch_matters or NO_GRAD in finding.fixes:
        return "", ""
    if framework:
        now = f" (now {batch})" if batch else ""
        settings = (
            f"lower {framework.batch}{now}, and raise {framework.accumulation} by the same factor"
        )
        return f"{framework.name} runs the loop: {settings}. {_SAME_RESULTS}", ""
    if loop.shows(finding, _BATCHER):
        return "The batch is already being split: use shorter or smaller inputs.", ""
    infers = phase is not Phase.BACKWARD and re.search(_NO_GRADIENTS, stack.describe(frames))
    if infers or loop.uses_batcher(finding) or loop.shows(finding, _SHARDED):
        return "", ""
    remedy = (
        f"Use a smaller batch; or keep it, and let MicroBatcher{loop.needs} split it into pieces "
        f"that fit. {_SAME_RESULTS}"
    )
    return remedy, _BATCHER_SNIPPET


def _for_unlike_cards(finding: Finding, loop: _Loop) -> tuple[str, str]:
    if framework := loop.framework(finding):
        return (
            f"{framework.name} gives every card the same batch: size {framework.batch} for the "
            f"smallest card, and raise {framework.accumulation} to match."
        ), ""
    if loop.uses_sampler:
        return "BalancedBatchSampler and MicroBatcher already make up for that.", ""
    if loop.shows(finding, _SHARDED):
        return "", ""
    remedy = (
        "To use every card fully, run DistributedDataParallel under torchrun, with "
        f"BalancedBatchSampler and MicroBatcher{loop.needs}: each card's share of the batch "
        "follows its speed, in pieces that fit."
    )
    return remedy, _SAMPLER_SNIPPET
