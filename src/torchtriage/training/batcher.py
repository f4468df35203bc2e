"""`MicroBatcher`."""

import contextlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsFloat

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from torchtriage.training import packing, shortage
from torchtriage.training.feed import Feed
from torchtriage.training.gradients import Gradients
from torchtriage.training.pieces import Work
from torchtriage.training.ranks import Ranks, Report, communicating_layers, refuse_if_communicating
from torchtriage.training.sizing import Sizing, even_bounds
from torchtriage.training.snapshots import Snapshots
from torchtriage.training.splitting import Layout, Splitter

_INEXACT = (
    "MicroBatcher is splitting the batch, so batch norm in training mode takes its statistics from "
    "each piece, and results differ from those of the whole batch."
)


@dataclass
class _Step:
    work: Work
    restore: Callable[[], None] = lambda: None
    share: int = 0
    items: float = 0
    loss: Tensor | None = None

    def undo(self) -> None:
        self.work.gradients.discard()
        self.work.gradients.add_earlier()
        self.restore()


class MicroBatcher:
    """Computes a batch's gradients in as few pieces as fit in memory.

    `model` may be wrapped in DistributedDataParallel or torch.compile. `scaler` is a GradScaler,
    which you still step and update. `count(piece)` gives the number of items that a piece's mean
    loss is over, where that is not its number of samples.
    """

    def __init__(
        self,
        model: Module,
        *,
        scaler: Any = None,
        count: Callable[[Any], SupportsFloat] | None = None,
    ) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
        if count is not None and not callable(count):
            raise TypeError("count must be a function that takes a piece of the batch.")
        self._scaler = scaler
        self._count = count
        self._modules = modules = list(model.modules())
        self._parameters = list(model.parameters())
        self._batch_norms = [module for module in modules if isinstance(module, _BatchNorm)]
        self._communicating = communicating_layers(modules)
        wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
        self._ranks = Ranks(wrappers) if wrappers else None
        self._splitter = Splitter()
        self._sizing = Sizing()
        self._snapshots = Snapshots(modules)
        self._warned = False
        self._feed: Feed | None = None

    def backward(self, loss_of: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """Adds to `.grad` what `loss_of(batch).backward()` would, and returns the detached loss.

        `loss_of(piece)` returns the mean loss of a piece, which is built like the batch. Under DDP,
        gradients and loss are those of the mean over all ranks' items. If this raises, gradients
        and buffers are as they were before.
        """
        refuse_if_communicating(self._communicating)
        gradients = Gradients(tight=self._sizing.has_run_out)
        step = _Step(Work(loss_of, self._count, self._scaler, gradients))
        try:
            if self._ranks:
                return self._together(self._ranks, step, batch)
            self._own_share(step, batch)
        except BaseException:
            with contextlib.suppress(RuntimeError):  # a crashed card must not hide its first error
                step.undo()
            raise
        gradients.add_earlier()
        if step.loss is None:
            raise ValueError("The batch has no samples.")
        return step.loss

    @property
    def _device(self) -> torch.device:
        return self._parameters[0].device if self._parameters else torch.device("cpu")

    def _own_share(self, step: _Step, batch: Any) -> None:
        """Leaves in `.grad` the gradient of the mean over this process's items."""
        layout = self._splitter.layout(batch)
        share = self._feed.take(layout.samples) if self._feed else None
        step.share = share or 0
        step.work.gradients.watch(self._parameters)
        if share == 0 or not layout.samples:
            return
        step.restore = self._snapshots.take(self._device)
        tries = self._sizing.tries(layout.samples)
        pieces = next(tries)
        while True:
            try:
                self._try(step, layout, pieces)
                break
            except Exception as error:
                if not shortage.is_out_of_memory(error):
                    raise
                made_room = step.work.gradients.tighten()
                if more := next(tries, 0):
                    pieces = more
                elif not made_room:
                    raise shortage.at_a_single_sample(error) from error
                error.__traceback__ = None  # its frames hold the activations
            step.work.gradients.discard()
            shortage.release_memory(on_accelerator=self._device.type != "cpu")
            step.restore()
        self._sizing.note_success(layout.samples, pieces)
        if pieces > 1 and not self._warned:
            self._warned = any(n.training or n.running_mean is None for n in self._batch_norms)
            if self._warned:
                warnings.warn(_INEXACT, stacklevel=4 if self._ranks else 3)

    def _try(self, step: _Step, layout: Layout, count: int) -> None:
        bounds = even_bounds(layout.samples, count)
        pieces = [layout.piece(start, stop) for start, stop in bounds]
        items: list[float] = [stop - start for start, stop in bounds]
        if self._ranks or count > 1:  # else spare the wait for the card that counting takes
            counted = [step.work.items_in(p, n) for p, n in zip(pieces, items, strict=True)]
            step.items = sum(counted)
            if step.items:
                items = counted
            elif self._ranks:
                return
        large = packing.dense_weights_if_large(self._modules) if count > 1 else []
        step.work.gradients.watch(large)
        with packing.gradients_made_first(large):
            step.loss = step.work.mean(pieces, items)

    def _together(self, ranks: Ranks, step: _Step, batch: Any) -> Tensor:
        gradients, feed = step.work.gradients, self._feed
        with ranks.apart():
            try:
                self._own_share(step, batch)
            except Exception as error:
                with contextlib.suppress(RuntimeError):  # then the others learn it from our exit
                    ranks.announce(error)
                raise
        has_gradient = [gradients.has_any(parameter) for parameter in ranks.parameters]
        with feed.paused(ranks.device) if feed else contextlib.nullcontext((0, 0)) as progress:
            reports, used = ranks.meet(Report(step.items, step.share, *progress), has_gradient)
            if feed:
                feed.rebalance(reports)
        total = sum(report.items for report in reports)
        weight = step.items / total if total else math.nan
        if step.items:
            gradients.scale(weight * ranks.size)  # DDP divides by the number of ranks
        gradients.add_earlier()
        if self._scaler and step.loss is None:
            self._scaler.scale(torch.zeros((), device=ranks.device))  # makes it ready to step
        if not total:
            used = [parameter.requires_grad for parameter in ranks.parameters]
        loss = ranks.reduce(used, step.loss, weight)
        if feed:
            feed.start_the_clock()
        return loss
