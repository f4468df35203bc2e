"""One try at a batch: forward and backward, piece by piece."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from torchtriage.training.containers import has_history
from torchtriage.training.gradients import Gradients, adding_each_use_at_once, leaves_behind


@dataclass(frozen=True)
class Work:
    loss_of: Callable[[Any], Tensor]
    count: Callable[[Any], SupportsFloat] | None
    scaler: Any
    gradients: Gradients

    def items_in(self, piece: Any, samples: float) -> float:
        items = float(self.count(piece)) if self.count else samples
        if not 0 <= items < math.inf:
            raise ValueError(f"count must return a number of items, not {items}.")
        return items

    def mean(self, pieces: Sequence[Any], items: Sequence[float]) -> Tensor:
        """Pieces without items are left out, since their own mean is NaN."""
        if len(pieces) == 1:
            return self._backward(pieces[0], 1)
        total = sum(items)
        weighted = [(piece, n / total) for piece, n in zip(pieces, items, strict=True) if n]
        losses = [(self._backward(piece, weight), weight) for piece, weight in weighted]
        dtype = losses[0][0].dtype
        wide = torch.promote_types(dtype, torch.float32)
        return torch.stack([loss.to(wide) * weight for loss, weight in losses]).sum(0).to(dtype)

    def _backward(self, piece: Any, weight: float) -> Tensor:
        loss = self.loss_of(piece)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__
            raise TypeError(f"loss_of must return the mean loss, a tensor of one value, not {got}.")
        if weight < 1 and torch.is_grad_enabled() and not loss.requires_grad:
            return loss  # a constant, as for a piece with no positive targets
        self.gradients.watch(leaves_behind(loss))
        scaled = loss * weight if weight < 1 else loss
        scaled = self.scaler.scale(scaled) if self.scaler else scaled
        with adding_each_use_at_once(loss) if self.gradients.tight else contextlib.nullcontext():
            # What computed the batch must outlast this piece, and this try.
            scaled.backward(retain_graph=has_history(piece))
        return loss.detach()
