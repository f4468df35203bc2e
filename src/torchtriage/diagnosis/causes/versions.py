"""Faults of particular releases, which another release fixes."""

from torchtriage.catalog.cards import Card
from torchtriage.catalog.releases import Span
from torchtriage.diagnosis import disguises
from torchtriage.diagnosis.cause import DECISIVE, FAIR, STRONG, Cause, Clue, RuledOut, Weighing
from torchtriage.diagnosis.incident import Incident
from torchtriage.diagnosis.signature import Role, Signature

# https://github.com/pytorch/pytorch/issues/50844; the 1.8.1 wheel has the fault and 1.9.0 does not.
ALGORITHMS_SHARED_BETWEEN_CARDS = Span(before=(1, 9))

_IMBALANCE = Signature("There is an imbalance between your GPUs", role=Role.HINT)


class MixedGpus(Cause):
    """Cards of different kinds in one process break cuDNN, in PyTorch before 1.9.

    Those releases remember which cuDNN algorithm they chose for a convolution, but not for which
    card. They reuse it on a card that lacks it, and cuDNN answers CUDNN_STATUS_BAD_PARAM. It can
    come and go, and DataParallel is not needed: using one card and then the other is enough.

    From 1.9, unlike cards work. The smallest still limits the batch, and the slowest the speed.
    """

    id = "mixed-gpus"
    title = "unlike cards share one process on PyTorch before 1.9"
    check = "CUDA_VISIBLE_DEVICES=0 {run}, then the same with 1: each card alone will work."
    general_summary = (
        "If the process uses cards of different kinds, PyTorch before 1.9 reuses one card's cuDNN"
        " algorithm on the other."
    )
    general_fixes = (
        "Upgrade to PyTorch 1.9 or later.",
        (
            "Or show the process one kind of card with CUDA_VISIBLE_DEVICES, or run one process per"
            " card (DistributedDataParallel)."
        ),
        "Or set torch.backends.cudnn.enabled = False, which is slower.",
    )
    signatures = (_IMBALANCE,)

    def weigh(self, incident: Incident) -> Weighing:
        if self.id not in incident.root.suspects or not incident.says("cudnn|miopen"):
            return
        torch, cards = incident.setup.torch, self._unlike_cards(incident)
        imbalance = incident.seen(_IMBALANCE)
        if not torch.span.overlaps(ALGORITHMS_SHARED_BETWEEN_CARDS):
            if cards or imbalance:
                yield RuledOut(f"unlike cards break cuDNN only before 1.9, and this is {torch}")
            yield Clue(1 / DECISIVE)
        elif cards or imbalance:
            quote = imbalance.quote if imbalance else incident.setup.cards[cards[-1]]
            yield Clue(
                DECISIVE if cards else DECISIVE / FAIR, "the cards are of different kinds", quote
            )
            if torch.span.within(ALGORITHMS_SHARED_BETWEEN_CARDS):
                yield Clue(FAIR, f"{torch} has the fault", torch.quote)
        elif incident.is_(disguises.CUDNN_BAD_PARAM) and incident.passes_through("parallel_apply"):
            yield Clue(FAIR)
        elif incident.setup.cards:
            yield Clue(1 / STRONG)

    def summary(self, incident: Incident) -> str:
        cards, torch = self._unlike_cards(incident), incident.setup.torch
        if incident.says("HIP error"):
            return "ROCm may also be using an integrated GPU; hide it with HIP_VISIBLE_DEVICES."
        if not (cards or incident.seen(_IMBALANCE)):
            return self.general_summary
        which = f"the {cards[0].name} and the {cards[1].name}" if cards else "its unlike cards"
        known = torch.span.within(ALGORITHMS_SHARED_BETWEEN_CARDS)
        return (
            f"{torch if known else 'PyTorch before 1.9'} shares its choice of cuDNN algorithm "
            f"between {which}, and one of them refuses it."
        )

    def _unlike_cards(self, incident: Incident) -> list[Card]:
        kinds = {card.capability: card for card in incident.setup.cards}
        return list(kinds.values()) if len(kinds) > 1 else []


class KnownBug(Cause):
    """One release of PyTorch, or of a library that it ships, has a fault that another fixes.

    torchtriage keeps a list of such bugs, each with its error, the versions and cards that it
    affects, and a source. It names one only if nothing in the log contradicts it, so paste the
    output of `python -m torch.utils.collect_env` below the error.
    """

    id = "known-bug"
    title = "a bug in this release of PyTorch or its libraries"
    check = (
        "Add the output of `python -m torch.utils.collect_env` to this log, to check it against the"
        " known bugs."
    )
    general_summary = (
        "Some releases of PyTorch and its CUDA libraries give this error on valid code."
    )
    general_fixes = (
        "Try the newest PyTorch that your card and driver allow, in a fresh environment.",
    )
    signatures = (
        Signature(
            """
            If capturable=False, state_steps should not be CUDA tensors
            use_libuv was requested but PyTorch was buil
            unsupported gloo device
            """,
            says="This error comes from a fault in particular releases of PyTorch.",
        ),
        Signature(
            "INTERNAL ASSERT FAILED\nplease report a bug to PyTorch",
            says="One of PyTorch's internal checks failed, which valid input should never cause.",
            suspects={"size-limit": 4, "out-of-memory": 3, "library-conflict": 2},
            role=Role.VAGUE,
            loose=True,
        ),
    )


CAUSES = (MixedGpus(), KnownBug())
