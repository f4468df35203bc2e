"""What a rehearsal shows about the cards: how full they got, and whether they are alike."""

from torchtriage.diagnosis.budget import size
from torchtriage.diagnosis.causes import CAUSES
from torchtriage.diagnosis.findings import Confidence, Finding
from torchtriage.diagnosis.memory_picture import CardMemory
from torchtriage.evidence import CardUse, Evidence

# The sum of the tensors leaves out the context, workspaces and the allocator's cache.
_TIGHT_SHARE = 0.85
_SMALLER_BATCH = (
    "Use a smaller batch and accumulate gradients (same results, except with batch norm), or "
    "torch.autocast (results change slightly)."
)


def memory(evidence: Evidence) -> tuple[CardMemory, ...]:
    return tuple(
        CardMemory(
            card.device,
            card.name,
            card.capacity_bytes,
            context_bytes=0,
            peak_allocated_bytes=card.peak_allocated_bytes,
            peak_reserved_bytes=card.peak_reserved_bytes,
            outside_bytes=None,
        )
        for card in evidence.all(CardUse)
    )


def warnings(evidence: Evidence) -> list[Finding]:
    found = []
    card = _fullest(evidence)
    if card.peak_allocated_bytes > _TIGHT_SHARE * card.capacity_bytes:
        summary = f"The tensors come to {_share(card)}, before CUDA's own needs and the cache."
        found.append(_finding("out-of-memory", Confidence.POSSIBLE, summary, _SMALLER_BATCH))
    used = [card for card in evidence.all(CardUse) if card.operations]
    if len({(card.name, card.capacity_bytes) for card in used}) > 1:
        fix = "Give the job like cards with CUDA_VISIBLE_DEVICES, or size the batch for that one."
        found.append(_finding("mixed-gpus", Confidence.CERTAIN, _who_limits(used), fix))
    return found


def _fullest(evidence: Evidence) -> CardUse:
    return max(evidence.all(CardUse), key=lambda c: c.peak_allocated_bytes / c.capacity_bytes)


def _share(card: CardUse) -> str:
    return f"{size(card.peak_allocated_bytes)} of the {card.name}'s {size(card.capacity_bytes)}"


def _who_limits(cards: list[CardUse]) -> str:
    smallest = min(cards, key=lambda card: card.capacity_bytes)
    slowest = min(cards, key=lambda card: card.fp32_tflops or 0)
    limits = []
    if any(card.capacity_bytes > smallest.capacity_bytes for card in cards):
        limits.append(
            f"the {smallest.name} (GPU {smallest.device}, {size(smallest.capacity_bytes)}) "
            "limits the batch"
        )
    if slowest.fp32_tflops and any(card.fp32_tflops != slowest.fp32_tflops for card in cards):
        limits.append(
            f"the {slowest.name} (GPU {slowest.device}, {slowest.fp32_tflops:g} TFLOPS) "
            "sets the pace"
        )
    who = f": {', and '.join(limits)}" if limits else ""
    return f"The job uses unlike cards{who}. Before PyTorch 1.9 they also break cuDNN."


def _finding(cause: str, confidence: Confidence, summary: str, fix: str) -> Finding:
    return Finding(cause, CAUSES[cause].title, confidence, summary, None, (), (fix,))
